"""A rule or budget that a missing label keeps from applying says so, in `rules check` and on the Rules page."""

import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tests.dashboard.test_pages import Page
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.gateway import Gateway
from tests.support.provider import Provider
from tests.support.waiting import eventually

LIMITS = """
budgets:
  - {name: per-customer, per: customer, every: day, max_usd: 5}
  - {name: per-team, per: team, every: day, max_usd: 5}
  - {name: support-teams, task: support, per: team, every: day, max_usd: 5}
  - {name: free-teams, labels: {tier: free}, per: team, max_usd: 5}
  - {name: per-region, task: batch, per: region, max_usd: 5}
  - {name: batch-runs, task: batch, labels: {region: eu}, max_usd: 5}
  - {name: per-session, per: session, max_usd: 5}
rules:
  - {name: "<b>misspelt</b>", labels: {teem: blue}, when: "steps > 50", then: kill}
  - {name: switched-off, labels: {teem: blue}, when: "steps > 50", then: kill, enabled: false}
  - {name: customer-spend, over: 1h, per: customer, when: "spend_usd > 50", then: alert}
"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    """`customer` is only on the application's own spans, `team` is not on billing's calls, and batch has no guard."""
    home = tmp_path_factory.mktemp("labels")
    with Provider() as provider, Gateway(home, provider.config + LIMITS) as gateway, Collector(home) as collector:
        gateway.chat(run="first", task="support", labels="team=blue,tier=free")
        gateway.chat(run="second", task="support", labels="team=red,tier=paid")
        gateway.chat(run="third", task="billing", labels="tier=paid")
        eventually(lambda: collector.get("runs")["total"] == 3)
        own_span = run_spans("first", 0, task="support", **{"tailstop.label.customer": "hooli"})
        send(collector, own_span, run_spans("nightly", 2, task="batch", **{"tailstop.label.region": "eu"}))
        assert collector.get("runs/first")["labels"]["customer"] == "hooli"
        yield collector


def test_each_kind_of_missing_label_is_found(collector):
    found = collector.get("rules/missing-labels")["missing"]
    assert [(each["name"], each["label"], each["missing_from"]) for each in found] == [
        ("per-customer", "customer", "all guarded calls"),
        ("per-team", "team", "some guarded calls"),
        ("per-region", "region", "all guarded calls"),
        ("<b>misspelt</b>", "teem", "all runs"),
    ]
    assert "1 of the latest 3 guarded runs" in found[1]["message"]


def test_rules_check_warns_of_the_file_that_it_is_given(collector, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", collector.url)
    (draft := tmp_path / "draft.yaml").write_text("budgets: [{name: new, labels: {customer: hooli}, max_steps: 2}]")
    result = CliRunner().invoke(main, ["rules", "check", str(draft)])
    assert result.exit_code == 0
    assert result.stdout.splitlines()[1:] == [
        'Warning: The budget "new" needs the label "customer", which is on stored runs but on no guarded call. '
        "No guard applies it."
    ]


def test_rules_check_says_when_it_could_not_look(home):
    (home / "tailstop.yaml").write_text(LIMITS)
    result = CliRunner().invoke(main, ["rules", "check"])
    assert result.exit_code == 0
    assert "labels were not compared" in result.stderr


@pytest.mark.parametrize("tab", ["rules", "budgets"])
def test_the_rules_page_warns(collector, monkeypatch, tab):
    monkeypatch.setenv("TAILSTOP_URL", collector.url)
    text = Page("rules", tab=tab).text
    assert all(each["message"] in text for each in collector.get("rules/missing-labels")["missing"])
    assert "<b>misspelt</b>" in text
