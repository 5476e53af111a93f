"""From the demo's history to its causes, in a browser and on the command line."""

import csv
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tailstop_cli.demo.history import history
from tests.support.collector import Collector
from tests.support.commands import tailstop
from tests.support.dashboard import click, drawn


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("history")) as collector:
        collector.send(history())
        yield collector


def card(page, title):
    return page.get_by_test_id("stCard").filter(has_text=title)


def test_the_command_names_what_the_demo_planted(filled, monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", filled.url)
    found = json.loads(tailstop("explain", "--since=24h", "--json").stdout)
    assert {cause["kind"]: cause["where"] for cause in found["causes"]} == {
        "cache": {"task": "fix-bug", "labels": {"release": "v2"}},
        "tool_results": {"task": "research", "tool": "read_page", "labels": {"release": "v2"}},
        "price": {"task": "refund", "labels": {"region": "eu"}},
        "loops": {"task": "fix-bug"},
    }
    assert "In `fix-bug`, the input read from the cache fell" in tailstop("explain", "--versus=release=v1").stdout


def test_one_click_from_the_tail_to_the_causes_and_on_to_their_runs(page, dashboard, filled):
    page.goto(dashboard.url)
    expect(page.get_by_role("status").filter(has_text="Largest cause")).to_contain_text("read from the cache fell")
    click(page, "See why")
    expect(card(page, "Why it changed")).to_contain_text("the model changed from gpt-4.1-mini to gpt-4.1")
    with drawn(page).expect_download() as download:
        click(page, "Download CSV")
    rows = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    assert {row["task"] for row in rows} == {"refund", "research", "fix-bug"}

    card(page, "Why it changed").get_by_role("link").first.click()
    page.wait_for_url("**/runs?*task=fix-bug*label=release%3Dv2*")
    page.go_back()
    expect(card(page, "Over time")).to_be_visible()
    card(drawn(page), "Over time").locator(".mark-rect.role-mark path").first.click()
    page.wait_for_url("**/runs?*until=*task=*")

    [run] = filled.get("runs", task="research", order="-cost_usd", limit=1)["runs"]
    page.goto(f"{dashboard.url}/run?id={run['id']}")
    expect(card(drawn(page), "What the context held")).to_contain_text("marked as a cache miss")
