"""A collector with known runs, which the tests of a module share."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import needs
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.dashboard import LAPTOP, Dashboard

STEPS = [1 + number % 7 for number in range(117)] + [12, 30]
CONFIG = """\
# Keep this comment.
budgets:
  - {name: release-daily, per: release, every: day, max_usd: 50}
"""


def scripted(run_id, moves, task="scripted", ended=True):
    """A run with a step and a tool call for each (agent, tool, arguments, result)."""
    spans = list(run_spans(run_id, len(moves), task=task, ended=ended))
    for index, (agent, tool, arguments, result) in enumerate(moves):
        call = {
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.arguments": arguments and json.dumps(arguments),
            "gen_ai.tool.call.result": result,
        }
        for span, values in (spans[2 * index], {}), (spans[2 * index + 1], call):
            values = {"gen_ai.agent.name": agent, **values}
            span["attributes"] = [each for each in span["attributes"] if each["key"] not in values]
            span["attributes"] += [{"key": key, "value": {"stringValue": text}} for key, text in values.items() if text]
    return spans


def fill(collector):
    """`job` gets a run for each of STEPS and a loop of 60 steps today, and ten runs of 2 steps the day before."""
    old, new = {"tailstop.label.release": "v1"}, {"tailstop.label.release": "v2"}
    today = [
        run_spans(f"job-{number}", steps, age_seconds=600 * number, **new, **{"session.id": f"chat-{number // 40}"})
        for number, steps in enumerate(STEPS)
    ]
    before = [run_spans(f"old-{number}", 2, age_seconds=30 * 3600, **old) for number in range(10)]
    start = [("support", "read", {"page": page}, f"page {page}") for page in range(5)]
    stuck = [("support", "lookup_account", {"id": 7}, "no such account")] * 55
    send(collector, *today, *before, scripted("worst", start + stuck, task="job"))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("filled"), CONFIG) as collector:
        fill(collector)
        yield collector


@pytest.fixture(scope="module")
def dashboard(filled):
    with Dashboard(filled.url) as started:
        yield started


@pytest.fixture(scope="module")
def context():
    chromium = needs.program("chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_context(viewport=LAPTOP, timezone_id="Asia/Tokyo")


@pytest.fixture
def page(context, dashboard):
    """Fails the test if the page so much as tried to load anything from elsewhere."""
    page = context.new_page()
    page.set_default_timeout(60_000)
    strays = []
    page.on("request", lambda request: urlsplit(request.url).port == dashboard.port or strays.append(request.url))
    page.on("console", lambda message: "Content Security Policy" in message.text and strays.append(message.text))
    yield page
    page.close()
    assert not [stray for stray in strays if not stray.startswith(("data:", "blob:"))]
