"""The Problems page in Chromium."""

from playwright.sync_api import expect

from tests.dashboard.conftest import scripted
from tests.support.agent_spans import send
from tests.support.dashboard import click, drawn
from tests.support.waiting import eventually

ERROR = '{"error": "<b>down</b> **now**"}'


def test_from_a_problem_to_a_pause_and_back(page, dashboard, filled):
    stuck = [("support", "orders", {"id": 7}, ERROR)] * 12
    send(filled, *(scripted(f"stuck-{number}", stuck, task="refund [eu]", ended=False) for number in range(3)))
    page.goto(f"{dashboard.url}/problems")
    drawn(page)
    page.locator("tbody tr").filter(has_text=ERROR).click()
    click(page, "Resolve")
    expect(page.get_by_text("Resolved by the dashboard")).to_be_visible()
    click(page, "Pause task")
    page.get_by_role("dialog").get_by_role("button", name="Pause", exact=True).click()
    [pause] = eventually(lambda: filled.get("pauses")["pauses"])
    assert pause["task"] == "refund [[]eu]"
    expect(page.get_by_role("button", name="Unpause")).to_be_visible()
    click(page, "Unpause")
    expect(page.get_by_text("Nothing is paused.")).to_be_visible()
