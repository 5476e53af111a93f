"""The backstop counts by turn, in the ledger and after the fact alike."""

import pytest

from tailstop.config.file import parse
from tailstop.core.accounts import RunInfo
from tailstop.core.meter import Meter, ObservedRun
from tailstop.ledger import Admitted
from tests.ledger.world import run, step


def turn(*dollars, spoken=True):
    """A person speaks, the model uses tools, and its last step answers."""
    steps = [step(cost) for cost in dollars]
    steps[0].user_message, steps[-1].tools_asked = int(spoken), 0
    return steps


def admitted(local, steps, info=None):
    answers = [local.call(info or run(), one.cost_nanos / 1e9, event=one) for one in steps]
    return sum(isinstance(answer, Admitted) for answer in answers)


def verdicts_afterwards(steps):
    observed = ObservedRun(Meter(parse("").with_built_ins()), RunInfo("run", "task"))
    verdicts = [verdict for one in steps for verdict in observed.see(one)]
    return {verdict.rule: verdict for verdict in reversed(verdicts)}


def test_each_turn_has_the_whole_backstop(local):
    steps = turn(12, 12) + turn(12, 12) + turn(10, 10, 10, 10)
    assert admitted(local, steps) == 6
    assert local.state().kill.reason.startswith("this turn has used $20.00 of its budget of $25.00")
    kill = verdicts_afterwards(steps)["backstop"]
    assert (kill.step, kill.reason) == (7, "this turn has used $30.00 of its budget of $25.00")


def test_a_run_has_ten_times_that_in_all(local):
    steps = [one for _ in range(14) for one in turn(10, 10)]
    assert admitted(local, steps) == 25
    assert local.state().kill.reason.startswith("the run has used $250.00 of its budget of $250.00")
    assert verdicts_afterwards(steps)["backstop"].step == 26


def test_answers_with_no_message_between_them_are_one_turn(local):
    steps = turn(5, 5) + [one for _ in range(9) for one in turn(5, spoken=False)]
    assert admitted(local, steps) == 5


@pytest.mark.parametrize(("turns", "at"), [([(4, 4), (6, 6), (6, 6), (6, 6)], 4), ([(4, 4)] * 5, 7)])
def test_it_warns_once_at_ten_dollars_in_a_turn_or_twenty_five_in_all(local, turns, at):
    steps = [one for costs in turns for one in turn(*costs)]
    assert admitted(local, steps) == len(steps)
    assert [(flag.rule, flag.action, flag.step) for flag in local.state().flags] == [("backstop.warning", "alert", at)]
    assert verdicts_afterwards(steps)["backstop.warning"].step == at


def test_a_run_with_a_dollar_ceiling_of_its_own_is_not_warned(local):
    assert admitted(local, turn(20, 20), run(max_usd=50)) == 2
    assert local.state().flags == []
