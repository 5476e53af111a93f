"""Which runs a filter, a named backtest and a window rule are about, on both stores."""

import pytest

from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.waiting import eventually

CONFIG = """\
rules:
  - {name: silent, task: nightly, over: 15m, when: runs < 1, then: alert}
  - {name: lively, task: job, over: 15m, when: runs < 1, then: alert}
budgets:
  - {name: paused, max_steps: 1, enabled: false}
"""


@pytest.fixture(scope="module")
def api(tmp_path_factory, new_store):
    with Collector(tmp_path_factory.mktemp("selections"), CONFIG, env={"TAILSTOP_STORE": new_store()}) as collector:
        old = [
            run_spans(f"old-{number:02}", 2, age_seconds=60, **{"tailstop.label.release": f"v{number // 2:02}"})
            for number in range(50)
        ]
        new = run_spans("new", 5, **{"tailstop.label.release": "v99"})
        send(collector, *old, new, run_spans("stuck", 25, loop=True, task="other"))
        yield collector


def ids(api, **query):
    return [run["id"] for run in api.get("runs", order="id", **query)["runs"]]


def test_places_by_cost_are_exact_despite_ties(api):
    assert ids(api, task="job", cost_rank="1-1") == ["new"]
    assert ids(api, task="job", cost_rank="2-3") == ["old-00", "old-01"]
    assert api.get("charts/tools", cost_rank="1-2")["tools"][0]["calls"] == 30
    assert api.request("GET", "/api/v1/runs?cost_rank=3-2").status == 400


def test_looping_runs_are_listed_and_found_by_their_story_as_shown(api):
    assert ids(api, where="looped") == ids(api, search=api.get("runs/stuck")["story"].replace("`", "")) == ["stuck"]
    assert ids(api, where="not looped and not hit_ceiling and steps > 2") == ["new"]


def test_the_newest_release_is_offered_though_it_is_the_rarest(api):
    assert "release=v99" in api.get("charts/choices")["labels"]


def test_a_budget_that_is_off_limits_nothing(api):
    assert api.get("tail")["ceiling_rate"] == 0


def test_a_silent_task_fires_its_window_rule(api):
    def firing():
        return [(alert["rule"], alert["group"]) for alert in api.get("alerts")["alerts"] if not alert["resolved_at"]]

    eventually(lambda: firing() == [("silent", "nightly")])


@pytest.mark.parametrize(("kind", "killed", "of"), [("rule", 1, 1), ("budget", 2, 52)])
def test_a_named_backtest_counts_its_own_kills_among_the_runs_that_it_applies_to(api, kind, killed, of):
    text = "rules: [{name: x, labels: {release: 'v9*'}, when: steps > 1, then: kill}]\n"
    report = api.post("rules/backtest", text=text + "budgets: [{name: x, max_tool_calls: 3}]", name="x", kind=kind)
    [entry] = [entry for entry in report["entries"] if (entry["name"], entry["kind"]) == ("x", kind)]

    assert (entry["alone"]["runs"], report["hits_total"], report["runs"]) == (killed, killed, of)
