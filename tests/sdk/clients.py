"""One call through each SDK and transport, as a function from the provider's address to what the application sees."""

import asyncio
import functools

import aiohttp
import anthropic
import boto3
import botocore.exceptions
import httpx
import openai
import requests
from google import genai

from tests.sdk.harness import QUESTION

CHAT = {"model": "gpt-4.1", "messages": QUESTION}
MESSAGE = {"model": "claude-sonnet-4-5", "messages": QUESTION, "max_tokens": 500}
GEMINI = {"model": "gemini-2.5-flash", "contents": "Where is my refund?"}
CONVERSE = {
    "modelId": "anthropic.claude-sonnet-4-5-20250929-v1:0",
    "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
}
PROVIDERS_ERRORS = (
    openai.APIError,
    anthropic.APIError,
    genai.errors.APIError,
    botocore.exceptions.ClientError,
    httpx.HTTPStatusError,
    requests.HTTPError,
    aiohttp.ClientResponseError,
)
CALLS, STREAMS = {}, {}


def case(function):
    def call(url):
        result = function(url)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result

    CALLS[function.__name__] = call
    if "stream" in function.__name__:
        STREAMS[function.__name__] = call


@functools.cache
def openai_at(url):
    return openai.OpenAI(base_url=f"{url}/v1")


@functools.cache
def anthropic_at(url):
    return anthropic.Anthropic(base_url=url)


@functools.cache
def gemini_at(url):
    return genai.Client(http_options={"base_url": url})


@functools.cache
def bedrock_at(url):
    return boto3.client("bedrock-runtime", region_name="us-east-1", endpoint_url=url)


@case
def chat(url):
    return openai_at(url).chat.completions.create(**CHAT).choices


@case
def chat_stream(url):
    return [chunk.choices[0] for chunk in openai_at(url).chat.completions.create(**CHAT, stream=True)]


@case
def chat_raw_stream(url):
    raw = openai_at(url).chat.completions.with_raw_response.create(**CHAT, stream=True)
    return type(raw.http_response), raw.headers["content-type"], [chunk.choices[0] for chunk in raw.parse()]


@case
def chat_raw(url):
    with openai_at(url).chat.completions.with_streaming_response.create(**CHAT) as raw:
        return raw.parse().choices, sorted(raw.headers), raw.elapsed.total_seconds() > 0


@case
async def chat_async(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1") as client:
        return (await client.chat.completions.create(**CHAT)).choices


@case
async def chat_async_stream_over_aiohttp(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", http_client=openai.DefaultAioHttpClient()) as client:
        return [chunk.choices[0] async for chunk in await client.chat.completions.create(**CHAT, stream=True)]


@case
def azure(url):
    with openai.AzureOpenAI(azure_endpoint=url, api_version="2024-10-21", api_key="dummy") as client:
        return client.chat.completions.create(**CHAT).choices


@case
def responses(url):
    return openai_at(url).responses.create(model="gpt-4.1", input="Hi").output_text


@case
async def responses_async_stream(url):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1") as client:
        return [event.type async for event in await client.responses.create(model="gpt-4.1", input="Hi", stream=True)]


@case
def messages(url):
    return anthropic_at(url).messages.create(**MESSAGE).content


@case
async def messages_async_stream(url):
    async with anthropic.AsyncAnthropic(base_url=url) as client, client.messages.stream(**MESSAGE) as stream:
        return [text async for text in stream.text_stream]


@case
def gemini(url):
    return gemini_at(url).models.generate_content(**GEMINI).text


@case
def gemini_stream(url):
    return [chunk.text for chunk in gemini_at(url).models.generate_content_stream(**GEMINI)]


@case
async def gemini_async(url):
    try:
        return (await gemini_at(url).aio.models.generate_content(**GEMINI)).text
    finally:
        await gemini_at(url)._api_client._aiohttp_session.close()


@case
async def gemini_async_stream(url):
    try:
        return [chunk.text async for chunk in await gemini_at(url).aio.models.generate_content_stream(**GEMINI)]
    finally:
        await gemini_at(url)._api_client._aiohttp_session.close()


@case
def converse(url):
    return bedrock_at(url).converse(**CONVERSE)["output"]


@case
def converse_stream(url):
    return list(bedrock_at(url).converse_stream(**CONVERSE)["stream"])


@case
def plain_httpx(url):
    response = httpx.post(f"{url}/v1/chat/completions", json=CHAT, verify=False).raise_for_status()
    return response.json()["choices"], response.elapsed.total_seconds() > 0


@case
def plain_requests(url):
    response = requests.post(f"{url}/v1/chat/completions", json=CHAT)
    response.raise_for_status()
    return response.json()["choices"]


@case
def plain_requests_stream(url):
    with requests.post(f"{url}/v1/chat/completions", json={**CHAT, "stream": True}, stream=True) as response:
        response.raise_for_status()
        return [b'"content"' in line for line in response.iter_lines() if line]


@case
async def plain_aiohttp(url):
    async with aiohttp.ClientSession(raise_for_status=True) as session:  # noqa: SIM117
        async with session.post(f"{url}/v1/chat/completions", json=CHAT) as response:
            return type(response), (await response.json())["choices"]
