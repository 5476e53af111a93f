"""How a run's verdicts may differ between the SDK, the gateway, plain OTLP and a backtest.

These differences must remain, and each has a test of its own below:

1. A guard stops a run before the call that would pass a ceiling. The collector and a backtest learn of a call when it
   is over, so they name the same budget one step later.
2. A guard does not know what a call will cost, and holds its whole input at the uncached price. So it may refuse a
   call that would have fitted.
3. A guard ends a call at the run's deadline. The collector sees how long the call took.
4. A guard's kill is enforced, and the run makes no more calls. The collector's is a request, so it counts and judges
   what follows.
5. The collector only flags a run that had ended when its spans arrived, since nothing is left to kill.

The gateway also cannot see the caller's resource or spans, so `through_gateway` sends their labels along.
"""

import json
import time
from types import SimpleNamespace
from typing import NamedTuple

import openai
import pytest

import tailstop
from tests.contract.scenarios import (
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


def reading(pages, agent="", **step):
    """A step that asks for each page, and then an answer."""
    return (*(Step(agent, tools=(Tool("read", page),), **step) for page in pages), Step(agent, **step))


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
