from contextlib import closing

import pytest

from tailstop.core.accounts import Breach
from tailstop.core.tool_dedupe import Report
from tailstop.errors import TailstopError
from tailstop.ledger import (
    Admitted,
    Agent,
    Amount,
    BudgetUse,
    Ceilings,
    Changes,
    Check,
    Deliveries,
    End,
    Erase,
    Figures,
    Kill,
    Ledger,
    Recall,
    Rejected,
    Resume,
    ResumeRule,
    Settle,
    Start,
    UnknownRun,
)
from tailstop.ledger.engine import Engine
from tailstop.ledger.sqlite import SqliteFile
from tests.ledger.world import fixed, numbers, run, step, tool_call, usd
from tests.support.waiting import eventually


def loop(world, times, info):
    """The answers to an agent that repeats one tool call."""
    same = tool_call(arguments=2, result=4)
    return [world.call(info, reports=[Report(same, next(numbers), "transcript")]) for _ in range(times)]


def test_a_kill_refuses_everything_until_a_person_resumes(world):
    world.call(run())
    stop = world.do(Kill("run", reason="wrong customer", by="ana"))
    assert (stop.reason, stop.step, stop.enforced) == ("wrong customer (by ana)", 1, True)
    assert world.do(Kill("run", "later")) == stop
    assert [world.call(run()).refusal, world.call(run(), tool="t").refusal] == [stop] * 2
    assert [world.do(Start(run())).refusal, world.do(Check("run")).refusal] == [stop] * 2
    resumed = world.do(Resume("run", by="bo", reason="it was right")).resumes[0]
    assert (resumed.by, resumed.reason, resumed.rule) == ("bo", "it was right", "manual")
    assert isinstance(world.call(run()), Admitted)
    assert (world.do(Figures()).kills, world.do(Figures()).refusals) == (1, 2)


def test_mistaken_kills_and_resumes_name_the_cause(world):
    with pytest.raises(UnknownRun, match="typo"):
        world.do(Kill("typo"))
    world.call(run())
    with pytest.raises(TailstopError, match="not killed"):
        world.do(Resume("run", by="ana"))


def test_any_text_can_name_a_run(world):
    name = "a'; DROP TABLE runs; --\x00\\ ? %s 運" * 200
    world.configure("budgets: [{name: chat, per: session, max_steps: 2}]")
    assert world.calls_that_pass(3, run(name, name, session=name)) == 2
    assert world.do(Kill(name)).run_id == name


def test_a_call_in_flight_is_still_charged_after_a_kill(world):
    world.admit(run(), fixed(1), "open")
    world.do(Kill("run"))
    result = world.do(Settle("run", "open", step(0.4), "interrupted"))
    assert (result.refusal.killed, world.state().spent.nanos) == (True, usd(0.4))


def test_only_resume_raises_a_ceiling(world):
    assert world.calls_that_pass(1, run(max_steps=2)) + world.calls_that_pass(5, run(max_steps=50)) == 2
    for ceilings in Ceilings(), Ceilings(max_steps=2), Ceilings(max_usd=9):
        with pytest.raises(TailstopError, match="--max-steps above 2 steps"):
            world.do(Resume("run", by="ana", ceilings=ceilings))
    assert world.do(Resume("run", by="ana", ceilings=Ceilings(max_steps=5))).ceilings == Ceilings(max_steps=5)
    assert world.calls_that_pass(9, run(max_steps=2)) == 3


def test_a_run_that_ended_with_nothing_left_does_not_start_again(local):
    local.do(Start(run(max_steps=1)))
    local.call(run())
    assert local.do(End("run")).refusal is None
    assert local.do(Start(run(max_steps=9))).refusal.killed


def test_resume_lifts_the_backstop_an_agents_ceiling_or_a_budget_raised_in_the_file(local):
    local.configure("budgets: [{name: ticket, task: support, max_steps: 1}]")
    agents = [Agent("w", ceilings=Ceilings(max_steps=1))]
    assert local.calls_that_pass(4, run("a"), 10) + local.calls_that_pass(4, run("b"), agents=agents) == 3
    assert local.calls_that_pass(4, run("c", "support")) == 1
    local.configure("budgets: [{name: ticket, task: support, max_steps: 3}]")
    for id, ceilings in ("a", Ceilings(max_usd=40)), ("b", Ceilings(max_steps=3)), ("c", Ceilings()):
        local.do(Resume(id, by="ana", ceilings=ceilings))
    assert local.calls_that_pass(4, run("a"), 10) == local.calls_that_pass(4, run("b"), agents=agents) == 2
    assert local.calls_that_pass(4, run("c", "support")) == 2


def test_a_loop_is_nudged_then_killed_and_resume_quiets_the_rule(world):
    answers = loop(world, 15, run())
    assert sum(bool(answer.nudge) for answer in answers if isinstance(answer, Admitted)) == 1
    assert (answers[-1].refusal.rule, world.state().looped) == ("loop", True)
    assert world.do(Resume("run", by="ana")).resumes[0].rule == "loop"
    assert all(isinstance(answer, Admitted) for answer in loop(world, 15, run()))


def test_rules_see_baselines_and_shadow_rules_only_flag(world):
    world.configure(
        """rules:
        - {name: trial, when: "steps >= 2", then: kill, shadow: true}
        - {name: tail, when: "steps > p99(steps)", then: kill}""",
        baselines={"task": {"p99(steps)": 3.0}},
    )
    assert world.calls_that_pass(9, run()) == 4
    assert [(flag.rule, flag.shadow) for flag in world.state().flags] == [("trial", True)]


def test_one_rules_kills_are_resumed_in_one_go(world):
    for id, rule in ("a", "bad"), ("b", "good"), ("c", "bad"):
        world.do(Kill(id, rule, run=run(id)))
    assert world.do(ResumeRule("bad", by="ana")) == ["a", "c"]
    assert [bool(world.state(id).kill) for id in "abc"] == [False, True, False]


def test_a_kill_of_an_unguarded_run_is_only_a_request(world):
    world.configure("budgets: [{name: ticket, max_steps: 6}]")
    stop = world.do(
        Kill(
            "run",
            "ticket",
            "too long",
            step=7,
            ceiling=True,
            run=run(),
            spent=Amount(steps=7),
            breach=Breach("ticket", "", "steps", 6),
        )
    )
    assert (stop.enforced, stop.step) == (False, 7)
    with pytest.raises(TailstopError, match="higher ceiling"):
        world.do(Resume("run", by="ana"))


def test_a_tick_kills_a_run_that_hangs_past_its_deadline(world):
    assert world.do(Start(run(max_seconds=60))).seconds_left == 60
    world.pass_time(45)
    assert world.do(Check("run")).seconds_left == 15
    world.pass_time(20)
    assert world.state().kill.reason == "the run has used 65 s of its budget of 60 s"


def test_a_check_kills_at_an_agents_deadline(world):
    agents = [Agent("slow", ceilings=Ceilings(max_seconds=5))]
    world.do(Start(run(max_seconds=60)))
    world.pass_time(30)
    assert world.admit(run(), agents=agents).seconds_left == 5
    world.pass_time(5)
    assert world.do(Check("run", agents)).refusal.rule == world.state().kill.rule == "agent:slow"


def test_a_rule_on_seconds_needs_no_further_call(local):
    local.configure('rules: [{name: slow, when: "seconds > 100", then: kill}]')
    local.do(Start(run()))
    event = step()
    event.start_ns = event.end_ns = local.now_ns
    local.call(run(), event=event)
    local.pass_time(101)
    assert local.state().kill.rule == "slow"


def test_a_process_enforces_its_own_files_deadline_on_its_own_runs_only(local):
    strict = local.process("budgets: [{name: quick, max_seconds: 0.2}]")
    local.do(Start(run("other")))
    local.call(run("other"))
    strict.do(Start(run("own")))
    local.now_ns += 30 * 10**9
    assert eventually(lambda: local.state("own").kill).rule == "quick"
    assert local.state("other").kill is None


def test_time_spent_ended_or_killed_is_left_out(world):
    world.do(Start(run(max_seconds=60), "first"))
    world.do(Start(run(), "second"))
    for entry in "first", "second":
        world.pass_time(10)
        world.do(End("run", entry))
    world.pass_time(1000)
    assert world.do(Start(run())).seconds_left == 40
    world.pass_time(10)
    world.do(Kill("run"))
    world.pass_time(1000)
    world.do(Resume("run", by="ana"))
    world.pass_time(1000)
    assert world.do(Start(run())).seconds_left == 30


def test_a_run_known_only_by_its_calls_is_not_killed_for_falling_silent(local):
    local.call(run(max_seconds=60))
    local.pass_time(100)
    assert local.state().kill is None
    assert isinstance(local.call(run()), Rejected)


def test_the_feed_gives_each_changed_run_as_it_is_now(world):
    for id in "abc":
        world.call(run(id))
    world.do(Kill("b"))
    world.do(Kill("a"))
    first = world.do(Changes())
    world.do(Resume("b", by="ana"))
    second = world.do(Changes(first.cursor))
    assert [[(state.id, bool(state.kill)) for state in page.runs] for page in (first, second)] == [
        [("b", True), ("a", True)],
        [("b", False)],
    ]
    assert world.do(Changes(second.cursor)).runs == []


def test_a_cursor_from_a_lost_ledger_hides_no_kill_of_the_new_one(tmp_path):
    cursor = 0
    for name in ("lost", "new"):
        with closing(Ledger(Engine(SqliteFile(tmp_path / name)))) as ledger:
            ledger.do(Start(run(name)))
            ledger.do(Kill(name))
            changed = ledger.do(Changes(cursor))
        assert [state.id for state in changed.runs] == [name]
        cursor = changed.cursor


def test_old_runs_are_pruned_and_kills_are_kept(world):
    for info in run("plain"), run("capped", max_usd=1), run("killed"):
        world.call(info)
    world.do(Kill("killed"))
    for days, kept in (1, [True, True, True]), (2, [False, True, True]), (40, [False, False, True]):
        world.pass_time(days * 86_400)
        assert [world.state(id) is not None for id in ("plain", "capped", "killed")] == kept


def test_erasing_leaves_no_name_and_lifts_nothing(world, receiver):
    world.configure("budgets: [{name: chat, per: session, max_steps: 2}]\n" + receiver.config)
    for info in run("private-1", session="private-chat"), run("private-2", session="private-chat"), run("kept"):
        world.admit(info, call_id="call")
        world.do(Settle(info.id, "call", step(), remember={len(info.id): b""}))
    world.do(Kill("private-1", reason="private words"))
    eventually(lambda: world.do(Deliveries())[0].state == "delivered")
    assert world.do(Erase(sessions=["private-chat"])) == 2
    assert (world.state("private-2"), world.do(Deliveries()), world.do(Recall([9]))) == (None, [], None)
    assert [(use.value, use.steps) for use in world.do(BudgetUse())] == [("", 2)]
    assert world.call(run("private-1")).refusal.killed
    assert not any(b"private" in file.read_bytes() for file in world.folder.glob("ledger.sqlite*"))
    assert world.state("kept").spent.steps == 1
    world.do(Resume("private-1", by="ana"))
    assert isinstance(world.call(run("private-1")), Admitted)
