"""What the application's own spans, baggage and resource say about guarded calls."""

import asyncio
import time
from contextlib import contextmanager, suppress

import openai
import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind

import tailstop
from tests.sdk.harness import values

RUN_ID = "tailstop.run.id"


@pytest.fixture
def span(guarded):
    resource = Resource({"service.name": "shop", "team": "blue", "service.version": "1.4"})
    tailstop.init()
    return TracerProvider(resource=resource).get_tracer("app").start_as_current_span


@contextmanager
def carrying(name, value):
    token = context.attach(baggage.set_baggage(name, value))
    yield
    context.detach(token)


def trace_of(span):
    return f"{span.get_span_context().trace_id:032x}"


def labels_of(step):
    return {key.removeprefix("tailstop.label."): value for key, value in step.items() if ".label." in key}


def test_a_job_in_one_span_is_one_run_under_one_ceiling(home, guarded, span, ask, provider):
    (home / "tailstop.yaml").write_text("budgets: [{name: small, task: captions, max_steps: 2}]")
    with (
        span("job", attributes={"tailstop.task": "captions"}) as job,
        suppress(openai.RateLimitError, tailstop.Refused),
    ):
        for number in range(5):
            with span("photo"):
                ask(f"Photo {number}")

    assert provider.calls == 2
    assert values(guarded.steps(), RUN_ID) == [trace_of(job)] * 2


def test_labels_come_from_the_resource_baggage_every_ancestor_and_code(home, guarded, span, ask):
    (home / "tailstop.yaml").write_text("label_attributes: {customer: app.customer}")
    outer = {"app.customer": "hooli", "team": "red", "tailstop.label.tier": "free"}
    with (
        span("request", attributes=outer),
        span("inner", attributes={"team": "green"}),
        carrying("user.id", "ann"),
        tailstop.run(labels={"tier": "gold"}) as run,
    ):
        ask()

    expected = {"customer": "hooli", "team": "red", "tier": "gold", "user": "ann", "release": "1.4"}
    assert (run.task, run.labels, labels_of(guarded.steps()[0])) == ("shop", expected, expected)


def test_a_run_id_in_baggage_outranks_the_span(guarded, span, ask):
    with span("job"), carrying(RUN_ID, "job-7"):
        ask()
    assert values(guarded.steps(), RUN_ID) == ["job-7"]


@pytest.mark.parametrize("how", [{"kind": SpanKind.CLIENT}, {"attributes": {"openinference.span.kind": "LLM"}}])
def test_a_librarys_span_for_one_call_leaves_it_in_its_session(guarded, span, ask, how):
    for text in ("One", "Two"):
        with carrying("session.id", "chat-1"), span("chat", **how):
            ask(text)
    assert values(guarded.steps(), RUN_ID) == ["chat-1", "chat-1"]


@pytest.mark.parametrize(("hours_old", "kind"), [(0, SpanKind.CONSUMER), (2, SpanKind.INTERNAL)])
def test_a_workers_lifelong_span_does_not_join_its_jobs(guarded, span, ask, hours_old, kind):
    with span("worker", start_time=time.time_ns() - hours_old * 3600 * 10**9):
        for job in ("a", "b"):
            with span("job", kind=kind):
                ask(f"First of {job}")
                ask(f"Second of {job}")

    one, two, three, four = values(guarded.steps(), RUN_ID)
    assert one == two != three == four


def test_a_span_around_a_server_does_not_make_it_one_run(guarded, span, ask):
    async def handle(reader, writer):
        ask((await reader.readline()).decode())
        writer.close()

    async def serve():
        async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:
            for text in (b"One\n", b"Two\n"):
                reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
                writer.write(text)
                await reader.read()
                writer.close()
        ask("The program's own call")

    with span("main") as main:
        asyncio.run(serve())

    one, two, own = values(guarded.steps(), RUN_ID)
    assert len({one, two, own}) == 3 and own == trace_of(main)


def test_a_graphs_metadata_labels_its_run(guarded, ask):
    from langgraph.graph import START, StateGraph

    graph = StateGraph(dict).add_node("answer", lambda state: ask() and {}).add_edge(START, "answer").compile()
    tailstop.init()
    graph.invoke({}, {"metadata": {"user.id": "ann", "tailstop.task": "support", "other": 1}})

    [step] = guarded.steps()
    assert (step["tailstop.task"], labels_of(step)) == ("support", {"user": "ann"})
