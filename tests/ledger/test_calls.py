"""Admit and Settle: whose budgets a call is charged to, and what a second copy of either is told."""

import pytest

from tailstop.core.tool_dedupe import TRANSCRIPT, Report
from tailstop.ledger import Admit, Admitted, BudgetUse, Figures, Kill, Rejected, Resume, Settle
from tests.ledger.world import fixed, run, step, tool_call, writing


@pytest.mark.parametrize("own", [{"max_seconds": 3600}, {"max_steps": 5000}, {"max_tool_calls": 9}])
def test_the_backstops_dollars_hold_beside_a_ceiling_on_something_else(local, own):
    assert local.calls_that_pass(8, run(**own), 5) == 5
    assert local.state().kill.rule == "backstop"


def test_a_call_is_charged_under_its_own_labels(local):
    local.configure("budgets: [{name: each, per: engineer, max_usd: 3}]")
    local.call(run(labels={"engineer": "first"}), 1)
    assert local.calls_that_pass(5, run(labels={"engineer": "second"}), 1) == 3
    local.call(run(), 1)
    assert {use.value: use.cost_usd for use in local.do(BudgetUse())} == {"first": 2, "second": 3}


def test_a_reported_tool_call_alerts_at_the_step_that_asked_for_it(local):
    local.configure("budgets: [{name: tools, max_tool_calls: 1, then: alert}]")
    local.call(run())
    local.call(run(), reports=[Report(tool_call(), key, TRANSCRIPT) for key in (1, 2)])
    assert [(flag.rule, flag.step) for flag in local.state().flags] == [("tools", 1)]


def test_a_refusal_is_given_again_and_counted_once(local):
    local.configure("budgets: [{name: all, per: all, max_usd: 1}]")
    admit = Admit(run(), "call", fixed(2), reports=[Report(tool_call(), 1, TRANSCRIPT)])
    first = local.do(admit)
    assert isinstance(first, Rejected) and first.repeated == []
    assert local.do(admit) == first
    assert local.do(Figures()).refusals == 1


def test_a_second_settle_still_asks_for_a_retry(local):
    assert local.admit(run(max_usd=1), writing(), "call").for_budget
    settle = Settle("run", "call", step(0.1), cut_short=True, can_retry=True)
    assert [local.do(settle).retry for _ in range(2)] == [True, True]


def test_a_first_guard_is_told_each_time_that_its_call_was_counted_elsewhere(local):
    local.admit(run(), fixed(1), "sdk")
    local.admit(run("gateway's"), fixed(1), "gateway", takes_over=("run", "sdk"))
    local.do(Settle("run", "gateway", step(1)))
    assert [local.do(Settle("run", "sdk", step(1))).counted for _ in range(2)] == [False, False]
    assert local.state().spent.steps == 1


def test_a_late_copy_of_a_kill_does_not_undo_a_resume(local):
    local.call(run())
    kill = Kill("run")
    first = local.do(kill)
    local.do(Resume("run", by="ana"))
    assert local.do(kill) == first
    assert isinstance(local.call(run()), Admitted)
