"""Refusals, output limits, bounds on input, and calls that are cut."""

import base64
import gzip
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tailstop.core.refusal import Refusal
from tailstop.guard.model_call import begin_call
from tailstop.ledger import Kill
from tailstop.providers.routes import socket_family
from tests.guard.driver import NeverSent, canned, in_run
from tests.guard.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, RESPONSES, every_format
from tests.support.provider import Reply, in_turn
from tests.support.waiting import eventually


def held_tokens(agent, wire, messages, **more):
    """The bound on a request's input, from its hold."""
    held = []

    def note_the_hold(edits):
        held.append(agent.state().held.tokens - 1)
        raise NeverSent

    agent.send(wire.path(False), wire.body(messages, limit=1) | more, answer=note_the_hold)
    return held[0]


@every_format
def test_a_refusal_has_the_providers_shape_and_names_the_budget(agent, provider, wire):
    agent.configure("budgets: [{name: tiny, max_usd: 0.000001}]")

    outcome = agent.ask(wire)

    refusal, reply = outcome.refusal, outcome.error_reply
    assert (refusal.killed, refusal.rule, provider.calls) == (True, "tiny", 0)
    assert reply.status == {"gemini": 402, "converse": 400}.get(wire.name, 429)
    assert reply.headers["x-should-retry"] == "false"
    error = json.loads(reply.body)
    assert "tiny" in error.get("error", error)["message"]


@pytest.mark.parametrize(
    "path",
    [
        "/v1/chat/completions",
        "/v1//chat/completions/",
        "/v1/files/../chat/%63ompletions",
        "/v1/responses",
        "/v1/responses/compact",
        "/v1/messages",
        "/v1/messages/batches",
        "/v1/embeddings",
        "/v1/completions",
        "/v1/images/generations",
        "/v1/audio/transcriptions",
        "/v1/threads/runs",
        "/v1/videos",
        "/v1beta/models/gemini-embedding-001:embedContent",
        "/v1beta/interactions",
        "/v1beta/cachedContents",
        "/model/amazon.nova-pro-v1%3A0/invoke",
    ],
)
@pytest.mark.parametrize("body", [{"model": "gpt-4.1", "messages": [], "input": "Hello"}, b"--form\r\n\xff"], ids=type)
def test_no_paid_route_escapes_a_spent_budget(agent, provider, path, body):
    assert agent.send(path, body, in_run(max_usd=0.000001), api="openai").refusal
    assert provider.requests == []


@pytest.mark.parametrize(
    ("method", "path", "api"),
    [
        ("POST", "/v1/messages/count_tokens?beta=true", "anthropic"),
        ("POST", "/v1/responses/input_tokens", "openai"),
        ("POST", "/v1beta/models/gemini-2.5-flash:countTokens", "gemini"),
        ("POST", "/v1/responses/resp_1/cancel", "openai"),
        ("GET", "/v1/responses/resp_1", "openai"),
        ("GET", "/v1/models", "openai"),
        ("POST", "/surveys/7/responses", ""),
        ("POST", "/v1/messages", ""),
        ("POST", "/jobs/batches", ""),
    ],
)
def test_free_routes_and_other_services_are_left_alone(agent, method, path, api):
    assert (
        begin_call(agent.guard, method, agent.provider.url + path, {}, b'{"text": "Hello"}', in_run(), api=api) is None
    )


@every_format
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_cut_by_our_limit_is_a_hit_ceiling(agent, provider, wire, stream):
    provider.script = Reply(output_tokens=30_000)

    refusal = agent.ask(wire, scope=in_run(max_usd=0.01), stream=stream).refusal

    assert refusal.killed and "cut short" in refusal.reason
    assert 0.009 <= provider.bill_usd <= 0.01
    assert agent.usd() == pytest.approx(provider.bill_usd)
    assert agent.actions == [f"limit: at most {provider.requests[0].limit:,} output tokens"]


@pytest.mark.parametrize("config", ["", "budgets: [{name: short, max_output_tokens: 50}]"])
def test_a_reply_cut_by_a_limit_that_the_user_chose_is_an_answer(agent, provider, config):
    agent.configure(config)
    provider.script = Reply(output_tokens=500)

    outcome = agent.ask(scope=in_run(max_usd=1), limit=None if config else 50)

    assert outcome.refusal is None and outcome.json["usage"]["completion_tokens"] == 50


def test_a_reply_cut_at_its_share_is_tried_again_with_all_that_is_left(agent, provider):
    provider.script = Reply(output_tokens=12_000)

    outcome = agent.ask(scope=in_run(max_usd=0.25))

    assert outcome.json["usage"]["completion_tokens"] == 12_000
    assert len(agent.steps) == provider.calls == 2
    assert agent.usd() == pytest.approx(provider.bill_usd)


def test_an_unanswered_call_with_no_limit_is_charged_all_that_its_ceiling_held(agent, provider):
    provider.script = Reply(status=504)

    agent.ask(scope=in_run(max_usd=5))

    assert provider.requests[0].limit is None and agent.usd() > 1


def test_every_choice_is_held(agent, provider):
    provider.script = Reply(fill=True)

    agent.ask(scope=in_run(max_usd=0.05), more={"n": 4})

    assert 0.04 < provider.bill_usd <= 0.05


def test_a_limit_above_the_models_own_is_left_out_and_not_sent_again(agent, provider):
    provider.max_output = 4096

    statuses = [agent.ask(scope=in_run(max_usd=0.50)).status for _ in range(3)]

    assert statuses == [200] * 3
    assert [request.limit is None for request in provider.requests] == [False, True, True, True]
    assert agent.state().spent.steps == 3


def test_an_older_server_gets_the_older_field(agent, provider):
    unknown = Reply(status=400, text="Unrecognized request argument supplied: max_completion_tokens")
    provider.script = lambda request: unknown if "max_completion_tokens" in request.json else Reply(fill=True)

    assert agent.ask(scope=in_run(max_usd=0.01)).status == 200
    assert "max_tokens" in provider.requests[-1].json and provider.bill_usd <= 0.01


@pytest.mark.parametrize("error", ["Invalid 'max_completion_tokens': integer below minimum value.", "Bad schema."])
def test_other_errors_do_not_lift_our_limit(agent, provider, error):
    provider.script = Reply(status=400, text=error)

    assert agent.ask(scope=in_run(max_usd=0.01)).status == 400
    assert provider.calls == 1


def test_thinking_is_lowered_only_when_it_does_not_fit_in_our_limit(agent, provider):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 2000}}

    statuses = [
        agent.ask(ANTHROPIC, scope=in_run(str(usd), max_usd=usd), more=thinking).status for usd in (0.01, 0.02, 0.04)
    ]

    assert statuses == [0, 200, 200]
    assert [request.json["thinking"]["budget_tokens"] for request in provider.requests] == [1024, 2000]
    assert 1024 < provider.requests[0].limit < 2000 < provider.requests[1].limit < 2700


def test_geminis_other_spelling_is_lowered_in_place(agent, provider):
    agent.ask(GEMINI, scope=in_run(max_usd=0.001), more={"generation_config": {"max_output_tokens": 9000, "seed": 1}})

    sent = provider.requests[0].json
    assert "generationConfig" not in sent
    assert sent["generation_config"]["max_output_tokens"] < 400 and sent["generation_config"]["seed"] == 1


def test_a_signed_request_is_never_edited(agent, provider):
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=dummy"}

    assert agent.ask(CONVERSE, scope=in_run("poor", max_usd=0.01), limit=4000, headers=signed).refusal
    assert agent.ask(CONVERSE, scope=in_run("rich", max_usd=0.50), headers=signed).status == 200
    assert provider.requests[0].limit is None


def test_a_compressed_request_is_read_and_edited(agent):
    body = gzip.compress(json.dumps(CHAT.body([CHAT.user("Hello")])).encode())
    headers = {"content-encoding": "gzip", "accept-encoding": "gzip, br, zstd"}
    sent = []

    agent.send(
        CHAT.path(False),
        body,
        in_run(max_usd=0.01),
        headers=headers,
        answer=lambda edits: sent.append(edits) or canned(b"{}"),
    )

    assert json.loads(gzip.decompress(sent[0].body))["max_completion_tokens"] < 1250
    assert sent[0].headers["accept-encoding"] == "gzip"


@every_format
def test_a_growing_run_uses_nine_tenths_of_its_budget_and_no_more_than_all(agent, provider, wire):
    provider.script = Reply(tool_calls=[("read", {})], output_tokens=150)
    budget = 0.08 if wire is GEMINI else 0.50
    messages = [wire.user("Read these files. " * 100)]

    for step in range(200):
        if agent.ask(wire, messages, in_run(max_usd=budget)).refusal:
            break
        messages += wire.used([(f"call_{step}", "read", {"page": step}, f"Page {step}. " + "Some text. " * 60)])

    assert 0.9 * budget <= provider.bill_usd <= budget


def test_parallel_calls_share_one_ceiling(agent, provider):
    provider.script = lambda request: Reply(f"Answer {request.number}", fill=True, delay=0.002)

    def work(_):
        while not agent.ask(scope=in_run(max_usd=0.25), limit=500).refusal:
            pass

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))

    assert 0.225 <= provider.bill_usd <= 0.25
    assert provider.most_in_flight > 1


def test_reported_usage_tightens_the_bound_and_can_raise_it(agent, provider):
    messages = [CHAT.user("plain words " * 4000)]
    assert held_tokens(agent, CHAT, messages) >= 24_000

    for reported in (9000, 40_000):
        provider.script = Reply(input_tokens=reported)
        agent.ask(messages=messages, limit=100)
        assert reported < held_tokens(agent, CHAT, [*messages, CHAT.said("Yes."), CHAT.user("More")]) < reported + 300


def test_dense_text_is_held_at_a_token_a_byte(agent):
    assert held_tokens(agent, CHAT, [CHAT.user("0123456789" * 1000)]) > 10_000


def test_escaped_text_is_held_by_the_bytes_that_it_stands_for(agent):
    assert 10_000 < held_tokens(agent, CHAT, [CHAT.user("заказ" * 1000)]) < 10_300
    assert held_tokens(agent, CHAT, [CHAT.user(r"\u0437" * 1000)]) > 6000


def test_a_moved_cache_mark_does_not_loosen_the_bound(agent, provider):
    def block(text, **more):
        return {"role": "user", "content": [{"type": "text", "text": text, **more}]}

    mark, long = {"cache_control": {"type": "ephemeral"}}, "plain words " * 4000
    provider.script = Reply(input_tokens=9000)
    agent.ask(ANTHROPIC, [block(long, **mark)])

    assert held_tokens(agent, ANTHROPIC, [block(long), ANTHROPIC.said("Yes."), block("More", **mark)]) < 9300


PICTURE = base64.b64encode(random.Random(1).randbytes(600_000)).decode()


@pytest.mark.parametrize(
    ("wire", "part", "tokens"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}, 6000),
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64," + PICTURE}}, 6000),
        (CHAT, {"type": "file", "file": {"file_id": "file-1"}}, 50_000),
        (RESPONSES, {"type": "input_image", "image_url": "https://example.com/a.png"}, 6000),
        (RESPONSES, {"type": "input_file", "file_url": "https://example.com/textbook.pdf"}, 50_000),
        (ANTHROPIC, {"type": "image", "source": {"type": "base64", "data": PICTURE}}, 6000),
        (ANTHROPIC, {"type": "document", "source": {"type": "base64", "data": PICTURE}}, 50_000),
        (GEMINI, {"inlineData": {"mimeType": "image/png", "data": PICTURE}}, 6000),
        (GEMINI, {"fileData": {"mimeType": "text/plain", "fileUri": "files/1"}}, 50_000),
        (CONVERSE, {"image": {"format": "png", "source": {"bytes": PICTURE}}}, 6000),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_images_and_files_are_held_at_a_figure_and_not_by_their_bytes(agent, wire, part, tokens):
    message = {"role": "user", "parts" if wire is GEMINI else "content": [part]}

    assert tokens <= held_tokens(agent, wire, [message]) < tokens + 400


def test_what_the_provider_holds_or_does_itself_is_held_too(agent, provider):
    hello = [RESPONSES.user("Hello")]
    assert held_tokens(agent, RESPONSES, hello, previous_response_id="resp_unknown") > 50_000
    assert held_tokens(agent, RESPONSES, hello, tools=[{"type": "web_search"}]) > 30_000

    provider.script = Reply(input_tokens=7000, output_tokens=500)
    earlier = agent.ask(RESPONSES).json["id"]
    agent.restart()

    assert 7500 < held_tokens(agent, RESPONSES, hello, previous_response_id=earlier) < 7900


@every_format
def test_a_kill_cuts_a_stream_that_is_being_read(agent, provider, wire):
    provider.script = Reply("word " * 500, stall_after=400)

    def kill_at_five(outcome):
        if len(outcome.chunks) == 5:
            agent.ledger.do(Kill("job", reason="Enough"))
        if len(outcome.chunks) >= 5:
            time.sleep(0.05)

    outcome = agent.ask(wire, stream=True, on_chunk=kill_at_five)

    assert len(outcome.chunks) < 5 + 20 and outcome.refusal.reason == "Enough"
    assert b"Enough" in outcome.chunks[-1]
    assert agent.steps[0]["tailstop.cost.estimated"] and agent.state().held.nanos == 0
    eventually(lambda: provider.disconnects)


def test_a_stream_that_ignores_our_limit_is_cut(agent, provider):
    chunk = b'data: {"choices": [{"delta": {"content": "word "}}]}\n\n'
    provider.script = Reply(chunks=[chunk] * 2000)

    outcome = agent.ask(scope=in_run(max_usd=0.002), stream=True)

    assert outcome.refusal.killed and len(outcome.chunks) < 350


def test_a_deadline_ends_a_stalled_read(agent, provider):
    agent.ask(scope=in_run("warm"))
    provider.script = Reply("one two three", stall_after=1)

    refusal = agent.ask(scope=in_run(max_seconds=0.2), stream=True).refusal

    assert refusal.killed and agent.state().kill


def test_a_websocket_is_refused_only_under_a_ceiling(agent, caplog):
    url = agent.provider.url.replace("http", "ws") + "/v1/realtime?model=gpt-realtime"

    refusal = agent.do(agent.guard.admit_unmetered(in_run("capped", max_usd=1)))

    assert "WebSocket" in refusal.reason and not refusal.killed
    assert agent.do(agent.guard.admit_unmetered(in_run("open"))) is None
    assert "its cost is in no figure" in caplog.text
    assert socket_family(url) and not socket_family(url.replace("v1/realtime", "chat"))


def test_a_stream_does_not_read_the_ledger_at_each_chunk(agent, provider, monkeypatch):
    provider.script, operations, do = Reply("word " * 2000), [], agent.ledger.do
    monkeypatch.setattr(agent.ledger, "do", lambda operation: operations.append(operation) or do(operation))

    outcome = agent.ask(stream=True, scope=in_run(max_usd=1))

    assert len(outcome.chunks) > 2000 and len(operations) < 50


class TestOurOwnFaults:
    @pytest.fixture(autouse=True)
    def as_in_production(self, monkeypatch):
        monkeypatch.delenv("TAILSTOP_RAISE_FAULTS")

    @staticmethod
    def broken(*_, **__):
        raise RuntimeError("a bug")

    @pytest.mark.parametrize(
        "where",
        [
            "tailstop.providers.openai_chat.OpenAIChat.request",
            "tailstop.providers.openai_chat.OpenAIChat.message",
            "tailstop.providers.openai_chat.OpenAIChat.read_reply",
            "tailstop.core.fingerprints.of_text",
            "tailstop.guard.spans.step_span",
        ],
    )
    def test_the_call_goes_through_and_is_charged(self, agent, provider, monkeypatch, caplog, where):
        monkeypatch.setattr(where, self.broken)
        provider.script = in_turn(Reply(fill=True))

        assert agent.ask(scope=in_run(max_usd=1), limit=100).status == 200
        assert agent.usd() >= provider.bill_usd and agent.state().held.nanos == 0
        assert "a bug" in caplog.text

    def test_a_broken_ledger_refuses_under_a_ceiling_and_nowhere_else(self, agent, monkeypatch):
        monkeypatch.setattr(agent.ledger, "do", self.broken)

        refusal = agent.ask(scope=in_run(max_usd=1)).refusal

        assert isinstance(refusal, Refusal) and not refusal.killed
        assert agent.ask().status == 200
