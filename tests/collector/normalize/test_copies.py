"""A call counts once, however many spans report it."""

import json
import random

import pytest

from tailstop.core.events import Mark, Step
from tailstop_collector.runs.assemble import Assembly
from tests.collector.normalize.building import agent, chat, guarded, new_trace, span, tool
from tests.collector.normalize.conftest import assembled, figures, read_all

TRACE = new_trace()


def test_a_frameworks_span_around_the_sdks_and_spans_that_inherit_the_model():
    outer = chat(TRACE, 0, 3, (9, 12), scope="framework")
    between = span(TRACE, 0.1, 2.9, parent=outer)
    inner = chat(TRACE, 0.2, 2.8, (9, 12), parent=between, scope="sdk")
    plain = [span(TRACE, 1, 2, {"gen_ai.request.model": "gpt-4.1"}, parent=inner) for _ in range(5)]
    run = figures(inner, *plain, outer, between)
    assert (run.steps, run.input_tokens + run.output_tokens, run.spans) == (1, 21, 8)


def test_a_span_that_sums_up_its_children_is_no_call():
    outer = chat(TRACE, 0, 9, (300, 60))
    run = figures(outer, *(chat(TRACE, at, at + 1, parent=outer) for at in (1, 3, 5)))
    assert (run.steps, run.input_tokens) == (3, 300)


@pytest.mark.parametrize("succeeds", [True, False])
def test_each_try_inside_a_frameworks_span_is_a_step(succeeds):
    outer = chat(TRACE, 0, 9, (100, 20) if succeeds else None, failed=not succeeds, scope="framework")
    tries = [chat(TRACE, at, at + 1, None, parent=outer, failed=True) for at in (1, 3)]
    last = chat(TRACE, 5, 6, (100, 20) if succeeds else None, parent=outer, failed=not succeeds)
    run = figures(outer, *tries, last)
    assert (run.steps, run.input_tokens) == (3, 100 * succeeds)


def test_the_copy_with_the_fuller_counts_is_kept():
    outer = chat(TRACE, 0, 3, (1000, 20), {"gen_ai.usage.cache_read.input_tokens": 700}, scope="framework")
    for inner_tokens in (None, (1000, 20), (300, 20)):
        run = figures(outer, chat(TRACE, 1, 2, inner_tokens, parent=outer))
        assert (run.steps, run.input_tokens, run.cache_read_tokens, run.cost_estimated) == (1, 1000, 700, False)


def test_a_stored_response_that_is_fetched_again_is_billed_once():
    polls = [chat(TRACE, at, at + 0.1, None if at < 3 else (200_000, 0), id="resp_1") for at in range(11)]
    run = figures(*polls)
    assert (run.steps, run.cost_nanos, run.cost_estimated) == (1, 400_000_000, False)


def test_a_server_that_gives_every_reply_one_id():
    assert figures(*(chat(TRACE, at, at + 1, (100 + at, 20), id="chatcmpl-1") for at in range(0, 10, 2))).steps == 5


@pytest.mark.parametrize("libraries", [["one"], ["one", "other"]])
def test_equal_calls_in_parallel_all_count(libraries):
    assert figures(*(chat(TRACE, 0, 1, scope=library) for library in libraries for _ in range(6))).steps == 6


def test_a_call_inside_a_tool_inside_a_call_is_another_call():
    outer = chat(TRACE, 0, 9)
    called = tool(TRACE, 1, 8, parent=outer)
    assert figures(outer, called, chat(TRACE, 2, 3, parent=called)).steps == 2


def test_a_tool_reported_by_client_and_server_counts_once_but_a_tool_may_call_another():
    client = tool(TRACE, 0, 5, "files_read", scope="client")
    server = tool(TRACE, 1, 4, "read", parent=client, scope="server")
    assert figures(client, server, tool(TRACE, 2, 3, "stat", parent=server, scope="server")).tool_calls == 2


def test_workers_are_told_apart_before_and_after_their_spans_end():
    lead = agent(TRACE, 0, 9, "lead")
    workers = [agent(TRACE, 1, 8, "worker", parent=lead) for _ in range(6)]
    work = [made(TRACE, at, at + 1, parent=worker) for worker in workers for made, at in ((chat, 2), (tool, 4))]
    assert len({event.worker for event in assembled(*work).events}) == 6
    events = assembled(*work, *workers, lead).events
    assert {(event.agent, event.depth) for event in events if isinstance(event, Step)} == {("worker", 2)}
    assert sum(isinstance(event, Mark) for event in events) == 7


def test_parents_in_a_cycle_harm_nothing():
    one, other, own = agent(TRACE, 0, 5), span(TRACE, 0, 5), chat(TRACE, 1, 2)
    one["parentSpanId"], other["parentSpanId"], own["parentSpanId"] = other["spanId"], one["spanId"], own["spanId"]
    assert figures(one, other, own, chat(TRACE, 3, 4, parent=other)).steps == 2


def random_run(chance, calls):
    """Spans of workers whose calls are reported in a random mix of ways, and the true input."""
    root = agent(TRACE, 0, 4 * calls + 1)
    parents = [root, *(agent(TRACE, 0.5, 4 * calls, f"worker-{n}", parent=root) for n in range(chance.randrange(3)))]
    spans, true_input, guard = list(parents), 0, chance.random() < 0.3
    for number in range(calls):
        at, tokens = 1 + chance.choice([4 * number, 2 * number]), (chance.choice([100, 100 + number]), 20)
        tokens, parent, response = (tokens[0], 20 + 2 * number), chance.choice(parents), f"resp_{number:04}"
        node = span(TRACE, at, at + 1.5, parent=parent)
        outer = chat(TRACE, at, at + 1, tokens, parent=node, id=chance.choice([response, None]), scope="framework")
        place = chance.choice([outer, root])
        inner = chat(TRACE, at + 0.1, at + 0.9, tokens, parent=place, id=chance.choice([response, None]), scope="sdk")
        spans += [node, outer, tool(TRACE, at + 1.1, at + 1.4, arguments=str(number), parent=node)]
        spans += [inner] * chance.randrange(3)
        spans += [guarded("job", TRACE, at + 0.2, at + 0.8, tokens, id=response)] * guard
        true_input += tokens[0]
    return spans, true_input


@pytest.mark.parametrize("seed", range(40))
def test_figures_and_events_are_a_function_of_the_set_of_spans(seed):
    chance = random.Random(seed)
    calls = chance.choice([1, 5, 60])
    spans, true_input = random_run(chance, calls)
    whole = Assembly()
    whole.add(read_all(*spans)[0])
    assert (whole.summary().steps, whole.summary().input_tokens) == (calls, true_input)

    records, pieces, folded, counted = read_all(*spans)[0], Assembly(), [], {}
    records.sort(key=lambda record: chance.random() if seed % 2 else record.end_ns + chance.randrange(5 * 10**9))
    while records:
        size = chance.randint(1, 12)
        batch = [record for record in records[:size] if (record.trace_id, record.span_id) not in pieces]
        batch = list({record.span_id: record for record in batch}.values())
        change, records = pieces.add(batch), records[size:]
        folded[change.keep :] = pieces.events[change.keep :]
        counted |= {record.span_id: record.counted and record.kind == "step" for record in batch + change.recounted}
    assert pieces.summary() == whole.summary()
    assert folded == whole.events
    assert sum(counted.values()) == calls


def test_a_long_run_redoes_only_the_events_after_a_late_span():
    spans = [chat(TRACE, at / 100, at / 100 + 0.005) for at in range(2000)]
    assembly, records = Assembly(), read_all(*spans)[0]
    assembly.add(records[:1990] + records[1991:])
    assert assembly.add([records[1990]]).keep == 1990


def test_spans_of_earlier_versions_that_name_no_operation():
    totals = {"gen_ai.usage.input_tokens": 200, "gen_ai.usage.output_tokens": 40}
    workflow = span(TRACE, 0, 9, totals)
    runner = span(TRACE, 0, 9, {"agent_name": "helper", **totals}, parent=workflow)
    usage = {"input_tokens": 30, "cache_read_input_tokens": 70, "output_tokens": 20}
    logged = {
        "logfire.span_type": "span",
        "request_data": json.dumps({"model": "claude-sonnet-4-5"}),
        "response_data": json.dumps({"usage": usage}),
    }
    calls = [span(TRACE, at, at + 1, logged, parent=runner) for at in (1, 5)]
    run = figures(workflow, runner, *calls, span(TRACE, 3, 4, {"gen_ai.tool.name": "search"}, parent=runner))
    assert (run.steps, run.tool_calls, run.input_tokens, run.cost_estimated) == (2, 1, 200, False)


def test_calls_that_a_leaked_context_chains_together_all_count():
    calls = [chat(TRACE, 0, 1)]
    for at in range(1, 5):
        calls.append(chat(TRACE, at, at + 1, parent=calls[-1]))
    assert figures(*calls).steps == 5
