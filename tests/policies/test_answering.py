"""An agent with its own token waits on a collector, and a person answers by command, API or dashboard."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

import tailstop
from tailstop.client import ApiError, Client
from tailstop_cli.main import main
from tests.dashboard.test_pages import ADMIN, AGENT, TOKENS, Page
from tests.support.collector import Collector
from tests.support.waiting import eventually

ORDER = "<b>A</b> `1` \x1b[2J"


@tailstop.tool(writes=True, approval=True, approval_seconds=90)
async def send_back(order):
    return "sent"


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("answers"), env=TOKENS) as started:
        yield started


@pytest.fixture
def admin(collector):
    return Client(collector.url, ADMIN)


@pytest.fixture
def call(collector, admin, home, monkeypatch, run_id):
    """It is waiting when the test begins."""

    @tailstop.run("support", id=f"team/{run_id}")
    async def work():
        tailstop.current_run().enter("billing")
        return await send_back(ORDER)

    monkeypatch.setenv("TAILSTOP_URL", collector.url)
    monkeypatch.setenv("TAILSTOP_TOKEN", AGENT)
    with ThreadPoolExecutor(1) as thread:
        future = thread.submit(asyncio.run, work())
        eventually(lambda: admin.get("approvals", status="pending")["approvals"])
        yield future
    tailstop.shutdown()


def test_by_command(call, admin, run_id):
    def command(*arguments, token=ADMIN):
        return CliRunner().invoke(main, arguments, env={"TAILSTOP_TOKEN": token})

    assert command("approve", f"team/{run_id}", token=AGENT).exit_code == 1
    assert json.dumps({"order": ORDER}) in command("approvals").output
    (approval,) = json.loads(command("approvals", "--json").output)["approvals"]
    assert command("approve", approval["id"], "--by", "ada").exit_code == 0
    assert call.result(30) == "sent"
    assert "already approved (by ada)" in command("deny", approval["id"]).output
    eventually(lambda: "approved by ada; write: operation" in command("show", f"team/{run_id}").output)
    assert command("approvals").output == "Nothing is waiting.\n"


def test_by_api(call, admin, run_id):
    (run,) = eventually(lambda: [run for run in admin.get("runs", search=run_id)["runs"] if run["escalated"]])
    assert run["status"] == "running"
    assert "Entered billing" in run["story"]
    assert admin.post(f"approvals/team/{run_id}/deny", {"reason": "Not ours"})["status"] == "denied"
    assert "Not ours" in str(call.exception(30))
    eventually(lambda: "approval: waits for apr_" in str(admin.get(f"runs/{run['id']}/transcript")["rows"]))
    assert [write["status"] for write in admin.get("writes", run=run["id"])["writes"]] == ["unapplied"]
    with pytest.raises(ApiError) as raised:
        admin.post("approvals/unknown/approve")
    assert raised.value.status == 404


def test_by_dashboard(call, admin, run_id):
    eventually(lambda: admin.get("runs", search=run_id)["runs"])
    assert "send_back needs approval" in Page("run", id=f"team/{run_id}").sign_in(ADMIN).text
    page = Page("alerts").sign_in(ADMIN)
    assert json.loads(page.app.code[0].value) == {"order": ORDER}
    assert "send_back was approved" in page.click("Approve").text
    assert call.result(30) == "sent"
