"""Content that is not on the span which it tells of, and libraries that write it in ways of their own."""

import itertools
import json
import random

import pytest
from openai import OpenAI
from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tailstop.core.events import Step, ToolCall
from tailstop.core.fingerprints import of_arguments, of_result, of_text
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import Batch
from tests.collector.normalize.building import PROTOBUF, chat, log, new_trace, pairs, span, tool
from tests.collector.normalize.conftest import assembled, figures
from tests.support.provider import looping

RESULT = "No copy of this title is on the shelves. Try the catalogue later."


def assembled_in_any_order(*items):
    first, *others = (assembled(*order) for order in itertools.permutations(items))
    assert all(other.events == first.events for other in others)
    return first


def tool_calls(assembly):
    return [(event.tool, event.arguments, event.result) for event in assembly.events if isinstance(event, ToolCall)]


@pytest.mark.parametrize("order", ["logs first", "spans first", "shuffled"])
def test_a_loop_is_found_in_the_log_events_of_opentelemetrys_instrumentor(ingest, provider, monkeypatch, order):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    tracing, spans, logging, logs = (
        TracerProvider(),
        InMemorySpanExporter(),
        LoggerProvider(),
        InMemoryLogRecordExporter(),
    )
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    logging.add_log_record_processor(SimpleLogRecordProcessor(logs))
    provider.script, messages = looping(), [{"role": "user", "content": "Is Tides in?"}]
    OpenAIInstrumentor().instrument(tracer_provider=tracing, logger_provider=logging, skip_dep_check=True)
    try:
        client = OpenAI(base_url=f"{provider.url}/v1", api_key="dummy")
        with tracing.get_tracer("library").start_as_current_span("enquiry"):
            for _ in range(12):
                reply = client.chat.completions.create(model="gpt-4.1", messages=messages).choices[0].message
                messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": RESULT}]
    finally:
        OpenAIInstrumentor().uninstrument()
    events = decode(encode_logs(logs.get_finished_logs()).SerializeToString(), PROTOBUF, "logs")
    batches = [events, decode(encode_spans(spans.get_finished_spans()).SerializeToString())]
    if order == "shuffled":
        batches = [Batch([one], logs=batch.logs) for batch in batches for one in batch.spans]
        random.Random(0).shuffle(batches)
    for stored in [ingest.ingest.submit(batch) for batch in batches[:: -1 if order == "spans first" else 1]]:
        stored.result()
    [run] = ingest.runs()
    assert (run.steps, run.tool_calls, ingest.run(run.id).looped) == (12, 12, True)
    assert order == "shuffled" or run.spans < 50, "the history in each prompt is not stored again"


def event(call, at, name, body="", attributes=None):
    within = {"traceId": call["traceId"], "spanId": call["spanId"]}
    return log(at, {"event.name": f"gen_ai.{name}", **(attributes or {})}, body) | within


def test_one_event_may_hold_all_of_a_calls_messages():
    calls = [chat(trace, at, at + 1) for trace in [new_trace()] for at in (0, 2)]
    question = {"role": "user", "parts": [{"type": "text", "content": "Is Tides in?"}]}
    asked = {"role": "assistant", "parts": [{"type": "tool_call", "name": "find", "arguments": {"title": "Tides"}}]}
    answer = {"role": "tool", "parts": [{"type": "tool_call_response", "response": RESULT}]}
    name, usage = "client.inference.operation.details", {"gen_ai.usage.input_tokens": 100}
    assembly = assembled_in_any_order(
        *calls,
        event(calls[0], 1, name, "", {"gen_ai.input.messages": [question], "gen_ai.output.messages": [asked]} | usage),
        event(calls[1], 3, name, "", {"gen_ai.input.messages": [question, asked, answer]} | usage),
    )
    assert tool_calls(assembly) == [("find", of_arguments({"title": "Tides"}), of_result(RESULT))]
    assert assembly.events[1].result_chars == len(RESULT)
    assert (assembly.summary().input_tokens, assembly.events[0].user_message) == (200, of_text("Is Tides in?"))


def test_messages_with_one_time_and_json_bodies_keep_their_order(ingest):
    call = chat(new_trace(), 0, 1)
    said = [("user", "Hello"), ("assistant", "Hello"), ("user", "Is Tides in?")]
    ingest.take(*(event(call, 0, f"{role}.message", json.dumps({"content": text})) for role, text in said))
    assert ingest.runs() == []
    ingest.take(call)
    assert ingest.rows("SELECT name FROM spans WHERE kind = 'other' ORDER BY start_ns") == [
        ("gen_ai.assistant.message",),
        ("gen_ai.user.message",),
    ]


def test_tool_spans_without_content_take_it_from_the_steps_around_them():
    trace, titles = new_trace(), ["Tides", "Dunes"]
    asked = [{"type": "tool_call", "name": "find", "arguments": {"title": title}} for title in titles]
    answers = [{"role": "tool", "parts": [{"type": "tool_call_response", "response": f"No {t}"}]} for t in titles]
    assembly = assembled_in_any_order(
        chat(trace, 0, 1, more={"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": asked}])}),
        tool(trace, 1.1, 1.5, "find", None, None),
        tool(trace, 1.2, 1.6, "find", None, None),
        tool(trace, 1.7, 1.8, "unasked", None, None),
        chat(trace, 2, 3, more={"gen_ai.input.messages": json.dumps(answers)}),
    )
    found = [("find", of_arguments({"title": title}), of_result(f"No {title}")) for title in titles]
    assert tool_calls(assembly) == [*found, ("unasked", 0, 0)]
    assert [event.result_chars for event in assembly.events[1:4]] == [len("No Tides"), len("No Dunes"), None]


def test_spring_ais_tool_spans_are_tool_calls_and_its_other_spans_are_no_steps():
    trace, framework = new_trace(), {"gen_ai.operation.name": "framework", "gen_ai.system": "spring_ai"}
    client = {"spring.ai.kind": "chat_client", "spring.ai.chat.client.conversation.id": "talk"}
    called = {
        "spring.ai.kind": "tool_call",
        "spring.ai.tool.definition.name": "find",
        "spring.ai.tool.call.arguments": '{"title": "Tides"}',
        "spring.ai.tool.call.result": json.dumps(RESULT),
    }
    root = span(trace, 0, 3, framework | client)
    assembly = assembled(root, chat(trace, 0, 1, parent=root), span(trace, 1, 2, framework | called, parent=root))
    assert tool_calls(assembly) == [("find", of_arguments({"title": "Tides"}), of_result(RESULT))]
    assert (assembly.summary().steps, assembly.summary().session) == (1, "talk")


@pytest.mark.parametrize("names", [("input", "output"), ("prompt", "completion")])
def test_the_counts_of_the_dotnet_libraries_are_exact_and_their_totals_are_not_added(names):
    def counts(*tokens):
        return {f"gen_ai.response.{name}_tokens": count for name, count in zip(names, tokens, strict=True)}

    root = span(new_trace(), 0, 4, counts(300, 30), name="orchestrate_tools")
    run = figures(root, *(chat(root["traceId"], n, n + 1, None, counts(100 * n, 10 * n), parent=root) for n in (1, 2)))
    assert (run.steps, run.input_tokens, run.output_tokens, run.cost_estimated) == (2, 300, 30, False)


def test_semantic_kernels_span_events_hold_json():
    contents = {"user.message": {"content": "Is Tides in?"}, "choice": {"index": 0, "message": {"content": RESULT}}}
    events = [
        {"name": f"gen_ai.{name}", "attributes": pairs({"gen_ai.event.content": json.dumps(content)})}
        for name, content in contents.items()
    ]
    [step] = assembled(chat(new_trace(), 0, 1) | {"events": events}).events
    assert isinstance(step, Step) and (step.user_message, step.reply) == (of_text("Is Tides in?"), of_text(RESULT))
