"""Whole tasks on the Run page, in Chromium, on both stores."""

import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tailstop.core.format import money
from tests.support.agent_spans import send
from tests.support.collector import Collector
from tests.support.conversations import refund, session, team
from tests.support.dashboard import Dashboard, click, drawn
from tests.support.provider import Provider
from tests.support.waiting import eventually

# Each line of its input enters the run again.
AGENT = """
import sys, openai, tailstop

client = openai.OpenAI()
for line in sys.stdin:
    try:
        with tailstop.run("job", id="live/steps", max_steps=50), tailstop.agent("finder", max_steps=3):
            for number in range(int(line)):
                asked = {"role": "user", "content": f"Find the lost parcel. Try {number}."}
                client.chat.completions.create(model="gpt-4.1", messages=[asked])
        print("finished", flush=True)
    except tailstop.RunKilled:
        print("killed", flush=True)
"""


@pytest.fixture(scope="module")
def filled(tmp_path_factory, new_store):
    with Collector(tmp_path_factory.mktemp("run"), env={"TAILSTOP_STORE": new_store()}) as collector:
        send(collector, session(), team(), refund("good", ["find", "pay"]), refund("bad", ["find", *["lookup!"] * 7]))
        yield collector


@pytest.fixture(scope="module")
def dashboard(filled):
    with Dashboard(filled.url) as started:
        yield started


def test_a_session_is_read_searched_and_walked_by_keyboard(page, dashboard, filled):
    def opens(step, *keys):
        for key in keys:
            page.keyboard.press(key)
        expect(page.locator(".row.open")).to_have_attribute("data-step", str(step))
        expect(page.locator(".row.open")).to_be_in_viewport()

    page.goto(f"{dashboard.url}/run?id=session")
    expect(page.locator(".turn .person .text")).to_have_text(["The totals are wrong.", "Then fix it."])
    boxes = [call.bounding_box() for call in page.locator("[data-step='4'] .call").all()]
    assert (len({box["x"] for box in boxes}), len({box["y"] for box in boxes})) == (3, 1)

    opens(4, "e")
    opens(72, "l")
    opens(70, "c")
    costs = [step["cost_usd"] for step in filled.get("runs/session/steps", limit=1000)["steps"]]
    expect(page.locator(".row.open .cost b")).to_have_text(money(max(costs)))
    opens(71, "j")
    page.keyboard.press("Escape")
    expect(page.locator(".row.open")).to_have_count(0)
    expect(page.get_by_text("Page 2 of 2")).to_be_visible()
    opens(1, "g", "1", "Enter")
    expect(page.locator(".row.open")).to_contain_text('"price": 1.10')

    page.keyboard.press("/")
    page.keyboard.type("very end\n")
    expect(page.locator(".row mark")).to_have_text(["very end"])
    page.get_by_role("button", name="Step 2", exact=True).click()
    expect(page.locator(".row.open")).to_contain_text(re.compile(r"line 0\s.*line 3999\s", re.DOTALL))
    page.get_by_role("button", name="Raw attributes").first.click()
    expect(page.locator(".row.open")).to_contain_text('"gen_ai.tool.name": "Bash"')


def test_one_agent_is_followed_and_a_bad_run_is_set_beside_a_usual_one(page, dashboard):
    page.goto(f"{dashboard.url}/run?id=team")
    tree = page.get_by_role("navigation", name="Agents")
    expect(tree.locator(".agent")).to_have_text(["planner", "flights", "hotels", "prices", "cars"])
    tree.get_by_title("prices, started by hotels").click()
    expect(page.locator(".row .result")).to_have_text(["prices 0", "prices 1"])

    page.goto(f"{dashboard.url}/run?id=bad")
    for _ in range(2):  # a step that was closed opens again from the same cell
        drawn(page).locator("[aria-roledescription=bar][aria-label*='Tool: find']").first.click()
        expect(page.locator(".row.open")).to_contain_text("find done")
        page.keyboard.press("Escape")
        expect(page.locator(".row.open")).to_have_count(0)
    click(page, "Compare with a usual run")
    expect(page.locator(".parting + .pair .tool")).to_have_text(["lookup", "pay"])
    page.locator(".pair .tool", has_text="pay").click()
    expect(page).to_have_url(re.compile("id=good"))
    expect(page.locator(".row.open")).to_contain_text("pay done")
    expect(page.locator(".heading")).to_contain_text("good")


def test_a_run_is_followed_from_its_start_through_a_kill_and_a_resume(page, dashboard, filled):
    with Provider() as provider:
        env = {**os.environ, **provider.environment, "TAILSTOP_URL": filled.url, "TAILSTOP_HOME": str(filled.home)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", AGENT], env=env, **pipes) as agent:

            def call(times):
                print(times, file=agent.stdin, flush=True)
                return agent.stdout.readline().strip()

            assert call(0) == "finished"
            eventually(lambda: filled.get("runs", task="job")["total"])
            page.goto(f"{dashboard.url}/run?id=live/steps")
            expect(page.get_by_text("no model call and no tool call")).to_be_visible()
            assert call(9) == "killed"
            expect(page.locator(".pane .row")).to_have_count(3)
            expect(page.get_by_text("No text was captured")).to_have_count(1)
            page.get_by_text("The last messages before the kill").click()
            expect(page.locator(".snapshot")).to_contain_text("Find the lost parcel.")

            click(page, "Resume")
            ceiling = page.get_by_role("spinbutton", name="Steps at most")
            expect(ceiling).to_have_value("6")
            ceiling.fill("")
            ceiling.blur()
            click(page, "Resume run")
            expect(page.get_by_role("dialog")).to_contain_text("“Steps at most” above 3 steps")
            ceiling.fill("6")
            ceiling.blur()
            click(page, "Resume run")
            expect(page.get_by_text("resumed, waiting for the run")).to_be_visible()
            expect(page.get_by_role("button", name=re.compile("Kill$"))).to_be_visible()
            assert call(2) == "finished"
            expect(page.locator(".tile").first).to_contain_text(f"Steps{provider.calls}")
            expect(page.locator(".heading")).to_contain_text("finished")
