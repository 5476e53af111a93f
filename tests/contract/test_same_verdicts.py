"""A run gets the same id, labels, usage, cost and verdicts through the SDK, the gateway, plain OTLP and a backtest.

These differences must remain, and each has a test of its own below:

1. A guard stops a run before the call that would pass a ceiling. The collector and a backtest learn of a call when it
   is over, so they name the same budget one step later.
2. A guard does not know what a call will cost, and holds its whole input at the uncached price. So it may refuse a
   call that would have fitted. Its estimate of the input rests on the earlier calls that it remembers, so two guards
   can stop at different steps under a dollar or token ceiling.
3. A guard lowers a call's output limit to what the budget can pay for, and a reply that ends there kills the run.
4. A guard refuses a tool that passes through it before the tool runs. Any other tool is counted afterwards.
5. A guard ends a call at the run's deadline. The collector sees how long the call took.
6. A guard's kill is enforced, and the run makes no more calls. The collector's is a request, so it counts and judges
   what follows.
7. The collector only flags a run that had ended when its spans arrived, since nothing is left to kill.

Each way in is also given the same knowledge. The gateway cannot see the caller's resource or spans, so their labels are
sent along. The OTLP spans hold replies, arguments and results, without which the collector cannot see a loop.
"""

import json
import time
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import openai
import pytest
from hypothesis import HealthCheck, Phase, example, given, seed, settings
from hypothesis import strategies as st

import tailstop
from tests.contract.scenarios import (
    ATTRIBUTES,
    INPUT_USD,
    LABELS,
    MAX_OUTPUT_TOKENS,
    OUTPUT_USD,
    RESOURCE,
    Scenario,
    Step,
    Tool,
    through_gateway,
    through_otlp,
    through_sdk,
    tracer_provider,
)
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.gateway import Gateway
from tests.support.provider import Provider

GUARDS = [through_sdk, through_gateway]
FAILED = Step(input_tokens=0, output_tokens=0, fails=True)


class Verdict(NamedTuple):
    step: int
    rule: str
    action: str


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home = tmp_path_factory.mktemp("verdicts")
    with pytest.MonkeyPatch.context() as patch, Provider() as provider:
        patch.setenv("TAILSTOP_HOME", str(home))
        with Gateway(home, provider.config) as gateway, Collector(home) as collector:
            patch.setenv("OTEL_RESOURCE_ATTRIBUTES", ",".join(map("=".join, RESOURCE.items())))
            tailstop.init()
            with openai.OpenAI(base_url=f"{provider.url}/v1", max_retries=0) as client:
                tracer = tracer_provider().get_tracer("shop")
                yield SimpleNamespace(
                    provider=provider, gateway=gateway, collector=collector, client=client, tracer=tracer
                )
            tailstop.shutdown()


def configure(site, *, rules=(), budgets=()):
    sections = {"label_attributes": {"customer": "app.customer_id"}, "rules": rules, "budgets": budgets}
    text = site.provider.config + "".join(f"{name}: {json.dumps(value)}\n" for name, value in sections.items())
    body = {"text": text, "version": site.collector.get("config")["version"]}
    response = site.collector.request("PUT", "/api/v1/config", json=body)
    assert response.status == 200, response.data
    return response.json()["config"]


def soon(check, *arguments):
    """Repeats the assertions while a guard's spans and verdicts are on their way to the collector."""
    deadline = time.monotonic() + 15
    while True:
        try:
            return check(*arguments)
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def stored(site, run_id):
    run = site.collector.get(f"runs/{run_id}")
    assert run, f"no run has the id {run_id}"
    return run


def kill_of(run):
    return run["kill"] and Verdict(run["kill"]["step"], run["kill"]["rule"], "kill")


def flags_of(run):
    """Each rule's first. A loop nudge can come again."""
    flags = [Verdict(flag["step"], flag["rule"], flag["action"]) for flag in run["flags"]]
    return set({flag.rule: flag for flag in sorted(flags, reverse=True)}.values())


def backtest(site, run_id):
    """The kill that a backtest finds, and the first trip of each rule and budget that does not kill."""

    def ask(name=None):
        report = site.collector.post(f"rules/backtest?search={run_id}", name=name)
        assert report["runs"] == 1
        return report

    def verdicts(report):
        return [Verdict(hit["step"], hit["rule"], hit["action"]) for hit in report["hits"]]

    whole = ask()
    trips = [ask(entry["name"]) for entry in whole["entries"] if entry["alone"]["runs"]]
    spared = [report for report in trips if any(hit["action"] != "kill" or hit["shadow"] for hit in report["hits"])]
    return next(iter(verdicts(whole)), None), {verdict for report in spared for verdict in verdicts(report)}


def assert_figures(run, scenario, steps):
    assert (run["task"], run["labels"]) == (scenario.task, scenario.labels)
    assert run["steps"] == len(steps)
    assert run["input_tokens"] == sum(step.input_tokens for step in steps)
    assert run["cache_read_tokens"] == sum(step.cached_tokens for step in steps)
    assert run["output_tokens"] == sum(step.output_tokens for step in steps)
    assert run["cost_usd"] == pytest.approx(sum(step.usd for step in steps), abs=1e-9)
    assert not run["cost_estimated"]


def may_not_fit(budget, scenario, made):
    """Whether the call after `made` steps could pass the budget, for all that a guard knows beforehand."""
    steps = scenario.steps[: made + 1]
    prompt = 1.25 * max(step.input_tokens for step in steps) + 1000
    before = [step for step in steps[:-1] if budget.get("per") != "agent" or step.agent == steps[-1].agent]
    worst = {
        "max_usd": sum(step.usd for step in before) + prompt * INPUT_USD + MAX_OUTPUT_TOKENS * OUTPUT_USD,
        "max_tokens": sum(step.input_tokens + step.output_tokens for step in before) + prompt + MAX_OUTPUT_TOKENS,
        "max_steps": len(before) + 1,
    }
    return any(use > budget[ceiling] for ceiling, use in worst.items() if ceiling in budget)


def billed(site, scenario):
    """The steps that reached the provider, with the output that it really wrote."""
    return tuple(
        replace(step, output_tokens=request.answer.output_tokens) if request.answer else step
        for step, request in zip(scenario.steps, site.provider.requests, strict=False)
    )


def assert_guard_agrees(site, run_id, steps, scenario, budgets, unguarded):
    run, made = stored(site, run_id), len(steps)
    assert_figures(run, scenario, steps)
    kill, flags, later_kill, later_flags = kill_of(run), flags_of(run), kill_of(unguarded), flags_of(unguarded)
    if not kill:
        assert (later_kill, flags, made) == (None, later_flags, len(scenario.steps))
        assert (run["tool_calls"], run["errors"]) == (unguarded["tool_calls"], unguarded["errors"])
        assert backtest(site, run_id) == (None, flags)
        return
    assert kill.step == made
    whole = made if steps == scenario.steps[:made] else made - 1  # the last reply may have been cut short
    assert {flag for flag in later_flags if flag.step < made} <= flags
    assert {flag for flag in flags if flag.step <= whole} <= later_flags
    if kill != later_kill:
        assert not later_kill or later_kill.step >= made
        budget = next((budget for budget in budgets if budget["name"] == kill.rule), {})
        assert may_not_fit(budget, scenario, whole), f"{kill}, where the collector has {later_kill}"


tools = st.builds(Tool, st.sampled_from(["search", "read"]), st.integers(1, 3), st.sampled_from([False, False, True]))


@st.composite
def conversations(draw, agent):
    """Steps that ask for tools or fail, with a growing prompt, and then an answer."""
    asked = draw(st.lists(st.lists(tools, max_size=2, unique_by=lambda tool: tool.name), min_size=1, max_size=4))
    steps, prompt = [], 0
    for number, wanted in enumerate([*asked, []]):
        if not wanted and number < len(asked):
            steps.append(replace(FAILED, agent=agent))
            continue
        cached, prompt = draw(st.sampled_from([0, prompt])), prompt + draw(st.integers(1000, 4000))
        output = draw(st.integers(40, MAX_OUTPUT_TOKENS - 1))
        reasoning = draw(st.sampled_from([0, output // 2]))
        steps.append(Step(agent, prompt, cached, output, reasoning, tuple(wanted)))
    return steps


@st.composite
def scenarios(draw):
    named_by = draw(st.sampled_from(["id", "trace", "session"]))
    teams = [[""]] if named_by == "session" else [[""], ["clerk"], ["clerk", "auditor"]]
    steps = [step for agent in draw(st.sampled_from(teams)) for step in draw(conversations(agent))]
    return Scenario(tuple(steps), named_by, draw(st.frozensets(st.sampled_from(list(ATTRIBUTES)))))


selectors = st.one_of(
    st.sampled_from([{}, {"task": "sup*"}, {"task": "billing"}]),
    st.sampled_from([{}, *({"labels": {name: value}} for name, value in LABELS["resource"].items())]),
    st.sampled_from([{"labels": LABELS[source]} for source in ATTRIBUTES]),
)
LEVELS = {
    "steps": st.integers(0, 4),
    "tool_calls": st.integers(0, 3),
    "tokens": st.integers(1000, 20_000),
    "cost_usd": st.integers(1, 40).map(lambda mills: mills / 1000),
    "context_tokens": st.integers(1000, 8000),
    "errors": st.integers(0, 2),
    "agents": st.integers(0, 1),
    "depth": st.integers(0, 1),
    "repeats": st.integers(0, 2),
    "retries": st.integers(0, 1),
}
comparisons = st.one_of([level.map(f"{fact} > {{}}".format) for fact, level in LEVELS.items()])
conditions = comparisons | st.builds("{} {} {}".format, comparisons, st.sampled_from(["and", "or"]), comparisons)
actions = st.sampled_from([{"then": "kill"}, {"then": "alert"}, {"then": "nudge"}, {"then": "kill", "shadow": True}])
rules = st.builds(lambda when, action, selector: {"when": when, **action, **selector}, conditions, actions, selectors)

ceilings = st.one_of(
    st.fixed_dictionaries({"max_usd": LEVELS["cost_usd"].map(lambda usd: usd + 0.01)}),
    st.fixed_dictionaries({"max_tokens": st.integers(5000, 25_000)}),
    st.fixed_dictionaries({"max_steps": st.integers(1, 4)}),
    st.fixed_dictionaries({"max_tool_calls": st.integers(1, 3)}),
)
limits = st.one_of(
    ceilings,
    ceilings.map(lambda ceiling: {**ceiling, "then": "alert"}),
    ceilings.map(lambda ceiling: {**ceiling, "per": "agent"}),
    st.just({"max_seconds": 3600}),
    st.fixed_dictionaries({"expected_steps": st.integers(1, 3)}),
    st.fixed_dictionaries({"per": st.just("tool"), "tool": st.sampled_from(["*", "read"]), "max_steps": st.just(1)}),
    st.fixed_dictionaries({"name": st.just("backstop"), "max_steps": st.integers(1, 4)}),
)
budgets = st.builds(lambda limit, selector: limit | selector, limits, selectors)


def named(kind, entries):
    return list(
        {entry["name"]: entry for entry in ({"name": f"{kind}-{n}", **e} for n, e in enumerate(entries))}.values()
    )


def reading(pages, agent="", **step):
    """A step that asks for each page, and then an answer."""
    return (*(Step(agent, tools=(Tool("read", page),), **step) for page in pages), Step(agent, **step))


EVERY_SOURCE = frozenset(ATTRIBUTES)
TWO_AGENTS = Scenario(reading([1], "clerk") + reading([2, 3, 4], "auditor"))


@seed(13)
@settings(
    max_examples=20,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(scenarios(), st.lists(rules, max_size=2), st.lists(budgets, min_size=1, max_size=2))
@example(Scenario(reading([1] * 7)), [], [])  # the built-in loop rules
@example(Scenario(reading([1, 2, 3], input_tokens=5_000_000)), [], [{"max_seconds": 3600}])  # the built-in backstop
@example(Scenario(reading([1, 2, 3])), [], [{"max_tool_calls": 2}])
@example(Scenario(reading([1, 2, 3])), [], [{"expected_steps": 2}, {"per": "tool", "max_steps": 1}])
@example(TWO_AGENTS, [{"when": "depth > 0", "then": "alert"}], [{"max_tool_calls": 1, "then": "alert"}])
@example(TWO_AGENTS, [{"when": "agents > 1", "then": "alert"}], [{"per": "agent", "max_steps": 3}])
@example(Scenario(reading([1, 2]), "trace", EVERY_SOURCE), [], [{"labels": {"customer": "hooli"}, "max_steps": 2}])
@example(Scenario(reading([1, 2]), "session", EVERY_SOURCE), [], [{"labels": {"team": "blue"}, "max_steps": 2}])
def test_a_run_is_judged_alike_everywhere(site, scenario, rules, budgets):
    in_force = configure(site, rules=named("rule", rules), budgets=named("budget", budgets))
    guarded = [(play(site, scenario), billed(site, scenario)) for play in GUARDS]
    run_id = through_otlp(site, scenario)

    unguarded = stored(site, run_id)
    assert_figures(unguarded, scenario, scenario.steps)
    assert unguarded["tool_calls"] == sum(len(step.tools) for step in scenario.steps)
    assert backtest(site, run_id) == (kill_of(unguarded), flags_of(unguarded))

    for guarded_id, steps in guarded:
        soon(assert_guard_agrees, site, guarded_id, steps, scenario, in_force["budgets"], unguarded)
    by_estimate = {budget["name"] for budget in in_force["budgets"] if budget.keys() & {"max_usd", "max_tokens"}}
    soon(assert_guards_agree, site, [guarded_id for guarded_id, _ in guarded], by_estimate)


def assert_guards_agree(site, run_ids, by_estimate):
    first, second = runs = [stored(site, run_id) for run_id in run_ids]
    if not any(run["kill"] and run["kill"]["rule"] in by_estimate for run in runs):
        assert (kill_of(first), flags_of(first)) == (kill_of(second), flags_of(second))


def killed(site, run_id, steps):
    def check():
        run = stored(site, run_id)
        assert run["kill"]
        assert run["steps"] == steps
        return run

    return soon(check)


@pytest.mark.parametrize("ceiling", [{"max_steps": 2}, {"max_tokens": 5000}, {"max_usd": 0.011}])
def test_a_guard_stops_before_the_call_and_the_collector_after_it(site, ceiling):
    configure(site, budgets=[{"name": "small", **ceiling}])
    scenario = Scenario(reading([1, 2, 3, 4]))
    for play in GUARDS:
        run = killed(site, play(site, scenario), steps=2)
        assert (kill_of(run), site.provider.calls) == ((2, "small", "kill"), 2)
    run_id = through_otlp(site, scenario)
    assert kill_of(stored(site, run_id)) == backtest(site, run_id)[0] == (3, "small", "kill")


def test_a_guard_refuses_a_call_that_fits_only_if_the_cache_hits(site):
    first, cached = Step(input_tokens=20_000, tools=(Tool("read", 1),)), Step(input_tokens=20_100, cached_tokens=20_000)
    configure(site, budgets=[{"name": "small", "max_usd": first.usd + cached.usd + 0.001}])
    scenario = Scenario((first, cached))
    for play in GUARDS:
        assert kill_of(killed(site, play(site, scenario), steps=1)) == (1, "small", "kill")
    run_id = through_otlp(site, scenario)
    assert kill_of(stored(site, run_id)) is backtest(site, run_id)[0] is None


def test_a_guard_cuts_a_reply_that_the_budget_cannot_pay_for(site):
    configure(site, budgets=[{"name": "small", "max_tokens": 5000}])
    scenario = Scenario((Step(input_tokens=20, output_tokens=9000),))
    for play in GUARDS:
        run = killed(site, play(site, scenario), steps=1)
        assert kill_of(run) == (1, "small", "kill")
        assert run["input_tokens"] + run["output_tokens"] <= 5000
    run = stored(site, through_otlp(site, scenario))
    assert (kill_of(run), run["output_tokens"]) == ((1, "small", "kill"), 9000)


def test_only_a_tool_that_passes_through_a_guard_is_refused(site):
    configure(site, budgets=[{"name": "two-reads", "per": "tool", "tool": "read", "max_steps": 2}])
    pages = []
    read = tailstop.tool(name="read")(lambda page: pages.append(page))
    with tailstop.run("support"), pytest.raises(tailstop.Refused, match="budget of 2 tool calls"):
        for page in 1, 2, 3:
            read(page)
    assert pages == [1, 2]

    def assert_counted_afterwards(run_id):
        run = stored(site, run_id)
        assert (run["tool_calls"], run["kill"], flags_of(run)) == (3, None, {(3, "two-reads", "alert")})

    for play in *GUARDS, through_otlp:
        soon(assert_counted_afterwards, play(site, Scenario(reading([1, 2, 3]))))


def test_a_guard_ends_a_call_at_the_deadline_and_the_collector_sees_its_length(site):
    configure(site, budgets=[{"name": "hurry", "max_seconds": 1}])
    scenario = Scenario((Step(seconds=300),))
    for play in GUARDS:
        run = killed(site, play(site, scenario), steps=1)
        assert (run["kill"]["rule"], run["cost_estimated"]) == ("hurry", True)
        assert run["seconds"] < 300
    run_id = through_otlp(site, scenario)
    run = stored(site, run_id)
    assert kill_of(run) == backtest(site, run_id)[0] == (1, "hurry", "kill")
    assert run["seconds"] >= 300


def test_only_a_guard_enforces_its_kill(site):
    watch = {"name": "later", "when": "steps > 3", "then": "alert"}
    configure(site, rules=[{"name": "long", "when": "steps > 1", "then": "kill"}, watch])
    scenario = Scenario(reading([1, 2, 3, 4]))
    for play in GUARDS:
        run = killed(site, play(site, scenario), steps=2)
        assert (kill_of(run), run["kill"]["enforced"], run["steps_after_kill"]) == ((2, "long", "kill"), True, 0)
        assert not run["flags"]
    run = stored(site, through_otlp(site, scenario))
    assert (kill_of(run), run["kill"]["enforced"], run["steps_after_kill"]) == ((2, "long", "kill"), False, 3)
    assert flags_of(run) == {(4, "later", "alert")}


def test_the_collector_flags_a_run_that_has_ended(site, run_id):
    configure(site, budgets=[{"name": "small", "max_steps": 2}])
    send(site.collector, run_spans(run_id, 4))
    run = stored(site, run_id)
    assert (run["kill"], flags_of(run)) == (None, {(3, "small", "kill")})
    assert backtest(site, run_id)[0] == (3, "small", "kill")


def test_a_backtest_knows_that_a_ceiling_in_code_lifted_the_backstop(site):
    configure(site, budgets=[{"name": "backstop", "max_steps": 2}])
    site.provider.reset()
    run_id = "lifted-in-code"
    with tailstop.run("support", id=run_id, max_steps=9):
        for number in range(4):
            site.client.chat.completions.create(model="gpt-4.1", messages=[{"role": "user", "content": f"{number}?"}])

    def check():
        assert stored(site, run_id)["steps"] == 4
        assert backtest(site, run_id) == (None, set())

    soon(check)
