"""What calls are charged, in every wire format and however they end."""

import gzip
import json
import time

import pytest

from tests.guard.driver import canned, in_run
from tests.guard.formats import ANTHROPIC, CHAT, GEMINI, RESPONSES, Anthropic, Chat, every_format
from tests.support.provider import Reply, in_turn

INPUT, OUTPUT, ESTIMATED = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "tailstop.cost.estimated"
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


def events(*payloads):
    return [f"event: {payload['type']}\ndata: {json.dumps(payload)}\n\n".encode() for payload in payloads]


def message(usage):
    content = [{"type": "text", "text": "Done."}]
    return {"id": "msg_1", "model": "claude-sonnet-4-5", "content": content, "stop_reason": "end_turn", "usage": usage}


@every_format
@streamed_or_not
@pytest.mark.parametrize("zipped", [False, True], ids=["plain", "gzip"])
def test_the_charge_is_the_providers_bill(agent, provider, wire, stream, zipped):
    calls = [("lookup", {"id": 1}), ("refund", {"id": 2})]
    provider.script = Reply("Let me see.", calls, 1000, 200, cache_read_tokens=700, reasoning_tokens=50, gzip=zipped)

    agent.ask(wire, stream=stream)

    [step] = agent.steps
    assert (step[INPUT], step[OUTPUT], step["gen_ai.usage.cache_read.input_tokens"]) == (1000, 200, 700)
    assert step["tailstop.reply.tool_calls"] == 2
    assert step["gen_ai.request.model"] == wire.model
    assert ESTIMATED not in step
    assert step["tailstop.cost.nanos"] / 1e9 == agent.usd() == pytest.approx(provider.bill_usd)
    assert agent.state().held.nanos == 0
    assert agent.ask(scope=in_run(max_steps=1)).refusal.last_answer == "Let me see."


@every_format
def test_without_a_ceiling_the_request_arrives_as_it_was(agent, provider, wire):
    agent.ask(wire, tools=True)

    assert provider.requests[0].body == json.dumps(wire.body([wire.user("Hello")], tools=True)).encode()


@pytest.mark.parametrize(
    ("path", "body", "provider_name", "model"),
    [
        ("/openai/deployments/gpt-4.1/chat/completions?api-version=1", {"messages": []}, "azure.ai.openai", "gpt-4.1"),
        ("/openai/v1/responses", {"model": "gpt-4.1", "input": "Hello"}, "openai", "gpt-4.1"),
        ("/v1/embeddings", {"model": "text-embedding-3-small", "input": "Hi"}, "openai", "text-embedding-3-small"),
        (
            "/v1/projects/p/locations/l/publishers/google/models/gemini-2.5-flash:generateContent",
            {"contents": {"parts": [{"text": "Hello"}]}},
            "gcp.gemini",
            "gemini-2.5-flash",
        ),
    ],
)
def test_other_paths_are_metered(agent, provider, path, body, provider_name, model):
    provider.script = Reply(input_tokens=5000)

    agent.send(path, body)

    [step] = agent.steps
    assert (step["gen_ai.provider.name"], step["gen_ai.request.model"]) == (provider_name, model)
    assert agent.usd() == pytest.approx(provider.bill_usd)


def test_running_totals_in_a_stream_are_not_added_up(agent, provider):
    usage = {"input_tokens": 20, "cache_read_input_tokens": 9000, "output_tokens": 1}
    provider.script = Reply(
        chunks=events(
            {"type": "message_start", "message": message(usage) | {"content": [], "stop_reason": None}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage | {"output_tokens": 80}},
            {"type": "message_stop"},
        )
    )

    agent.ask(ANTHROPIC, stream=True)

    assert (agent.steps[0][INPUT], agent.steps[0][OUTPUT]) == (9020, 80)


def test_geminis_thinking_is_output(agent, provider):
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 20, "thoughtsTokenCount": 100, "totalTokenCount": 130}
    provider.script = Reply(body={"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})

    agent.ask(GEMINI)

    assert agent.steps[0][OUTPUT] == 120


@pytest.mark.parametrize(
    ("written", "for_an_hour", "searches", "usd"),
    [(100_000, 100_000, 0, 0.60), (180_000, 30_000, 5, 0.18 + 0.5625 + 0.05)],
)
def test_cache_writes_are_priced_by_lifetime(agent, provider, written, for_an_hour, searches, usd):
    usage = {
        "input_tokens": 0,
        "output_tokens": 0,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_1h_input_tokens": for_an_hour, "ephemeral_5m_input_tokens": 0},
        "server_tool_use": {"web_search_requests": searches},
    }
    provider.script = Reply(body=message(usage))

    agent.ask(ANTHROPIC)

    assert agent.usd() == pytest.approx(usd)


@pytest.mark.parametrize(("served", "usd"), [("default", 0.10), ("flex", 0.05), ("priority", 0.20)])
def test_the_tier_that_was_served_is_priced(agent, provider, served, usd):
    usage = {"prompt_tokens": 0, "completion_tokens": 10_000}
    provider.script = Reply(body={"model": "gpt-5", "service_tier": served, "choices": [], "usage": usage})

    agent.ask(Chat("gpt-5"), more={"service_tier": "priority"})

    assert agent.usd() == pytest.approx(usd)


def test_compaction_is_counted_and_is_not_context(agent, provider):
    last = {"input_tokens": 20_000, "output_tokens": 1000}
    passes = [{"type": "compaction", "input_tokens": 150_000, "output_tokens": 3000}, {"type": "message", **last}]
    provider.script = in_turn(Reply(body=message(last | {"iterations": passes})), Reply())

    agent.ask(ANTHROPIC)
    agent.send("/v1/responses/compact", {"model": "gpt-4.1", "input": "Hello"}, in_run(max_usd=5))

    first, second = agent.steps
    assert (first[INPUT], first[OUTPUT], first["tailstop.context_tokens"]) == (170_000, 4000, 20_000)
    assert first["tailstop.compaction"] and second["tailstop.compaction"]
    assert provider.requests[1].limit is None


@every_format
def test_an_abandoned_stream_is_an_estimate_of_at_least_what_was_seen(agent, provider, wire):
    provider.script = Reply("a " * 2000, stall_after=310)

    agent.ask(wire, stream=True, on_chunk=lambda outcome: len(outcome.chunks) >= 305)

    [step] = agent.steps
    assert 300 <= step[OUTPUT] < 2000
    assert step[ESTIMATED] and step[INPUT] > 0
    assert agent.state().held.nanos == 0


@pytest.mark.parametrize("zipped", [False, True])
def test_the_usage_that_we_asked_for_is_not_shown(agent, provider, zipped):
    provider.script = Reply("one two three", output_tokens=77, gzip=zipped)
    unpack = gzip.decompress if zipped else bytes

    hidden = unpack(agent.ask(stream=True).body)
    shown = unpack(agent.ask(stream=True, more={"stream_options": {"include_usage": True}}).body)

    assert [step[OUTPUT] for step in agent.steps] == [77, 77]
    assert b"prompt_tokens" in shown and b"prompt_tokens" not in hidden
    assert hidden.count(b"data: ") == shown.count(b"data: ") - 1
    assert hidden.endswith(b"data: [DONE]\n\n")


def test_a_server_that_refuses_to_report_usage_is_asked_once(agent, provider):
    refusal = Reply(status=422, text="Extra inputs are not permitted: stream_options")
    provider.script = lambda request: refusal if "stream_options" in request.json else Reply()

    outcomes = [agent.ask(stream=True), agent.ask(stream=True)]

    assert [outcome.status for outcome in outcomes] == [200, 200]
    assert (provider.calls, len(agent.steps)) == (3, 2)


def test_an_unknown_model_is_not_free_but_one_priced_at_nothing_is(agent, provider):
    agent.configure(
        "prices: [{model: local, input_mtok: 0, output_mtok: 0}]\n"
        "budgets: [{name: daily, per: session, every: day, max_usd: 0.5}]"
    )
    provider.script = Reply(input_tokens=1_000_000)
    scope = in_run(session="ticket")

    agent.ask(Chat("team-chat"), scope=scope)

    assert agent.steps[0][ESTIMATED] and agent.usd() > 1
    assert agent.ask(Chat("team-chat"), scope=scope).refusal.rule == "daily"
    assert agent.ask(Chat("local"), scope=scope).status == 200


def test_rejected_calls_are_steps_and_cost_nothing(agent, provider):
    provider.script = in_turn(*[Reply(status=429)] * 4, Reply(status=400), Reply(input_tokens=500_000, output_tokens=0))

    statuses = [agent.ask().status for _ in range(6)]

    assert statuses == [429] * 4 + [400, 200]
    assert [step.get("error.type") for step in agent.steps] == ["429"] * 4 + ["400", None]
    assert (agent.state().spent.steps, agent.usd(), agent.state().held.nanos) == (6, 1.0, 0)


def test_a_background_response_is_held_until_it_is_fetched_and_charged_once(agent, provider):
    provider.script = Reply(input_tokens=180_000, output_tokens=5000)

    path = "/v1/responses/" + agent.ask(RESPONSES, more={"background": True}).json["id"]
    assert agent.state().held.nanos > 0 and agent.usd() == 0
    for _ in range(10):
        assert agent.send(path, b"", method="GET").json["status"] == "completed"

    assert (len(agent.steps), agent.state().spent.steps, agent.state().held.nanos) == (1, 1, 0)
    assert agent.usd() == pytest.approx(0.40)


def test_a_background_response_that_is_never_fetched_becomes_an_estimate(agent):
    agent.ask(RESPONSES, limit=10_000, more={"background": True})

    agent.do(agent.guard.end(in_run()))

    assert agent.steps[0][ESTIMATED] and agent.usd() >= 0.08
    assert agent.state().held.nanos == 0


@every_format
@streamed_or_not
def test_half_a_reply_is_charged_as_possibly_billed(agent, provider, wire, stream):
    provider.script = Reply("word " * 40, break_after=10 if stream else 1)

    assert agent.ask(wire, stream=stream, limit=60).error

    [step] = agent.steps
    assert step[ESTIMATED] and step["error.type"]
    assert agent.usd() >= provider.bill_usd


def test_a_timeout_is_charged_all_that_the_request_allowed(agent, provider):
    provider.script = Reply(fill=True, delay=60)

    assert agent.ask(limit=1000, timeout=0.05).error

    assert agent.steps[0][OUTPUT] == 1000


@every_format
@streamed_or_not
def test_a_reply_without_usage_is_estimated(agent, provider, wire, stream):
    provider.script = Reply("word " * 100, usage=False)

    agent.ask(wire, stream=stream)

    assert agent.steps[0][ESTIMATED]
    assert provider.bill_usd <= agent.usd() < 5 * provider.bill_usd


@every_format
@pytest.mark.parametrize("kind", ["text/html", "text/event-stream", "application/vnd.amazon.eventstream"])
@pytest.mark.parametrize("status", [200, 502])
def test_a_page_of_html_passes_through(agent, wire, kind, status):
    page = b"<html><body>\n\nBad gateway</body></html>"
    body = json.dumps(wire.body([wire.user("Hello")], stream=True)).encode()

    outcome = agent.send(wire.path(True), body, answer=lambda _: canned(page, status, {"content-type": kind}))

    assert (outcome.body, outcome.refusal) == (page, None)
    assert (agent.usd() > 0, agent.state().held.nanos) == (status == 200, 0)


def test_half_an_emoji_does_not_hide_a_request_or_its_usage(agent, provider):
    provider.script = Reply("cut \ud83d", input_tokens=30, output_tokens=7)

    agent.ask(Anthropic(), [CHAT.user("cut \ud83d")], in_run(max_usd=0.01))

    assert (agent.steps[0][INPUT], agent.steps[0][OUTPUT]) == (30, 7)
    assert provider.requests[0].limit < 700


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_clock_that_jumps_during_a_stream_does_not_change_its_estimate(agent, provider, monkeypatch, hours):
    provider.script = Reply("a " * 2000, stall_after=20)
    time_ns = time.time_ns

    def jump_and_leave(outcome):
        monkeypatch.setattr(time, "time_ns", lambda: time_ns() + hours * 3600 * 10**9)
        return True

    agent.ask(stream=True, on_chunk=jump_and_leave)

    assert 256 <= agent.steps[0][OUTPUT] < 20_000
