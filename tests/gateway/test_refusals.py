from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
from google import genai
from google.genai import errors as gemini_errors
from websockets.exceptions import ConnectionClosedError, InvalidStatus
from websockets.sync.client import connect

from tailstop.gateway.addresses import base_urls
from tests.support.gateway import chat_body
from tests.support.provider import Reply

ASK = [{"role": "user", "content": "Where is my refund?"}]
CLAUDE = {"model": "claude-sonnet-4-5", "max_tokens": 100, "messages": ASK}
GEMINI = {"model": "gemini-2.5-flash", "contents": "Where is my refund?"}
CALLS = {
    "chat": lambda sdks: sdks.openai.chat.completions.create(model="gpt-4.1", messages=ASK),
    "chat stream": lambda sdks: list(sdks.openai.chat.completions.create(model="gpt-4.1", messages=ASK, stream=True)),
    "responses": lambda sdks: sdks.openai.responses.create(model="gpt-4.1", input=ASK),
    "responses stream": lambda sdks: list(sdks.openai.responses.create(model="gpt-4.1", input=ASK, stream=True)),
    "embeddings": lambda sdks: sdks.openai.embeddings.create(model="text-embedding-3-small", input="refund"),
    "messages": lambda sdks: sdks.anthropic.messages.create(**CLAUDE),
    "messages stream": lambda sdks: list(sdks.anthropic.messages.create(**CLAUDE, stream=True)),
    "gemini": lambda sdks: sdks.gemini.models.generate_content(**GEMINI),
    "gemini stream": lambda sdks: list(sdks.gemini.models.generate_content_stream(**GEMINI)),
}
REFUSED = (openai.APIStatusError, anthropic.APIStatusError, gemini_errors.ClientError)


class Sdks:
    """The official clients, each set to retry, and a count of the requests that they send."""

    def __init__(self, gateway, **names):
        self.urls, self.sent = base_urls(gateway.url, **names), []
        self.hooks = {"event_hooks": {"request": [self.sent.append]}}

    @property
    def openai(self):
        return openai.OpenAI(base_url=self.urls["OPENAI_BASE_URL"], http_client=openai.DefaultHttpxClient(**self.hooks))

    @property
    def anthropic(self):
        http = anthropic.DefaultHttpxClient(**self.hooks)
        return anthropic.Anthropic(base_url=self.urls["ANTHROPIC_BASE_URL"], http_client=http)

    @property
    def gemini(self):
        options = {"base_url": self.urls["GOOGLE_GEMINI_BASE_URL"], "client_args": self.hooks}
        self.kept = genai.Client(http_options={**options, "retry_options": {"attempts": 3}})
        return self.kept


@pytest.mark.parametrize("call", CALLS)
def test_an_sdk_is_charged_the_providers_bill_then_refused_in_one_request(gateway, provider, books, run_id, call):
    sdks = Sdks(gateway, run=run_id, task="short")
    assert CALLS[call](sdks)
    assert CALLS[call](sdks)
    with pytest.raises(REFUSED, match="two-steps"):
        CALLS[call](sdks)
    assert (len(sdks.sent), provider.calls) == (3, 2)
    assert books.settled(run_id, steps=2).spent.nanos == round(provider.bill_usd * 1e9)


@pytest.mark.parametrize(
    "path",
    [
        "/openai/v1/chat/completions",
        "/openai//v1/chat/%63ompletions/",
        "/openai/v1/responses",
        "/openai/v1/embeddings",
        "/openai/v1/images/generations",
        "/openai/v1/batches",
        "/openai/v1/a-route-from-next-year",
        "/anthropic/v1/messages?beta=true",
        "/gemini/v1beta/models/gemini-2.5-flash:generateContent",
    ],
)
def test_no_paid_route_escapes_a_spent_budget(gateway, provider, run_id, path):
    provider.script = Reply(input_tokens=600_000)
    gateway.chat(run=run_id, task="dollar")
    provider.reset()
    reply = gateway.chat(path=path, run=run_id, task="dollar")
    assert "one-dollar" in reply.json()["error"]["message"]
    assert provider.requests == []


def test_counting_tokens_is_free_even_for_a_killed_run(gateway, provider, books, run_id):
    gateway.chat(run=run_id)
    books.kill(run_id)
    assert Sdks(gateway, run=run_id).anthropic.messages.count_tokens(model="claude-sonnet-4-5", messages=ASK)
    assert books.run(run_id).spent.steps == 1


def test_parallel_callers_stay_under_one_ceiling(gateway, provider, run_id):
    provider.script = Reply(fill=True, delay=0.02)

    def spend(worker):
        for turn in range(100):
            if gateway.chat(chat_body(f"{worker} {turn}", max_tokens=2000), run=run_id, task="dollar").status != 200:
                return

    with ThreadPoolExecutor(16) as workers:
        list(workers.map(spend, range(16)))
    assert 0.9 <= provider.bill_usd <= 1
    assert provider.most_in_flight > 1


def realtime(gateway, path="realtime", **names):
    url = base_urls(gateway.url, **names)["OPENAI_BASE_URL"].replace("http", "ws", 1)
    headers = {"Authorization": "Bearer mine"}
    return connect(f"{url}/{path}?model=gpt-realtime", subprotocols=["realtime"], additional_headers=headers)


def test_a_websocket_that_cannot_be_metered_is_refused_under_a_ceiling(gateway, provider, run_id):
    with pytest.raises(InvalidStatus) as refusal, realtime(gateway, "live", run=run_id, task="dollar"):
        pass
    assert b"WebSocket" in refusal.value.response.body
    assert provider.requests == []


def test_any_other_websocket_is_relayed_until_its_run_is_killed(gateway, provider, books, run_id):
    gateway.chat(run=run_id)
    with realtime(gateway, "live", run=run_id) as socket:
        for message in ("hello", b"\x00\xff"):
            socket.send(message)
            assert socket.recv(30) == message
        assert (socket.subprotocol, provider.requests[-1].headers["Authorization"]) == ("realtime", "Bearer mine")
        books.kill(run_id)
        with pytest.raises(ConnectionClosedError, match="1008"):
            socket.recv(30)
