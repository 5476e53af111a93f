"""What the store shows of the spans that it was given."""

import secrets

import pytest

from tailstop_collector.store.duckdb.database import DuckDB
from tests.support.agent_spans import MODEL, STEP_USD, run_spans
from tests.support.span_changes import child_of, http_call, shifted, unnamed, with_attributes


def test_a_run_has_its_figures_trajectory_and_text(pipeline):
    pipeline.send(run_spans("a", 3, **{"tailstop.label.team": "blue", "session.id": "s"}))

    run = pipeline.run("a")
    assert (run.status, run.steps, run.tool_calls, run.spans, run.input_tokens) == ("finished", 3, 3, 7, 3000)
    assert (run.labels, run.session, run.models) == ({"team": "blue"}, "s", [MODEL])
    assert run.cost_usd == pytest.approx(3 * STEP_USD)
    entries = pipeline.store.trajectory("a")
    assert [(entry.kind, entry.step) for entry in entries[:4]] == [("agent", 0), ("step", 1), ("tool", 1), ("step", 2)]
    assert pipeline.store.trajectory("a", limit=2, offset=3) == entries[3:5]
    assert pipeline.store.span("a", entries[4].span_id).output == "page 1"
    assert pipeline.rows("SELECT model, model_steps, model_output_tokens FROM run_models") == [(MODEL, 3, 300)]
    assert pipeline.rows("SELECT tool, tool_uses FROM run_tools") == [("read", 3)]
    assert pipeline.store.trajectory("a")[-1].step == 3
    assert (pipeline.store.run("b"), pipeline.store.trajectory("b"), pipeline.store.span("a", "0")) == (None, [], None)


def test_a_step_shows_the_agent_whose_span_encloses_it(pipeline):
    step, tool, root = run_spans("a", 1)
    root = with_attributes(root, gen_ai__agent__name="lead")
    helper = with_attributes(child_of(root), gen_ai__agent__name="helper")
    request = http_call(helper)
    pipeline.send([{**step, "parentSpanId": request["spanId"]}, tool])
    pipeline.send([request, helper, root])
    calls = [entry for entry in pipeline.store.trajectory("a") if entry.kind in ("step", "tool")]
    assert [(entry.agent, entry.depth) for entry in calls] == [("helper", 2), ("lead", 1)]


def test_a_resend_counts_once_and_keeps_each_text_with_its_span(pipeline):
    spans = list(run_spans("a", 4))
    pipeline.send(spans[:3], spans[:2])
    pipeline.restart()
    pipeline.send(spans[1:])
    pipeline.send(spans)

    assert pipeline.rows("SELECT count(*) FROM spans") == [(9,)]
    assert (pipeline.run("a").steps, pipeline.writer.stored_spans, pipeline.writer.resent_spans) == (4, 6, 11)
    outputs = [pipeline.store.span("a", span["spanId"]).output for span in spans[1:-1:2]]
    assert outputs == [f"page {page}" for page in range(4)]


def test_a_trace_becomes_a_run_with_its_first_model_call(pipeline):
    step = unnamed(run_spans("", 1))[0]
    pipeline.send([http_call(step)])
    assert pipeline.store.count() == 0

    pipeline.restart()
    pipeline.send([step])
    assert [entry.kind for entry in pipeline.store.trajectory(step["traceId"])] == ["other", "step"]


def test_spans_follow_their_trace_to_the_run_that_its_root_names(pipeline):
    *children, root = run_spans("named", 2)
    pipeline.send(unnamed(children))
    pipeline.restart()
    pipeline.send([root])

    assert pipeline.rows("SELECT id, steps, spans FROM runs") == [("named", 2, 5)]
    assert pipeline.store.span("named", children[1]["spanId"]).output == "page 0"


def test_a_copy_that_comes_later_leaves_one_counted_span(pipeline):
    outer = next(run_spans("a", 1))
    pipeline.send([outer])
    pipeline.send([child_of(outer)])

    assert pipeline.run("a").steps == 1
    assert sorted(entry.cost_usd for entry in pipeline.store.trajectory("a")) == pytest.approx([0, STEP_USD])
    assert pipeline.rows("SELECT model_steps FROM run_models") == [(1,)]


def test_silence_abandons_a_run_and_a_step_reopens_it(pipeline):
    spans = list(run_spans("a", 2, ended=False, age_seconds=27 * 3600))
    pipeline.send(spans[:2])
    pipeline.tick(3500)
    assert pipeline.run("a").status == "running"  # silence is by our clock, not by the sender's
    pipeline.tick(3601)
    assert pipeline.run("a").status == "abandoned"
    pipeline.send(spans[2:])
    assert pipeline.run("a").status == "running"


def test_a_run_whose_end_nothing_will_announce_finishes_when_it_falls_silent(pipeline):
    def calls(run_id, **more):
        return list(run_spans(run_id, 2, ended=False, **more))[::2]

    def own_traces(spans):
        return [{**span, "traceId": secrets.token_hex(16), "parentSpanId": ""} for span in spans]

    guard = {"tailstop.guard": "gateway", "tailstop.cost.nanos": 1000}
    with_children = own_traces(calls("with-children"))
    start = with_attributes(calls("announced", **guard)[0], tailstop__run__boundary="start")
    for spans in (
        own_traces(calls("by-attribute")),
        [http_call(with_children[0]), *with_children],
        own_traces(calls("by-header", **guard)),
        calls("under-a-caller's-span", **guard),
        calls("root-never-came"),
        [start, *calls("announced", **guard)],
    ):
        pipeline.send(spans)
    pipeline.restart()
    pipeline.tick(3500)
    assert pipeline.rows("SELECT DISTINCT status FROM runs") == [("running",)]
    pipeline.tick(3601)
    for _ in ("by the clock", "from the spans"):
        assert dict(pipeline.rows("SELECT id, status FROM runs")) == {
            "by-attribute": "finished",
            "with-children": "finished",
            "by-header": "finished",
            "under-a-caller's-span": "finished",
            "root-never-came": "abandoned",
            "announced": "abandoned",
        }
        pipeline.restart("abandon_after_seconds: 0.001")
        pipeline.writer.rebuild()


def test_a_step_after_the_end_reopens_a_run(pipeline):
    *steps, root = run_spans("a", 1)
    pipeline.send(steps, [{**root, "status": {"code": 2}}])
    assert pipeline.run("a").status == "failed"
    pipeline.send([shifted(span, 1) for span in run_spans("a", 1, ended=False)])
    assert (pipeline.run("a").status, pipeline.run("a").steps) == ("running", 2)


def test_ten_silent_minutes_finish_a_session_s_run_and_the_next_call_starts_another(pipeline):
    def call(age_seconds):
        step = unnamed(run_spans("", 1, age_seconds=age_seconds, **{"session.id": "chat"}))[0]
        return [{**step, "parentSpanId": ""}]

    pipeline.send(call(1000))
    pipeline.restart()
    pipeline.send(call(900))
    pipeline.tick(601)
    pipeline.restart()
    pipeline.send(call(0))
    sql = "SELECT session, steps, status FROM runs ORDER BY started_at"
    assert pipeline.rows(sql) == [("chat", 2, "finished"), ("chat", 1, "running")]


def test_a_person_s_outcome_outlasts_the_application_s(pipeline):
    *steps, root = run_spans("a", 1)
    pipeline.send(steps)
    pipeline.writer.set_outcome("a", "failure")
    pipeline.restart()
    pipeline.send([with_attributes(root, tailstop__run__outcome="success")])
    assert pipeline.run("a").outcome == "failure"


def test_runs_can_be_rebuilt_from_the_spans(pipeline):
    pipeline.send(run_spans("done", 3), run_spans("looped", 20, loop=True), run_spans("open", 2, ended=False))
    before = pipeline.store.runs(order="id")
    if isinstance(database := pipeline.store.database, DuckDB):
        with database.transaction():
            database.execute("DELETE FROM runs")
    else:
        database.execute("TRUNCATE TABLE run_rows")

    assert pipeline.writer.rebuild() == 3
    assert pipeline.store.runs(order="id") == before
    assert pipeline.writer.rebuild() == 3
    assert pipeline.store.runs(order="id") == before


def test_retention_is_off_until_set_and_spares_what_is_recent_or_running(pipeline):
    day = 86_400
    plain = http_call(unnamed(run_spans("", 1, age_seconds=9 * day))[0])
    pipeline.send(run_spans("old", 1, age_seconds=9 * day), run_spans("new", 1, age_seconds=6 * day), [plain])
    pipeline.send(run_spans("open", 1, ended=False, age_seconds=9 * day))
    pipeline.tick()
    assert pipeline.rows("SELECT count(DISTINCT run_id) FROM spans") == [(4,)]

    pipeline.restart("retention_days: 7")
    pipeline.tick()
    assert pipeline.rows("SELECT DISTINCT run_id FROM spans ORDER BY 1") == [("new",), ("open",)]
    assert pipeline.store.span("new", pipeline.store.trajectory("new")[2].span_id).output == "page 0"
