"""Whole tasks in Chromium, checked against the collector's own data. Those that read runs are done on both stores."""

import os
import re
import subprocess
import sys
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.dashboard.conftest import CONFIG, fill
from tests.dashboard.test_pages import Page
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.dashboard import Dashboard, click, drawn
from tests.support.waiting import eventually

REFUND = """
import sys, tailstop

@tailstop.tool(writes=True, approval=True)
def refund(usd):
    return "sent"

with tailstop.run("support", id=f"refund-{sys.argv[1]}"):
    refund(int(sys.argv[1]))
"""


@pytest.fixture
def site(context, home, new_store):
    """An empty collector, and a page that shows it."""
    api = Collector(home, CONFIG, env={"TAILSTOP_STORE": new_store()})
    with api, Dashboard(api.url) as dashboard, context.new_page() as page:
        page.set_default_timeout(60_000)
        page.goto(dashboard.url)
        yield api, page


def asked(page):
    return {name: values[0] for name, values in parse_qs(urlsplit(page.url).query).items()}


def choose(page, field, typed):
    drawn(page).get_by_role("combobox", name=field).fill(typed)
    page.keyboard.press("Enter")


def mark(page, chart, label=""):
    return drawn(page).locator(f"[class*=st-key-{chart}-] [role=graphics-symbol][aria-label*='{label}']")


def test_from_the_first_run_to_the_runs_behind_each_figure(site):
    api, page = site
    expect(page.get_by_text("No runs yet")).to_be_visible()
    send(api, run_spans("first", 1, task="text-to-sql", ended=False))
    expect(page.get_by_text("1 run, 0 killed")).to_be_visible()
    fill(api)
    api.post("runs/first/kill")
    expect(page.get_by_text("121 runs, 0 killed, 1 kill only requested")).to_be_visible()

    # Many runs cost the same here, so no range of dollars would list these five.
    below = page.locator(".st-key-breakdown")
    place = "node => node.getBoundingClientRect().top + document.querySelector('.stMain').scrollTop"
    share = mark(page, "spend", "Runs: next 4%; How many: 5").first
    before = below.evaluate(place)
    share.click()
    expect(page.get_by_text("5 runs among the costliest 5%")).to_be_visible()
    mark(page, "steps", "50 to 62").last.click()
    expect(page.locator(".st-key-worst-runs tbody tr")).to_have_count(1)
    drawn(page)
    assert below.evaluate(place) == pytest.approx(before, abs=8)

    choose(page, "Period", "185m")
    expect(page).not_to_have_url(re.compile("pick"))
    expect(page.get_by_text(f"{api.get('runs', since='185m')['total']} runs, 0 killed")).to_be_visible()
    first = mark(page, "trend-steps", "From").first
    counted = re.search(r"Runs: (\d+)", first.get_attribute("aria-label"))[1]
    first.click()
    expect(page.get_by_text(re.compile(f"^{counted} runs? that started"))).to_be_visible()

    page.get_by_role("link", name=re.compile("^Loop")).click()
    expect(page.locator(".st-key-runs tbody tr")).to_have_count(1)
    expect(page.locator(".st-key-runs")).to_contain_text("worst")

    choose(page, "Task", "SQL")
    expect(page).to_have_url(re.compile("task=text-to-sql"))
    page.get_by_role("link", name="Rules").click()
    expect(page.get_by_text("Click one to edit")).to_be_visible()
    page.get_by_role("link", name="Tail").last.click()
    expect(page.get_by_text("1 run, 0 killed")).to_be_visible()
    assert asked(page) == {"since": "185m", "task": "text-to-sql"}


def test_a_comparison_and_a_period_keep_their_meaning(page, dashboard):
    page.goto(f"{dashboard.url}/?since=all&versus=release%3Dv1")
    expect(page.get_by_text("choose another release to compare with release=v1")).to_be_visible()
    choose(page, "Label", "v2")
    expect(page.get_by_text("compare them with release=v1: 10 runs")).to_be_visible()
    page.keyboard.press("Escape")
    task = page.locator(".st-key-breakdown").get_by_role("link", name="job")
    expect(task).to_have_attribute("href", re.compile("label="))  # the foot of the page is drawn last
    task.click()
    expect(page).to_have_url(re.compile("task=job"))
    assert asked(page) == {"since": "all", "versus": "release=v1", "label": "release=v2", "task": "job"}

    choose(page, "Period", "2020-01-02 09:00")
    expect(page.get_by_role("button", name="Since 2 Jan 2020, 09:00:00")).to_be_visible()
    assert asked(page)["since"] == "2020-01-02T09:00:00+09:00"


def test_the_list_of_runs_is_paged_and_does_not_kill_a_run_that_has_ended(page, dashboard, filled):
    *steps, end = run_spans("ending", 2, task="ending")
    send(filled, steps)
    page.set_viewport_size({"width": 1024, "height": 800})
    page.goto(f"{dashboard.url}/runs?page=99")
    click(page, "Previous page")
    expect(page.locator(".st-key-runs tbody tr")).to_have_count(25)
    expect(page.get_by_role("textbox", name="Search")).to_be_in_viewport()
    choose(page, "Task", "ending")
    kill = page.locator(".st-key-runs").get_by_role("button", name="Kill")
    expect(kill).to_be_in_viewport(ratio=1)
    kill.focus()
    send(filled, run_spans("newer", 1, task="ending"))
    expect(page.locator(".st-key-runs tbody tr")).to_have_count(2)
    assert asked(page) == {"task": "ending"}

    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("ending")
    send(filled, [end])
    click(page, "Kill run")
    expect(page.get_by_text("This run has ended (finished)")).to_be_visible()
    assert not filled.get("runs/ending")["escalated"]


@pytest.fixture
def refunds(filled):
    """By dollars, the approvals that four agents wait for."""
    env, agents, waiting = {**os.environ, "TAILSTOP_URL": filled.url}, [], {}
    try:
        for usd in 10, 77777, 30, 40:
            agents.append(subprocess.Popen([sys.executable, "-c", REFUND, str(usd)], env=env))
            waiting[usd] = eventually(lambda usd=usd: filled.get("approvals", run=f"refund-{usd}")["approvals"])[0][
                "id"
            ]
        yield waiting
    finally:
        for agent in agents:
            agent.kill()
            agent.wait()


def test_a_click_answers_one_call_and_says_what_came_of_it(page, dashboard, filled, refunds, monkeypatch):
    filled.post("runs/refund-40/kill")
    page.goto(f"{dashboard.url}/alerts")
    expect(page.get_by_text("Its run was killed")).to_be_visible()
    expect(page.locator(f".st-key-approve-{refunds[40]} button")).to_be_disabled()

    box = drawn(page).locator(f".st-key-approve-{refunds[10]} button").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    expect(page.get_by_text("refund was approved by the dashboard")).to_be_visible()
    page.mouse.click(box["x"] + 9, box["y"] + 9)

    # Without a browser, no refresh can come between the other person's answer and the click.
    monkeypatch.setenv("TAILSTOP_URL", filled.url)
    outdated = Page("alerts")
    filled.post(f"approvals/{refunds[30]}/approve", by="Ada")
    outdated.app.button(key=f"deny-{refunds[30]}").click()
    assert "too late: refund was already approved by Ada" in outdated.run().text
    assert filled.get("approvals", run="refund-77777")["approvals"][0]["status"] == "pending"


def test_typing_outlasts_a_look_at_a_run_or_another_tab(page, dashboard, filled):
    page.goto(f"{dashboard.url}/rules?when=steps+>+1&task=job")
    drawn(page).get_by_role("textbox", name="When").fill("steps > 5")
    click(page, "Backtest")
    expect(page.locator(".tile").first).to_contain_text(
        f"{filled.get('runs', task='job', where='steps > 5')['total']} runs"
    )
    click(page, "Next page")
    expect(page).to_have_url(re.compile("hits_page=2"))
    drawn(page).locator(".st-key-hits tbody a").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("job")
    page.go_back()
    expect(page.get_by_role("textbox", name="When")).to_have_value("steps > 5")
    expect(page.locator(".st-key-hits")).to_be_visible()

    page.get_by_text("YAML", exact=True).click()
    drawn(page).get_by_role("textbox", name="tailstop.yaml").fill(CONFIG + "# mine\n")
    page.get_by_text("Webhooks", exact=True).click()
    expect(page.get_by_text("There is no webhook yet")).to_be_visible()
    page.get_by_text("YAML", exact=True).click()
    expect(page.get_by_role("textbox", name="tailstop.yaml")).to_have_value(CONFIG + "# mine\n")
