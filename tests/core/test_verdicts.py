import pytest

from tailstop.core.events import NS_PER_SECOND
from tests.core.play import Play
from tests.core.test_loops import paging_by_offset, played, same_call


def rule(when, then="kill", more=""):
    return f'rules: [{{name: mine, when: "{when}", then: {then}, {more}}}]'


@pytest.mark.parametrize(
    ("when", "step"),
    [
        ("steps > 3", 4),
        ("tool_calls >= 3", 3),
        ("tokens > 3000", 3),
        ("cost_usd >= 0.05", 5),
        ("seconds > 10", 6),
        ("context_tokens >= 1600", 7),
        ("repeats < 1 and steps == 2", 2),
    ],
)
def test_a_rule_trips_once_at_the_step_where_it_first_holds(when, step):
    run = played(paging_by_offset, 10, Play(rule(when)))
    assert [(verdict.rule, verdict.step) for verdict in run.verdicts] == [("mine", step)]


def test_each_of_many_rules_trips_at_its_own_step():
    conditions = ["steps > 6", "tokens > 9e9 or steps == 3", "errors < 1 and steps >= 5", "steps * 2 > 3", "agents > 1"]
    rules = ", ".join(f'{{name: r{n}, when: "{when}", then: alert}}' for n, when in enumerate(conditions))
    run = played(paging_by_offset, 10, Play(f"rules: [{rules}]"))
    assert [(verdict.rule, verdict.step) for verdict in run.verdicts] == [("r3", 2), ("r1", 3), ("r2", 5), ("r0", 7)]


def test_a_rule_on_loop_facts_can_be_stricter_than_the_built_in_ones():
    run = played(same_call, 4, Play(rule("repeats >= 2 and steps > 1 or errors > 5")))
    assert (run.kill.rule, run.kill.step, run.kill.loop) == ("mine", 2, True)


@pytest.mark.parametrize(
    ("task", "labels", "trips"),
    [
        ("support-eu", {"env": "prod-1"}, True),
        ("support-eu", {"env": "test"}, False),
        ("support-eu", {}, False),
        ("sales", {"env": "prod-1"}, False),
    ],
)
def test_a_rule_selects_by_task_and_labels(task, labels, trips):
    config = rule("steps > 1", more="task: 'support-*', labels: {env: 'prod-*'}")
    assert bool(played(paging_by_offset, 3, Play(config, task=task, labels=labels)).kill) == trips


def test_a_baseline_is_the_tasks_own_and_without_one_the_rule_is_silent():
    config, baselines = rule("steps > 1.5 * p99(steps)"), {"job": {"p99(steps)": 4}}

    reason = played(paging_by_offset, 20, Play(config, baselines)).kill.reason
    assert reason.startswith("steps > 1.5 * p99(steps) (steps is 7, p99(steps) is 4). Made 7 steps")
    assert not played(paging_by_offset, 20, Play(config, baselines, task="new")).verdicts


def test_a_built_in_rule_can_be_replaced_shadowed_or_switched_off():
    def loop(more):
        return played(same_call, 20, Play(f"rules: [{{name: loop, when: repeats >= 12, then: kill, {more}}}]")).kill

    assert (loop("").step, loop("").shadow) == (12, False)
    assert loop("shadow: true").shadow
    assert loop("enabled: false") is None


def test_a_nudge_says_the_rules_own_message():
    run = played(paging_by_offset, 5, Play(rule("steps >= 2", "nudge", "message: Wrap up.")))
    assert [nudge.nudge for nudge in run.nudges] == ["Wrap up."]


def test_a_rule_on_seconds_trips_while_nothing_happens():
    run = played(paging_by_offset, 1, Play(rule("seconds > 60")))

    def tick(seconds):
        return [verdict.rule for verdict in run.meter.tick(run.facts, run.now_ns + seconds * NS_PER_SECOND, "job", {})]

    assert (tick(10), tick(70), tick(80)) == ([], ["mine"], [])


def test_resuming_clears_the_loop_quiets_the_rule_and_leaves_out_the_time_stopped():
    run = played(same_call, 5, Play(rule("repeats >= 6 or seconds > 100")))
    run.facts.resume("loop", 3600 * NS_PER_SECOND)
    run.verdicts.clear()
    run.wait(3600)

    assert played(same_call, 5, run).kill is None
    assert (played(same_call, 1, run).kill.rule, run.facts.seconds) == ("mine", 22)
