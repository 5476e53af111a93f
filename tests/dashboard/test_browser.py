"""Chromium, the dashboard's own process and a real collector."""

import os
import re
import subprocess
import sys
from urllib.parse import quote

import pytest
import urllib3
from playwright.sync_api import expect

from tests.dashboard.conftest import CONFIG, scripted
from tests.support.agent_spans import run_spans, send
from tests.support.dashboard import click, drawn
from tests.support.provider import Provider
from tests.support.waiting import eventually

# Makes as many calls as each line of its input asks for, in the one run, and says how that went.
AGENT = """
import sys, openai, tailstop

client = openai.OpenAI()
for line in sys.stdin:
    try:
        with tailstop.run("job", id="live"):
            for number in range(int(line)):
                client.chat.completions.create(model="gpt-4.1", messages=[{"role": "user", "content": f"{number}"}])
        print("finished", flush=True)
    except tailstop.RunKilled as kill:
        print("killed by", kill.rule, flush=True)
"""


@pytest.fixture
def agent(filled):
    with Provider() as provider:
        env = {**os.environ, **provider.environment, "TAILSTOP_URL": filled.url}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", AGENT], env=env, **pipes) as process:

            def call(times):
                print(times, file=process.stdin, flush=True)
                return process.stdout.readline().strip(), provider.calls

            yield call


def test_from_the_worst_run_to_a_rule_that_kills_a_live_run_which_is_then_resumed(agent, page, dashboard, filled):
    page.goto(dashboard.url)
    page.locator(".st-key-worst-runs tbody tr").first.click()
    story = page.get_by_role("alert").or_(page.get_by_role("status")).filter(has_text="lookup_account")
    expect(story).to_contain_text(re.compile("the same arguments and result .* in steps 6 to 60"))
    click(page, "Go to step 6")
    expect(page.locator(".row.open").get_by_text("no such account")).to_be_visible()
    expect(page).to_have_url(re.compile("id=worst.*step=6"))

    click(page, "Write a rule")
    expect(page.get_by_role("textbox", name="When")).to_have_value("steps > 12")
    page.get_by_role("textbox", name="When").fill("steps > 15")
    click(page, "Backtest")
    expect(page.locator(".tile").first).to_contain_text("Would have killed2 runs")
    expect(page.locator(".st-key-hits tbody tr")).to_have_count(2)
    click(page, "Save")
    expect(page.get_by_text('Saved the rule "job-too-long"')).to_be_visible()
    assert (filled.home / "tailstop.yaml").read_text().startswith(CONFIG)

    page.get_by_role("link", name="Runs").first.click()
    expect(page.locator(".st-key-runs")).to_be_visible()
    assert agent(100) == ("killed by job-too-long", 16)
    page.locator(".st-key-runs tr", has_text="by job-too-long").click()
    expect(page.get_by_text("Killed by job-too-long at step 16")).to_be_visible()
    assert agent(1) == ("killed by job-too-long", 16)

    click(page, "Resume")
    click(page, "Resume run")
    expect(page.get_by_text("Resumed by the dashboard")).to_be_visible()
    assert agent(1) == ("finished", 17)


def test_a_chart_lists_its_runs_and_the_list_kills_one(page, dashboard, filled):
    send(filled, run_spans("short", 2, task="pick"), run_spans("going", 40, task="pick", ended=False))
    page.goto(f"{dashboard.url}/?task=pick")
    drawn(page).locator("[aria-roledescription=bar][aria-label*='40 to 49']").first.click()

    expect(page.get_by_text("1 run of 40 to 49 steps")).to_be_visible()
    click(page, "See all")
    page.locator(".st-key-runs").get_by_role("link", name="pick").click()
    expect(page.get_by_text("Calls by step")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("textbox", name="Filter")).to_have_value("steps >= 40 and steps < 50")
    page.locator(".st-key-runs").get_by_role("button", name="Kill").click()
    click(page, "Kill run")

    expect(page.locator(".st-key-runs")).to_contain_text("kill requested")
    assert eventually(lambda: filled.get("runs/going")["kill"])["rule"] == "manual"


def test_text_from_traces_stays_text_and_times_are_the_viewers(page, dashboard, filled):
    image = f"{dashboard.url}/planted.png"
    text = f"<b class=planted>a</b> ![b]({image}) [c]({image}) **bold** `` ` :red[d] $e$ :material/home:"
    moves = [(text, text, {"x": text}, text), (text, f"<img src={image}>", {"x": 1}, "ok")] * 6
    spans = scripted(text, moves, task=text)
    shift = int(spans[0]["startTimeUnixNano"]) - 1_600_000_000 * 10**9  # to 12:26:40 UTC
    for span in spans:
        keys = "session.id", "tailstop.label.note", "gen_ai.response.model"
        span["attributes"] += [{"key": key, "value": {"stringValue": text}} for key in keys]
        span.update({key: str(int(span[key]) - shift) for key in ("startTimeUnixNano", "endTimeUnixNano")})
    send(filled, spans)

    def check(shown):
        expect(shown).to_be_visible()
        assert not drawn(page).locator(".planted, img[src*=planted], a[href$='/planted.png'], .katex").count()
        assert not page.locator("strong", has_text="bold").count()

    page.goto(f"{dashboard.url}/?since=all&by=tool&task={quote(text, safe='')}")
    check(page.locator(".st-key-breakdown").get_by_text(text))
    click(page, "See all")
    page.get_by_text("By session").click()
    page.locator(".st-key-sessions").get_by_text(text).click()
    check(page.locator(".st-key-runs").get_by_role("link", name=text))
    page.locator(".st-key-runs").get_by_role("link", name=text).click()
    click(page, r"Go to step \d+")
    check(page.locator(".row.open .whole").get_by_text(text).first)
    expect(page.get_by_role("heading", level=1)).to_have_text(text)
    expect(page.get_by_text("13 Sep 2020, 21:26:40")).to_be_visible()
    click(page, "Write a rule")
    check(page.get_by_role("textbox", name="Name"))


@pytest.mark.parametrize(
    "headers",
    [{"Host": "other.test"}, {"Origin": "http://other.test"}, {"Origin": "http://localhost:1"}],
    ids=["another name for this machine", "another site", "another server on this machine"],
)
def test_only_the_dashboards_own_pages_are_answered(dashboard, headers):
    upgrade = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    }

    def status(path, headers):
        return urllib3.request("GET", dashboard.url + path, headers=headers, retries=False).status

    assert status("/", headers) == status("/_stcore/stream", upgrade | headers) == 403
    assert status("/_stcore/stream", upgrade | {"Origin": dashboard.url}) == 101
    assert "frame-ancestors 'none'" in urllib3.request("GET", dashboard.url).headers["Content-Security-Policy"]
