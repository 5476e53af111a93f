"""Rules and budgets on runs that no guard has seen."""

import pytest

from tailstop.errors import TailstopError
from tailstop.ledger import BudgetUse, Ceilings, Figures, Kill, Resume, RunInfo, Start
from tests.support.agent_spans import STEP_USD, run_spans
from tests.support.clickhouse import DUCKDB_ONLY
from tests.support.span_changes import shifted
from tests.support.waiting import eventually

TOO_LONG = 'rules: [{name: long, when: "steps > 4", then: kill}]\n'


def kill_of(run):
    return run.kill and (run.kill.rule, run.kill.step)


def test_a_loop_is_killed_while_its_root_is_open_and_the_webhook_leaves_without_a_tick(pipeline, receiver):
    pipeline.restart(receiver.config)
    pipeline.send(run_spans("a", 30, loop=True, ended=False))

    run, event = pipeline.run("a"), receiver.wait_for("run.killed")
    assert (run.status, run.kill.rule, run.kill.enforced) == ("killed", "loop", False)
    assert run.looped and run.escalated
    assert (event["run_id"], event["step"], event["tokens"]) == ("a", run.kill.step, 1100 * run.kill.step)
    assert run.steps_after_kill == 30 - run.kill.step > 10
    assert run.cost_usd_after_kill == pytest.approx(run.steps_after_kill * STEP_USD)


@pytest.mark.parametrize(
    ("config", "kill"),
    [
        (TOO_LONG, ("long", 5)),
        ("budgets: [{name: few, max_steps: 6}]", ("few", 7)),
        ("budgets: [{name: cheap, max_usd: 0.01}]", ("cheap", 4)),
        ("budgets: [{name: tools, max_tool_calls: 2}]", ("tools", 3)),
    ],
)
@DUCKDB_ONLY
def test_the_step_of_a_kill_does_not_depend_on_batching(pipeline, config, kill):
    pipeline.restart(config)
    pipeline.send(run_spans("whole", 8, ended=False))
    for span in run_spans("apart", 8, ended=False):
        pipeline.send([span])

    assert kill_of(pipeline.run("whole")) == kill_of(pipeline.run("apart")) == kill
    assert pipeline.run("whole").hit_ceiling == config.startswith("budgets")


def test_a_tools_budget_alerts_once_and_its_account_outlasts_a_restart(pipeline):
    config = "budgets: [{name: searches, per: tool, max_steps: 4}]"
    pipeline.restart(config)
    spans = list(run_spans("a", 8, loop=False, ended=False))
    pipeline.send(spans[:6])
    pipeline.restart(config)
    pipeline.send(spans[6:])

    run = pipeline.run("a")
    assert [(flag.rule, flag.action, flag.step) for flag in run.flags] == [("searches", "alert", 5)]
    assert run.hit_ceiling and not run.kill


def test_the_backstop_stops_a_run_with_no_ceiling(pipeline):
    pipeline.send(run_spans("a", 1003, ended=False))
    assert kill_of(pipeline.run("a")) == ("backstop", 1001)


def test_an_ended_or_imported_run_is_flagged_and_not_killed(pipeline):
    pipeline.restart(TOO_LONG + "budgets: [{name: few, max_steps: 6}]")
    pipeline.send(run_spans("ended", 8))
    pipeline.send(run_spans("imported", 8, ended=False, age_seconds=7200), live=False)

    for run in pipeline.store.runs():
        assert [(flag.rule, flag.step) for flag in run.flags] == [("long", 5), ("few", 7)]
    assert pipeline.rows("SELECT status FROM runs ORDER BY id") == [("finished",), ("abandoned",)]
    assert pipeline.ledger.do(Figures()).kills == 0


def test_a_flagged_run_that_goes_on_is_killed(pipeline):
    pipeline.restart(TOO_LONG)
    pipeline.send(run_spans("a", 6))
    pipeline.send([shifted(span, 1) for span in run_spans("a", 2, ended=False)])
    assert kill_of(pipeline.run("a")) == ("long", 7)


def test_a_late_span_completes_a_loop_far_back_in_a_long_run(pipeline):
    pipeline.restart('rules: [{name: spent, when: "tool_calls >= 300 and steps <= 300", then: kill}]')
    spans = list(run_spans("a", 400, ended=False))
    late = spans.pop(581)
    pipeline.send(spans)
    assert pipeline.run("a").kill is None
    pipeline.send([late])
    assert kill_of(pipeline.run("a")) == ("spent", 300)
    assert pipeline.rows("SELECT tool_uses FROM run_tools") == [(400,)]


def test_a_kill_is_never_taken_back(pipeline):
    pipeline.restart(TOO_LONG)
    spans = list(run_spans("a", 7))
    pipeline.send(spans[4:-1])
    pipeline.send(spans[:4], spans[-1:])
    run = pipeline.run("a")
    assert (run.status, kill_of(run), run.steps, pipeline.ledger.do(Figures()).kills) == ("killed", ("long", 5), 7, 1)


def test_a_resumed_run_goes_on_until_another_limit_trips(pipeline):
    pipeline.restart(TOO_LONG + "budgets: [{name: few, max_steps: 8}]")
    spans = list(run_spans("a", 14, ended=False))
    pipeline.send(spans[2:14])
    pipeline.ledger.do(Resume("a", by="ann"))
    assert pipeline.run("a").status == "running"

    pipeline.restart()
    pipeline.send(spans[:2], spans[14:20])  # the late spans have the whole run judged again
    assert kill_of(pipeline.run("a")) == ("few", 9)
    pipeline.ledger.do(Resume("a", by="ann", ceilings=Ceilings(max_steps=12)))
    assert pipeline.run("a").kill is None
    pipeline.send(spans[20:])
    assert kill_of(pipeline.run("a")) == ("few", 13)


def test_a_run_that_an_agents_budget_killed_needs_a_higher_ceiling_to_go_on(pipeline):
    pipeline.restart("budgets: [{name: each, per: agent, max_steps: 3}]")
    spans = list(run_spans("a", 9, ended=False, **{"gen_ai.agent.name": "writer"}))
    pipeline.send(spans[:8])
    assert kill_of(pipeline.run("a")) == ("each", 4)

    with pytest.raises(TailstopError, match="higher ceiling"):
        pipeline.ledger.do(Resume("a", by="ann"))
    pipeline.ledger.do(Resume("a", by="ann", ceilings=Ceilings(max_steps=6)))
    assert pipeline.run("a").kill is None
    pipeline.send(spans[8:])
    assert kill_of(pipeline.run("a")) == ("each", 7)


def test_alerts_and_shadow_rules_only_flag(pipeline, receiver):
    pipeline.restart(
        'rules: [{name: trial, when: "steps > 1", then: kill, shadow: true},'
        ' {name: heads-up, when: "steps > 2", then: alert}]\n'
        "budgets: [{name: soft, max_steps: 3, then: alert}]\n" + receiver.config
    )
    pipeline.send(run_spans("a", 6, ended=False))

    run = pipeline.run("a")
    assert (run.status, run.hit_ceiling) == ("running", False)
    assert [(flag.rule, flag.step) for flag in run.flags] == [("trial", 2), ("heads-up", 3), ("soft", 4)]
    eventually(lambda: {event["rule"] for event in receiver.of_type("alert.firing")} == {"heads-up", "soft"})


@pytest.mark.parametrize(
    "config", ['rules: [{name: slow, when: "seconds > 60", then: kill}]', "budgets: [{name: slow, max_seconds: 60}]"]
)
def test_the_clock_kills_a_silent_run(pipeline, config):
    pipeline.restart(config)
    pipeline.send(run_spans("a", 1, ended=False, age_seconds=27 * 3600), run_spans("ended", 1))
    pipeline.restart()
    pipeline.tick(50)
    assert pipeline.run("a").kill is None
    pipeline.tick(61)
    assert (kill_of(pipeline.run("a")), pipeline.run("ended").kill) == (("slow", 1), None)


def test_shared_budgets_are_charged_once_and_not_for_imports(pipeline):
    pipeline.restart("budgets: [{name: team-daily, per: team, every: day, max_usd: 200}]")
    spans = list(run_spans("a", 3, **{"tailstop.label.team": "blue"}))
    for part in (spans[:2], spans, spans):
        pipeline.send(part)
    pipeline.send(run_spans("b", 3, **{"tailstop.label.team": "blue"}), live=False)
    [use] = pipeline.ledger.do(BudgetUse())
    assert (use.value, use.steps, use.cost_usd) == ("blue", 3, pytest.approx(3 * STEP_USD))


def test_a_guarded_run_is_left_to_its_guard_whose_kill_shows(pipeline):
    for run_id in ("before", "after"):
        pipeline.ledger.do(Start(RunInfo(run_id, "job")))
    pipeline.ledger.do(Kill("before"))
    pipeline.tick()
    pipeline.send(run_spans("before", 1, ended=False), run_spans("after", 30, loop=True, ended=False))
    assert (pipeline.run("before").kill.enforced, pipeline.run("after").status) == (True, "running")

    pipeline.ledger.do(Kill("after"))
    pipeline.restart()
    assert pipeline.run("after").status == "killed"
