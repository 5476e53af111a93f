"""Replies are read alike however they are split, and nothing in one can break the reader."""

import base64
import json
import random

import pytest
from botocore.eventstream import EventStreamBuffer

from tailstop.providers.reading import Reading
from tailstop.providers.routes import find_route
from tailstop.providers.streams import aws_frame
from tests.guard.driver import canned, in_run
from tests.guard.formats import CHAT, CONVERSE, every_format
from tests.support.provider import Reply

SSE, AWS = "text/event-stream", "application/vnd.amazon.eventstream"
ODD_VALUES = [None, True, -1, 10**30, 1.5, "", "text", [], [None], [[]], [{}], {}, {"type": 7}, {"text": []}]


def recorded(agent, wire):
    agent.provider.script = Reply("Grüße aus Köln 🙂", [("lookup", {"id": 1}), ("refund", {"why": "é"})], 100, 20)
    return agent.ask(wire, stream=True, more={"stream_options": {"include_usage": True}}).body


def read(wire, data, dice, hide_usage=False):
    route = find_route("POST", "http://127.0.0.1" + wire.path(True))
    reading = Reading(route.format, {"content-type": AWS if wire is CONVERSE else SSE}, False, hide_usage)
    cuts = sorted(dice.choices(range(len(data) + 1), k=dice.choice([0, 3, 200])))
    shown = [reading.feed(data[start:end]) for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
    return reading.reply, b"".join([*shown, reading.end()])


def with_odd_value(value, dice):
    if not value or not isinstance(value, dict | list) or dice.random() < 0.15:
        return dice.choice(ODD_VALUES)
    copy, key = value.copy(), dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = with_odd_value(copy[key], dice)
    return copy


@every_format
def test_where_the_chunks_end_makes_no_difference(agent, wire):
    data, dice = recorded(agent, wire), random.Random(1)
    unix = data.replace(b"\r\n", b"\n")
    spellings = [data] if wire is CONVERSE else [unix, unix.replace(b"\n", b"\r\n"), b": ping\n\n" + unix.rstrip()]

    for spelling in spellings * 20:
        reply, shown = read(wire, spelling, dice)

        assert shown == spelling and reply.ended
        assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == ("Grüße aus Köln 🙂", 100, 20)
        arguments = [json.loads(c.arguments) if isinstance(c.arguments, str) else c.arguments for c in reply.asked]
        assert arguments == [{"id": 1}, {"why": "é"}]


def test_only_the_usage_chunk_is_hidden_wherever_the_chunks_end(agent):
    data, dice = recorded(agent, CHAT), random.Random(2)
    expected = b"".join(event + b"\n\n" for event in data.split(b"\n\n")[:-1] if b"prompt_tokens" not in event)

    assert {read(CHAT, data, dice, hide_usage=True)[1] for _ in range(50)} == {expected}


@every_format
def test_damaged_bytes_pass_through(agent, wire):
    data, dice = recorded(agent, wire), random.Random(3)

    for _ in range(300):
        damaged = bytearray(data)
        for _ in range(dice.randint(1, 6)):
            at = dice.randrange(len(damaged))
            damaged[at : at + dice.choice([0, 1, 1, 20])] = dice.randbytes(dice.choice([0, 1, 1, 8]))

        assert read(wire, bytes(damaged), dice)[1] == damaged


@every_format
def test_odd_values_in_a_request_or_its_reply_are_no_fault_of_ours(agent, provider, wire):
    agent.configure(
        "capture_content: true\nrules: [{name: loop, when: 'steps > 9999', then: kill}]\n"
        "policies: [{task: shaped, states: {only: {tools: [lookup]}}, context: {max_result_chars: 200}}]"
    )
    provider.script = Reply(tool_calls=[("lookup", {"id": 1})], cache_read_tokens=5)
    messages = [wire.user("Hello"), *wire.used([("a", "lookup", {"id": 1}, "Ann " * 100)])]
    request, reply, dice = wire.body(messages, limit=100, tools=True), agent.ask(wire).json, random.Random(4)

    for number in range(150):
        body = json.dumps(with_odd_value(request, dice) if number % 3 else request).encode()
        scope = in_run(f"job{number}", dice.choice(["plain", "shaped"]), max_usd=dice.choice([0.001, 5]))
        response = canned(json.dumps(with_odd_value(reply, dice)).encode())
        if agent.send(wire.path(False), body, scope, api="openai", answer=lambda _, response=response: response).status:
            assert agent.state(scope.run.id).held.nanos == 0
            assert 0 <= agent.steps[-1]["tailstop.cost.nanos"] < 2**63


def test_anthropic_on_bedrock_is_read_through_its_wrapping(agent, provider):
    events = [
        {"type": "message_start", "message": {"usage": {"input_tokens": 1000, "output_tokens": 1}}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}},
        {"type": "message_stop"},
    ]
    url = f"{provider.url}/model/{CONVERSE.model}/invoke-with-response-stream"
    payloads = [json.dumps({"bytes": base64.b64encode(json.dumps(event).encode()).decode()}) for event in events]
    frames = b"".join(aws_frame({":event-type": "chunk"}, payload.encode()) for payload in payloads)

    agent.send(url, {"messages": [], "max_tokens": 200}, answer=lambda _: canned(frames, 200, {"content-type": AWS}))

    assert agent.usd() == pytest.approx(0.0045)


def test_botocore_reads_the_frame_that_ends_a_cut_stream(agent):
    frames = EventStreamBuffer()

    frames.add_data(agent.ask(CONVERSE, scope=in_run(max_usd=1e-6)).error_reply.event)

    [frame] = frames
    assert frame.headers[":message-type"] == "exception" and b"Tailstop stopped run job" in frame.payload


def streamed(agent, pieces):
    events = [{"choices": [{"index": 0, "delta": {"content": piece}}]} for piece in pieces]
    agent.provider.script = Reply(chunks=[f"data: {json.dumps(event)}\n\n".encode() for event in events])
    return agent.ask(stream=True)


def test_a_reply_that_repeats_itself_is_cut_and_its_run_goes_on(agent):
    outcome = streamed(agent, ["もう一度、二番目の項目を確認します。"] * 4000)

    assert outcome.refusal.rule == "loop"
    assert outcome.body.count(b"delta") < 2000
    assert agent.state().kill is None
    assert len(agent.steps) == 1


def test_a_long_reply_that_moves_on_is_whole(agent):
    outcome = streamed(agent, [f"| row {number} | 0 | 0 | none |\n" for number in range(1500)])
    assert (outcome.refusal, outcome.body.count(b"delta")) == (None, 1500)


def test_no_reply_is_cut_where_the_loop_rule_only_watches(agent):
    agent.configure("rules: [{name: loop, when: repeats > 5, then: kill, shadow: true}]")
    assert streamed(agent, ["Let me look at it once more. "] * 1000).refusal is None
