"""Which run a span joins, and what the run is called."""

import itertools
import json
import random

import pytest

from tests.collector.normalize.building import agent, chat, guarded, log, new_trace, span, tool
from tests.collector.normalize.conftest import figures


def test_the_task_is_the_named_one_else_the_configured_attribute_else_the_service():
    def task(more, resource):
        step = chat(new_trace(), 1, 2, more=more, resource={"service.name": "service", **resource})
        front = span(step["traceId"], 0, 3, resource={"service.name": "frontend"})
        return figures(front, step, config="task_attribute: job.kind").task

    assert task({}, {}) == "service"
    assert task({"job.kind": "kind"}, {}) == "kind"
    assert task({"job.kind": "kind"}, {"tailstop.task": "named"}) == "named"
    assert task({"tailstop.task": "own"}, {"tailstop.task": "named"}) == "own"


def test_labels_come_from_spans_and_resources():
    resource = {"deployment.environment.name": "prod", "service.version": "1.2", "tailstop.label.team": "red"}
    step = chat(new_trace(), 0, 1, more={"tailstop.label.team": "blue", "app.customer": 7}, resource=resource)
    labels = figures(step, config="label_attributes: {customer: app.customer}").labels
    assert labels == {"environment": "prod", "release": "1.2", "team": "blue", "customer": "7"}


def test_a_trace_without_calls_is_no_run_and_one_without_a_root_is(ingest):
    plain, orphan, zeros = new_trace(), new_trace(), new_trace()
    ingest.take(span(plain, 0, 1, {"http.route": "/health"}))
    for trace, parent in ((orphan, "e" * 16), (zeros, "0" * 16)):
        above = agent(trace, 0, 9, parent=parent)
        ingest.take(above, *(chat(trace, at, at + 1, parent=above) for at in (1, 3, 5)))
    assert {run.id: (run.steps, run.status) for run in ingest.runs()} == {
        orphan: (3, "running"),
        zeros: (3, "finished"),
    }


def test_bad_clocks_keep_usage_and_are_reported():
    backwards = figures(chat(new_trace(), 5, 4))
    assert (backwards.end_ns - backwards.start_ns, backwards.input_tokens, backwards.skewed) == (0, 100, True)
    root = agent(new_trace(), 0, 9)
    slow = figures(root, chat(root["traceId"], -27 * 3600, -27 * 3600 + 1, parent=root))
    assert (slow.end_ns - slow.start_ns, slow.input_tokens, slow.skewed) == (9 * 10**9, 100, True)


def test_a_trace_joins_the_run_that_its_root_names(ingest):
    root = agent(new_trace(), 0, 9, more={"tailstop.run.id": "job", "tailstop.run.outcome": "failure"})
    ingest.take(chat(root["traceId"], 1, 2, parent=root))
    ingest.take(root)
    assert [(run.id, run.steps, run.status, run.outcome) for run in ingest.runs()] == [
        ("job", 1, "finished", "failure")
    ]


def test_a_session_is_one_run_until_ten_silent_minutes(ingest):
    for number, order in enumerate(itertools.permutations([-3000, -2500, -2000, -100])):
        if number % 5 == 0:
            session = f"talk-{number}"
            for at in order:
                ingest.take(chat(new_trace(), at, at + 1, more={"session.id": session}, parent=None))
                if number == 10:
                    ingest.restart()
            assert [run.steps for run in ingest.runs() if run.session == session] == [3, 1]


@pytest.mark.parametrize("link", ["trace", "response id", "counts and time"])
def test_another_librarys_spans_join_the_guarded_run_uncharged(ingest, link):
    for number, restart in itertools.product(range(2), range(2)):
        run_id, trace, tokens = f"job-{number}-{restart}", new_trace(), (100 + 10 * number + restart, 20)
        response = f"resp_{run_id}" if link == "response id" else None
        root = agent(trace, 0, 9)
        theirs = [root, chat(trace, 1, 3, tokens, parent=root, id=response), tool(trace, 4, 5, parent=root)]
        ours = [guarded(run_id, trace if link == "trace" else new_trace(), 1.01, 2.99, tokens, id=response)]
        ingest.take(*(theirs if number else ours))
        if restart:
            ingest.restart()
        ingest.take(*(ours if number else theirs))
        ingest.take(*theirs)
        run = ingest.run(run_id)
        assert (run.steps, run.spans, run.cost_usd, run.task) == (1, 4, 1e-6, "job")
    assert len(ingest.runs()) == 4


@pytest.mark.parametrize("theirs_first", [True, False])
def test_one_trace_may_hold_the_calls_of_several_guarded_runs(ingest, theirs_first):
    trace = new_trace()
    theirs = [chat(trace, 3 * n, 3 * n + 2, id=f"resp_{n}") for n in range(3)]
    ours = [guarded(f"job-{n}", trace, 3 * n + 0.5, 3 * n + 1.5, id=f"resp_{n}") for n in range(3)]
    for one in theirs + ours if theirs_first else ours + theirs:
        ingest.take(one)
    assert [(run.steps, run.spans) for run in ingest.runs()] == [(1, 2)] * 3


def test_an_unrelated_call_with_equal_counts_stays_in_its_own_run(ingest):
    ingest.take(guarded("job", new_trace(), 0, 1), chat(new_trace(), 0.5, 1.5))
    assert [run.steps for run in ingest.runs()] == [1, 1]


def test_claude_code_counts_a_call_once_from_its_log_and_its_span(ingest):
    usage = {"input_tokens": "10", "output_tokens": "5", "cache_read_tokens": "900", "cache_creation_tokens": "90"}
    about = {"session.id": "claude", "model": "claude-sonnet-4-5", "duration_ms": "1000"}
    logs = [
        log(0, {"event.name": "user_prompt", "session.id": "claude"}, "claude_code.user_prompt"),
        log(2, {"event.name": "api_request", "request_id": "req_1", **about, **usage}, "claude_code.api_request"),
        log(4, {"event.name": "tool_result", "tool_name": "Bash", "success": "false", **about}, service="claude-code"),
        log(6, {"event.name": "api_error", "status_code": "529", **about}, "claude_code.api_error"),
        log(7, {"event.name": "tool_decision", **about}, "claude_code.tool_decision"),
        log(8, {}, "an ordinary line"),
    ]
    ingest.take(*logs)
    ingest.take(*logs)
    root = span(new_trace(), 0, 9, {"session.id": "claude"}, name="claude_code.interaction")
    ingest.take(
        span(root["traceId"], 0.99, 2.01, about | usage, parent=root, name="claude_code.llm_request"),
        span(root["traceId"], 2.5, 4.01, about | {"tool_name": "Bash"}, parent=root, name="claude_code.tool"),
        root,
    )
    [run] = ingest.runs()
    assert (run.id, run.status, run.steps, run.tool_calls, run.errors) == ("claude", "running", 2, 1, 2)
    assert (run.input_tokens, run.cache_read_tokens, run.cache_write_tokens, run.output_tokens) == (1000, 900, 90, 5)


def codex(at, name, **attributes):
    return log(at, {"event.name": f"codex.{name}", "conversation.id": "codex", "model": "gpt-5", **attributes})


def test_codex_counts_completed_responses(ingest):
    usage = {
        "input_token_count": "1000",
        "output_token_count": "50",
        "cached_token_count": 700,
        "tool_token_count": 1050,
    }
    ingest.take(
        codex(0, "api_request", **{"http.response.status_code": 500}),
        codex(1, "api_request", **{"http.response.status_code": 200}),
        codex(2, "sse_event", **{"event.kind": "response.completed"}),
        codex(2, "sse_event", **{"event.kind": "response.completed"}, **usage),
        codex(3, "tool_result", tool_name="shell", arguments="{}", output="ok", success="true"),
    )
    [run] = ingest.runs()
    assert (run.steps, run.tool_calls, run.input_tokens, run.cache_read_tokens, run.output_tokens) == (
        2,
        1,
        1000,
        700,
        50,
    )


@pytest.mark.parametrize("new_prompts", [True, False])
def test_a_cli_that_repeats_itself_is_a_loop_unless_the_user_keeps_asking(ingest, new_prompts):
    for at in range(0, 90, 3):
        ingest.take(
            *[codex(at, "user_prompt")] * new_prompts,
            codex(at + 1, "sse_event", input_token_count="100", output_token_count="5"),
            codex(at + 2, "tool_result", tool_name="shell", arguments="make", output="Error: no rule", success="false"),
        )
    assert ingest.run("codex").status == ("running" if new_prompts else "killed")


def test_the_gemini_clis_log_has_the_thoughts_that_its_span_leaves_out(ingest):
    counts = {"input_token_count": 10, "output_token_count": 20, "thoughts_token_count": 100, "duration_ms": 1000}
    about = {"session.id": "gemini", "model": "gemini-2.5-flash"}
    spoken = {"gen_ai.operation.name": "llm_call", "gen_ai.conversation.id": "gemini"}
    ingest.take(chat(new_trace(), 1, 2, (10, 20), spoken, model="gemini-2.5-flash"))
    ingest.take(
        log(2, {"event.name": "gemini_cli.api_response", **about, **counts}, "API response from gemini-2.5-flash."),
        log(2, {"event.name": "gen_ai.client.inference.operation.details", "gen_ai.usage.input_tokens": 10, **about}),
        log(3, {"event.name": "gemini_cli.tool_call", "function_name": "ls", "success": True, **about}),
    )
    [run] = ingest.runs()
    assert (run.steps, run.tool_calls, run.output_tokens, run.cost_estimated) == (1, 1, 120, False)


def test_a_loop_is_seen_in_the_messages_when_there_are_no_tool_spans(ingest):
    trace, asked = new_trace(), {"role": "assistant", "parts": [{"type": "tool_call", "name": "get", "arguments": {}}]}
    answered = {"role": "tool", "parts": [{"type": "tool_call_response", "response": "Error: no such order"}]}
    messages = {"gen_ai.input.messages": json.dumps([asked, answered]), "gen_ai.output.messages": json.dumps([asked])}
    ingest.take(*(chat(trace, at, at + 0.5, more=messages) for at in range(25)))
    assert ingest.run(trace).kill.rule == "loop"


@pytest.mark.parametrize("session", [None, "talk"])
@pytest.mark.parametrize("seed", range(3))
def test_a_call_that_a_second_library_put_into_a_trace_of_its_own(ingest, session, seed):
    root = agent(new_trace(), 0, 9)
    spans = [root]
    for at in (1, 3, 5):
        spans.append(chat(root["traceId"], at, at + 1, parent=root, id=f"resp_{at}", scope="framework"))
        spans.append(chat(new_trace(), at + 0.1, at + 0.9, more={"session.id": session}, parent=None, id=f"resp_{at}"))
    for number, one in enumerate(random.Random(seed).sample(spans, len(spans)) + spans):
        ingest.take(one)
        if number == 3 * seed + 2:
            ingest.restart()
    assert [(run.id, run.steps, run.spans, run.status) for run in ingest.runs()] == [
        (root["traceId"], 3, 7, "finished")
    ]


def asked(*parts, **more):
    return {"gen_ai.input.messages": json.dumps([{"role": "user", "parts": parts}]), **more}


@pytest.mark.parametrize(
    "prompt",
    [
        lambda n: asked({"type": "uri", "uri": f"https://example.com/{n}.png"}),
        lambda n: asked({"type": "text", "content": "Spam?"}, **{"gen_ai.system_instructions": f"Mail {n}"}),
        lambda n: asked({"type": "text", "content": "__REDACTED__"}),
    ],
)
def test_a_batch_may_get_one_reply_wherever_its_questions_differ(ingest, prompt):
    trace, reply = new_trace(), json.dumps([{"role": "assistant", "parts": [{"type": "text", "content": "No."}]}])
    ingest.take(*[chat(trace, n, n + 0.5, more=prompt(n) | {"gen_ai.output.messages": reply}) for n in range(12)])
    assert [(run.steps, run.kill) for run in ingest.runs()] == [(12, None)]


def test_a_guards_label_outranks_a_spans_and_a_spans_outranks_a_resources():
    trace, resource = new_trace(), {"service.name": "app", "team": "blue", "service.version": "1"}
    root = span(trace, 0, 9, {"tailstop.label.tier": "free"}, resource=resource)
    inner = span(trace, 1, 8, {"team": "red", "user.id": "ann"}, parent=root, resource=resource)
    step = chat(trace, 2, 3, more={"tailstop.guard": "sdk", "tailstop.label.tier": "gold"}, parent=inner)

    assert figures(root, inner, step).labels == {"team": "red", "tier": "gold", "user": "ann", "release": "1"}


@pytest.mark.parametrize("metadata", [{"metadata": '{"customer_id": 7}'}, {"langsmith.metadata.customer_id": "7"}])
def test_a_frameworks_metadata_gives_labels(metadata):
    step = chat(new_trace(), 0, 1, more=metadata)
    assert figures(step, config="label_attributes: {customer: customer_id}").labels == {"customer": "7"}


def test_a_call_that_names_its_run_is_no_copy_of_a_like_call_in_another(ingest):
    ingest.take(guarded("one", new_trace(), 0, 1), chat(new_trace(), 0, 1, more={"tailstop.run.id": "other"}))
    assert {run.id: run.steps for run in ingest.runs()} == {"one": 1, "other": 1}
