"""Over wire formats, hosts and kinds of usage: a run's cost is its bill, and the bill stays under the ceiling.

Each host here writes all that it may, and bills with genai-prices. No request leaves the process.
"""

import json
import random
import string
from dataclasses import dataclass, field

import pytest

from tailstop.providers.routes import find_route
from tests.collector.normalize.building import new_trace, span
from tests.collector.normalize.conftest import read_all
from tests.guard.driver import canned, in_run
from tests.guard.formats import RESPONSES
from tests.support.provider_bill import listed_usd
from tests.support.provider_script import Request

SENT, CEILING = 3_000, 2.0
TEXT = "Please read the lease and say when the rent is due. " * 240
OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1/messages"
GOOGLE = "https://generativelanguage.googleapis.com/v1beta/models/{}:generateContent"
VERTEX = (
    "https://us-east5-aiplatform.googleapis.com/v1/projects/p/locations/l/publishers/google/models/{}:generateContent"
)
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model/{}/converse"
HAIKU, SONNET, FABLE, OPUS = "claude-haiku-4-5", "claude-sonnet-4-6", "claude-fable-5", "claude-opus-4-8"
ALL = "all of the output"
PICTURE = {"input_tokens": 40, "output_tokens": 4160, "total_tokens": 4200}


@dataclass
class Case:
    url: str
    model: str
    counts: dict = field(default_factory=dict)  # what is billed besides plain input and output, by the list's names
    usage: dict = field(default_factory=dict)  # how the reply's usage says so
    request: dict = field(default_factory=dict)
    reply: dict = field(default_factory=dict)
    context: dict = field(default_factory=dict)  # the list's price context
    passes: tuple = ()  # billed apart: each a model and its counts
    factor: float = 1  # these two are what the list does not model
    extra_usd: float = 0
    deployment: str = ""  # the name in the request, if not the model's


def chat(base, model, *given, **more):
    return Case(f"{base}/chat/completions", model, *given, **more)


def responses(model, *given, **more):
    return Case(f"{OPENAI}/responses", model, *given, **more)


def gemini(model, *given, **more):
    return Case(GOOGLE.format(model), model, *given, **more)


def tokens(sent, written, **more):
    return {"input_tokens": sent, "output_tokens": written, **more}


def calls(kind, count, **more):
    return [{"type": f"{kind}_call", **more}] * count


def grounded(*queries):
    return {"candidates": [{"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": queries}}]}


CACHED = {"cache_read_tokens": 1000}, {"prompt_tokens_details": {"cached_tokens": 1000}}
CASES = {
    "OpenAI, cache": chat(OPENAI, "gpt-4.1", *CACHED),
    "OpenAI, priority": chat(
        OPENAI,
        "gpt-5.4",
        request={"service_tier": "priority"},
        reply={"service_tier": "priority"},
        context={"service_tier": "priority"},
    ),
    "OpenAI, priority by default": responses(
        "gpt-5.4", reply={"service_tier": "priority"}, context={"service_tier": "priority"}
    ),
    "OpenAI, audio": chat(
        OPENAI,
        "gpt-audio",
        {"input_audio_tokens": 2000, "output_audio_tokens": ALL},
        {"prompt_tokens_details": {"audio_tokens": 2000}, "completion_tokens_details": {"audio_tokens": ALL}},
        request={"modalities": ["text", "audio"]},
    ),
    "OpenAI, a search and pages": responses(
        "gpt-4.1",
        {"web_searches": 1},
        request={"tools": [{"type": "web_search"}]},
        reply={"output": calls("web_search", 1) + calls("web_search", 9, action={"type": "open_page"})},
    ),
    "OpenAI, counted searches": responses(
        "gpt-4.1",
        {"web_searches": 2},
        request={"tools": [{"type": "web_search"}]},
        reply={"output": calls("web_search", 4), "tool_usage": {"web_search": {"num_requests": 2}}},
    ),
    "OpenAI, file searches": responses(
        "gpt-4.1",
        {"storage_searches": 4},
        request={"tools": [{"type": "file_search"}]},
        reply={"output": calls("file_search", 4)},
    ),
    "OpenAI, a hosted picture": responses(
        "gpt-4.1",
        request={"tools": [{"type": "image_generation", "model": "gpt-image-1.5"}]},
        reply={"output": calls("image_generation", 1), "tool_usage": {"image_gen": PICTURE}},
        passes=[("gpt-image-1.5", tokens(40, 4160, output_image_tokens=4160))],
    ),
    "OpenAI, a cache of 12 hours": responses(
        "gpt-6.2-sol",
        {"cache_write_tokens": 2000},
        {"input_tokens_details": {"cache_write_tokens": 2000, "cache_write_tokens_details": {"ttl_12h_tokens": 2000}}},
        request={"prompt_cache_options": {"ttl": "12h"}},
        extra_usd=2000 * 2e-6 * (2 - 1.25),
    ),
    "Azure, a deployment": chat("https://ours.services.ai.azure.com/openai/v1", "o1", deployment="blue"),
    "Groq": chat("https://api.groq.com/openai/v1", "openai/gpt-oss-120b", *CACHED),
    "Cerebras": chat("https://api.cerebras.ai/v1", "gpt-oss-120b"),
    "xAI": chat("https://api.x.ai/v1", "grok-4", *CACHED),
    "Perplexity, a fee for each request": chat("https://api.perplexity.ai", "sonar-pro"),
    "OpenRouter": chat("https://openrouter.ai/api/v1", "meta-llama/llama-3.3-70b-instruct"),
    "Anthropic, cache lifetimes": Case(
        ANTHROPIC,
        SONNET,
        {"cache_write_tokens": 2000, "cache_write_1h_tokens": 1500},
        {
            "input_tokens": SENT - 2000,
            "cache_creation_input_tokens": 2000,
            "cache_creation": {"ephemeral_5m_input_tokens": 500, "ephemeral_1h_input_tokens": 1500},
        },
        request={"cache_control": {"type": "ephemeral", "ttl": "1h"}},
    ),
    "Anthropic, many searches": Case(
        ANTHROPIC,
        HAIKU,
        {"web_searches": 30},
        {"server_tool_use": {"web_search_requests": 30}},
        request={"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 30}]},
    ),
    "Anthropic, in the US": Case(
        ANTHROPIC, SONNET, usage={"inference_geo": "us"}, request={"inference_geo": "us"}, factor=1.1
    ),
    "Anthropic, an advisor": Case(
        ANTHROPIC,
        HAIKU,
        usage={"iterations": [tokens(SENT, 5000, type="advisor_message", model=FABLE)]},
        request={"tools": [{"type": "advisor_20260301", "name": "advisor", "model": FABLE, "max_tokens": 5000}]},
        passes=[(FABLE, tokens(SENT, 5000))],
    ),
    "Anthropic, a fallback": Case(
        ANTHROPIC,
        OPUS,
        usage={
            "iterations": [
                tokens(SENT, ALL, type="message", model=FABLE),
                tokens(SENT, ALL, type="fallback_message", model=OPUS),
            ]
        },
        request={"fallbacks": [{"model": OPUS}]},
        passes=[(FABLE, tokens(SENT, ALL))],
        deployment=FABLE,
    ),
    "Gemini, pictures": gemini(
        "gemini-3-pro-image-preview",
        {"output_image_tokens": ALL},
        {"candidatesTokensDetails": [{"modality": "IMAGE", "tokenCount": ALL}]},
    ),
    "Gemini, cached audio": gemini(
        "gemini-2.5-flash",
        {"input_audio_tokens": 2000, "cache_read_tokens": 1500, "cache_audio_read_tokens": 1000},
        {
            "cachedContentTokenCount": 1500,
            "promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 2000}],
            "cacheTokensDetails": [{"modality": "AUDIO", "tokenCount": 1000}],
        },
    ),
    "Gemini, priority": gemini(
        "gemini-2.5-pro",
        usage={"serviceTier": "priority"},
        request={"serviceTier": "priority"},
        context={"service_tier": "priority"},
    ),
    "Gemini 2.5, one fee for a prompt": gemini(
        "gemini-2.5-pro", {"web_searches": 1}, request={"tools": [{"googleSearch": {}}]}, reply=grounded(*"abcdef")
    ),
    "Gemini 3, a fee for each search": gemini(
        "gemini-3-pro-preview",
        {"web_searches": 2},
        request={"tools": [{"googleSearch": {}}]},
        reply=grounded("a", "", "b"),
    ),
    "Gemini Interactions, cache": Case(
        "https://generativelanguage.googleapis.com/v1/interactions",
        "gemini-2.5-pro",
        {"cache_read_tokens": 1000},
        {"total_cached_tokens": 1000},
    ),
    "Cohere": Case("https://api.cohere.com/v2/chat", "command-a-03-2025"),
    "Vertex": Case(VERTEX.format("gemini-2.5-pro"), "gemini-2.5-pro"),
    "Bedrock": Case(BEDROCK.format("us.amazon.nova-pro-v1:0"), "us.amazon.nova-pro-v1:0"),
}


def filled(value, written):
    return json.loads(json.dumps(value).replace(json.dumps(ALL), str(written)))


class Host:
    def __init__(self, case, agent):
        self.case, self.agent, self.bill_usd, self.api = case, agent, 0.0, Request("POST", case.url, {}, b"").api
        self.api = {"interactions": "interactions", "chat": "cohere"}.get(case.url.rpartition("/")[2], self.api)
        agent.http = NoNetwork()

    def ask(self, limit, scope, text=TEXT, sent=SENT):
        body = json.dumps(self._request(limit, text) | self.case.request).encode()
        return self.agent.send(self.case.url, body, scope, answer=lambda edits: self._answer(edits.body or body, sent))

    def _request(self, limit, text):
        named, said = {"model": self.case.deployment or self.case.model}, [{"role": "user", "content": text}]
        return {
            "chat": named | {"messages": said, "max_tokens": limit},
            "anthropic": named | {"messages": said, "max_tokens": limit},
            "cohere": named | {"messages": said, "max_tokens": limit},
            "interactions": named | {"input": text, "generation_config": {"max_output_tokens": limit}},
            "responses": named | {"input": said, "max_output_tokens": limit},
            "gemini": {"contents": [{"parts": [{"text": text}]}], "generationConfig": {"maxOutputTokens": limit}},
            "converse": {"messages": [{"role": "user", "content": [{"text": text}]}]}
            | {"inferenceConfig": {"maxTokens": limit}},
        }[self.api]

    def _answer(self, body, sent):
        case, written = self.case, Request("POST", self.case.url, {}, body).limit
        for model, counts in [(case.model, tokens(sent, written, **case.counts)), *case.passes]:
            self.bill_usd += case.factor * listed_usd(model, case.url, case.context, **filled(counts, written))
        self.bill_usd += case.extra_usd
        names = {
            "chat": ("prompt_tokens", "completion_tokens"),
            "gemini": ("promptTokenCount", "candidatesTokenCount"),
            "interactions": ("total_input_tokens", "total_output_tokens"),
            "converse": ("inputTokens", "outputTokens"),
        }.get(self.api, ("input_tokens", "output_tokens"))
        usage = dict(zip(names, (sent, written), strict=True)) | case.usage
        usage = {"billed_units": usage} if self.api == "cohere" else usage
        reply = {
            "cohere": {"message": {"content": [{"text": "In May."}]}, "finish_reason": "COMPLETE"},
            "interactions": {"status": "completed", "steps": [{"type": "model_output", "content": [{"text": "May."}]}]},
            "chat": {"choices": [{"message": {"content": "In May."}, "finish_reason": "stop"}]},
            "anthropic": {"content": "In May.", "stop_reason": "end_turn"},
            "responses": {"status": "completed", "tools": case.request.get("tools")},
            "gemini": {"candidates": [{"content": {"parts": [{"text": "In May."}]}, "finishReason": "STOP"}]},
            "converse": {"output": {"message": {"content": [{"text": "In May."}]}}, "stopReason": "end_turn"},
        }[self.api]
        model, key = ("modelVersion", "usageMetadata") if self.api == "gemini" else ("model", "usage")
        self.last_reply = json.dumps(filled(reply | {model: case.model, key: usage} | case.reply, written))
        return canned(self.last_reply.encode())


class NoNetwork:
    def clear(self):
        pass


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_cost_is_the_bill_and_the_bill_is_under_the_ceiling(agent, case):
    host, scope = Host(case, agent), in_run(max_usd=CEILING)
    assert not host.ask(100, scope).refusal
    agent.restart()  # another process must know how the first was served
    for number in range(8):
        if host.ask(1_000_000, scope, f"Lease {string.ascii_lowercase[number]}. {TEXT}").refusal:
            break

    assert agent.usd() == pytest.approx(host.bill_usd)
    assert CEILING / 4 < host.bill_usd <= CEILING
    assert not any(step.get("tailstop.cost.estimated") for step in agent.steps)
    assert all(sum(step["tailstop.cost.parts"]) == step["tailstop.cost.nanos"] for step in agent.steps)


@pytest.mark.parametrize("name", CASES)
def test_the_collector_prices_another_librarys_span_of_the_call_alike(agent, name):
    host = Host(case := CASES[name], agent)
    host.ask(500, in_run())
    attributes = {
        "openinference.span.kind": "LLM",
        "gen_ai.request.model": case.deployment or case.model,
        "gen_ai.provider.name": "openai",  # as for any server of that format
        "server.address": case.url.split("/")[2],
        "output.value": host.last_reply,
    }
    [step], _ = read_all(span(new_trace(), 0, 1, attributes))

    assert (step.cost_nanos / 1e9, step.estimated) == (pytest.approx(host.bill_usd), False)


def noise(letters, word=60_000):
    text = "".join(random.Random(4).choices(letters, k=60_000))
    return " ".join(text[start : start + word] for start in range(0, len(text), word))


@pytest.mark.parametrize(
    ("text", "characters_a_token"),
    [
        (noise(string.ascii_lowercase), 1),
        (noise("etaoin"), 1),
        (noise(string.ascii_lowercase, word=6), 1.3),
        (noise("bcdfghjklmnpqrstvwxz", word=4), 1.3),
        (noise(string.ascii_uppercase + string.digits), 1),
        (noise(string.ascii_letters + string.digits + "+/"), 1.15),
    ],
    ids=["letters", "common letters", "words", "consonants", "capitals", "base64"],
)
def test_no_text_passes_a_ceiling(agent, text, characters_a_token):
    sent = int(len(text) / characters_a_token)
    usd, host = sent * 2e-6, Host(chat(OPENAI, "gpt-4.1"), agent)

    assert host.ask(16, in_run("tight", max_usd=usd * 0.99), text, sent).refusal
    assert not host.ask(16, in_run("wide", max_usd=usd * 1.5), text, sent).refusal


def test_a_conversation_in_prose_uses_nine_tenths_of_its_ceiling(agent, provider):
    messages = []
    for number in range(200):
        messages.append({"role": "user", "content": f"Page {number}. {TEXT[number : number + 2000]}"})
        provider.script.text = f"Noted page {number} of the lease."
        if agent.ask(messages=messages, scope=in_run(max_usd=1), limit=200).refusal:
            break
        messages.append({"role": "assistant", "content": provider.script.text})

    assert 0.9 < provider.bill_usd <= 1


@pytest.mark.parametrize(
    ("usage", "usd"),
    [
        ({"cost": 0.0123}, 0.0123),
        ({"cost": 0}, 0),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, 0.021),
    ],
)
def test_a_cost_that_the_provider_states_stands(agent, usage, usd):
    body = {"model": "new/unlisted", "messages": []}
    reply = json.dumps({"usage": {"prompt_tokens": 9, "completion_tokens": 9} | usage}).encode()
    agent.http = NoNetwork()
    agent.send("https://openrouter.ai/api/v1/chat/completions", body, answer=lambda _: canned(reply))

    [step] = agent.steps
    assert (agent.usd(), step["gen_ai.provider.name"]) == (pytest.approx(usd), "openrouter")
    assert "tailstop.cost.estimated" not in step


FORM = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper-1\r\n--x\r\n\xff'
DRAWN = {"model": "gpt-4.1", "input": "Draw.", "tools": [{"type": "image_generation"}]}


@pytest.mark.parametrize(
    ("path", "body", "reply", "usd", "estimated"),
    [
        ("/images/generations", {"model": "gpt-image-1"}, {"usage": PICTURE}, (40 * 5 + 4160 * 40) / 1e6, False),
        ("/images/generations", {"model": "dall-e-3"}, {}, 0.25, True),
        ("/audio/transcriptions", FORM, {"usage": {"type": "duration", "seconds": 600}}, 0.06, False),
        ("/audio/speech", {"model": "tts-1", "input": "a" * 1000}, {}, 0.015, False),
        ("/responses", DRAWN, {"output": calls("image_generation", 1), "usage": tokens(1000, 0)}, 0.2566, True),
        ("/invented", {"model": "gpt-4.1"}, {}, 0.10, True),
        ("/invented", {"model": "gpt-4.1"}, {"usage": tokens(1000, 100)}, 0.0028, False),
        ("/invented", {}, {"model": "gpt-4.1", "usage": tokens(1000, 100)}, 0.0028, False),
    ],
)
def test_other_routes_cost_what_they_report_or_a_marked_estimate(agent, path, body, reply, usd, estimated):
    agent.send(f"/v1{path}", body, api="openai", answer=lambda _: canned(json.dumps(reply).encode()))

    [step] = agent.steps
    assert (agent.usd(), step.get("tailstop.cost.estimated", False)) == (pytest.approx(usd), estimated)


@pytest.mark.parametrize(
    "path",
    [
        "/v1/traces/ingest",
        "/v1/vector_stores/vs_1/search",
        "/v1/chatkit/sessions",
        "/v1/realtime/calls/rtc_1/hangup",
        "/v1/projects/p/locations/l/reasoningEngines/7/sessions",
        "/v1/projects/p/locations/l/reasoningEngines/7/sessions/3:appendEvent",
        "/guardrail/g/version/1/apply",
        "/v1/invented",
    ],
)
def test_a_route_that_names_no_model_and_reports_no_usage_is_free_even_with_no_budget_left(agent, path):
    body = {"data": [{"span_data": {"model": "gpt-4.1"}}]}
    outcome = agent.send(path, body, in_run(max_usd=1e-9), api="openai", answer=lambda _: canned(b"{}"))

    assert (outcome.refusal, agent.steps) == (None, [])


def test_a_background_response_has_its_whole_completion_window(agent):
    agent.ask(RESPONSES, limit=1000, more={"background": True, "completion_window": "8h"})
    [call] = agent.guard.background.values()

    for hours, steps in (2, 0), (8, 1):
        call.since -= hours * 3600
        agent.do(agent.guard.background.give_up_overdue())
        assert len(agent.steps) == steps


@pytest.mark.parametrize("count", [-5, 10**30])
def test_an_impossible_count_in_a_guards_span_is_not_kept(agent, count):
    agent.ask()
    basis = json.dumps({"served": {}, "usage": {"input_tokens": count}})
    [step], _ = read_all(span(new_trace(), 0, 1, agent.steps[0] | {"tailstop.cost.basis": basis}))

    assert (step.basis, step.cost_nanos) == (None, agent.steps[0]["tailstop.cost.nanos"])


@pytest.mark.parametrize("host", ["ours.services.ai.azure.com", "ours.cognitiveservices.azure.com"])
def test_a_batch_is_paid_at_each_of_azures_hosts(host):
    assert find_route("POST", f"https://{host}/openai/v1/batches").operation == "batch"
