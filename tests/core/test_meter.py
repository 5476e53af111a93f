"""The meter, on runs that it judges after the fact."""

import gc
import random
import weakref

import pytest

from tailstop.config.file import parse
from tailstop.core.accounts import RUN, Account, RunInfo
from tailstop.core.budgets import Budget, Ceilings
from tailstop.core.config import Config
from tailstop.core.events import Mark, Step, ToolCall
from tailstop.core.holds import CallCost, Fits, fit, pressure
from tailstop.core.meter import Meter, ObservedRun, ceilings_in_force, exhausted, overspent
from tailstop.ledger.records import RunRecord

SECOND = 10**9


def observed(budgets, **more):
    return ObservedRun(Meter(parse(f"budgets: [{budgets}]").with_built_ins()), RunInfo("run", "task"), **more)


def step(at, agent="", depth=0):
    return Step(at * SECOND, (at + 1) * SECOND, agent, agent, depth, tokens=100, cost_nanos=10**8, tools_asked=1)


def start(at, agent, depth, inside=""):
    return Mark(at * SECOND, at * SECOND, "agent", agent, agent, depth, inside)


def first_verdict(run, events):
    return next((verdict for event in events for verdict in run.see(event)), None)


@pytest.mark.parametrize("per", ["run", "agent"])
@pytest.mark.parametrize(
    ("limit", "used"),
    [
        ("max_usd: 0.3", "$0.40 of its budget of $0.30"),
        ("max_tokens: 300", "400 tokens of its budget of 300 tokens"),
        ("max_steps: 3", "4 steps of its budget of 3 steps"),
        ("max_seconds: 3", "4 s of its budget of 3 s"),
    ],
)
def test_a_limit_kills_at_the_step_that_passes_it(per, limit, used):
    verdict = first_verdict(observed(f"{{name: b, per: {per}, {limit}}}"), (step(at, "writer", 1) for at in range(9)))
    scope = "the run" if per == "run" else 'the agent "writer"'
    assert (verdict.rule, verdict.action, verdict.step, verdict.reason) == ("b", "kill", 4, f"{scope} has used {used}")


@pytest.mark.parametrize(("budget", "name"), [("max_steps: 2, then: alert", "b"), ("expected_steps: 2", "b.expected")])
def test_a_limit_that_stops_nothing_alerts(budget, name):
    verdict = first_verdict(observed(f"{{name: b, {budget}}}"), map(step, range(9)))
    assert (verdict.rule, verdict.action, verdict.step, verdict.breach) == (name, "alert", 3, None)


def test_each_tool_has_its_own_account_and_only_alerts():
    calls = [ToolCall(0, 1, tool=tool) for tool in ("web_a", "web_b", "read", "read", "read", "web_b", "web_b")]
    verdict = first_verdict(observed("{name: b, per: tool, tool: 'web_*', max_steps: 2}"), calls)
    assert verdict.action == "alert"
    assert verdict.reason == 'the tool "web_b" has used 3 tool calls of its budget of 2 tool calls'


def test_an_agent_pays_for_the_agents_inside_it_and_not_for_those_beside_it():
    run = observed("{name: b, per: agent, agent: lead, max_steps: 2}")
    starts = [start(0, "lead", 1), start(0, "other", 1), start(0, "mine", 2, "lead"), start(0, "theirs", 2, "other")]
    assert first_verdict(run, [*starts, *(step(at, "theirs", 2) for at in range(5))]) is None
    assert first_verdict(run, (step(at, "mine", 2) for at in range(5, 9))).step == 8


@pytest.mark.parametrize(
    ("own", "in_force"),
    [
        ("max_seconds: 60", Ceilings(max_usd=25, max_steps=1000, max_seconds=60)),
        ("max_steps: 5000", Ceilings(max_usd=25, max_steps=5000)),
        ("max_tool_calls: 5", Ceilings(max_usd=25, max_tool_calls=5)),
        ("max_tokens: 900", Ceilings(max_tokens=900)),
        ("max_usd: 90", Ceilings(max_usd=90)),
        ("max_usd: 90, then: alert", Ceilings(max_usd=25, max_steps=1000)),
    ],
)
def test_the_backstop_gives_way_only_where_the_run_has_its_own_ceiling(own, in_force):
    assert observed(f"{{name: b, {own}}}").ceilings == in_force


def test_a_persons_ceiling_replaces_the_budgets():
    run = observed("{name: b, max_steps: 2}", raised={RUN: Ceilings(max_steps=5)})
    assert first_verdict(run, map(step, range(9))).step == 6


def test_an_observed_run_is_freed():
    run = weakref.ref(observed("{name: cap, per: run, max_usd: 1}"))
    gc.collect()
    assert run() is None


def random_budget(draw, name):
    levels = {"max_usd": 0.01, "max_tokens": 1000, "max_steps": 3, "max_seconds": 5, "max_output_tokens": 500}
    chosen = draw.sample([*levels, "max_concurrent"], draw.randint(1, 2))
    settings = {setting: levels.get(setting, 1) * draw.randint(1, 9) for setting in chosen}
    return Budget(name=name, then=draw.choice(["stop", "stop", "alert"]), **settings)


def guards_answers(run, limits, cost):
    return (
        fit(run, limits, cost, is_tool=False),
        overspent(limits, 0),
        exhausted(limits, run),
        pressure(run, limits, cost, Fits(0, 0), 0),
        ceilings_in_force(limits),
        [applied for applied in limits if not applied.limit.stops],
    )


def test_the_deciding_limits_answer_as_all_of_them_do():
    draw, left_out = random.Random(0), 0
    for _ in range(500):
        meter = Meter(Config(budgets=[random_budget(draw, f"b{n}") for n in range(12)]).with_built_ins())
        nanos, tokens, steps, seconds = (draw.randint(0, most) for most in (3 * 10**7, 3000, 9, 15))
        account = Account(nanos, tokens, steps, held_tokens=draw.choice([0, 900]), in_flight=draw.randint(0, 3))
        info = RunInfo("run", "task", ceilings=Ceilings(max_usd=draw.choice([None, 0.04])))
        run = RunRecord(info, account=account, elapsed_ns=seconds * SECOND, last_nanos=10**6, last_tokens=100)
        cost = CallCost(100, 10**5, 8000, output_limit=draw.choice([None, 800]), output_most=4000)
        every, deciding = meter.run_limits([run]), meter.run_limits([run], deciding=True)
        assert guards_answers(run, deciding, cost) == guards_answers(run, every, cost)
        left_out += len(every) - len(deciding)
    assert left_out > 500
