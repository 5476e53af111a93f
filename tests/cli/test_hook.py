"""The hook against a real collector, with Claude Code's events and telemetry written by hand."""

import copy
import json
import secrets
import socket
import subprocess
import sys
import time

import pytest
import urllib3

from tests.support.collector import Collector
from tests.support.commands import tailstop
from tests.support.waiting import eventually, free_port

CONFIG = """
dashboard_url: http://dashboard.test
prices: [{model: dollar, input_mtok: 1000, output_mtok: 0}]
budgets:
  - {name: per-run, labels: {team: runs}, max_usd: 2}
  - {name: per-session, labels: {team: sessions}, per: session, max_usd: 2}
"""
FAILURE = {"tool_name": "Bash", "tool_input": {"command": "make"}, "error": "Exit code 2\nNo rule to make it"}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("hook"), CONFIG) as started:
        yield started


class Session:
    def __init__(self, collector):
        self.collector, self.id = collector, secrets.token_hex(8)

    def event(self, name, **fields):
        return self.collector.post("hook", hook_event_name=name, session_id=self.id, **fields)

    def prompt(self, text="Go on."):
        return self.event("UserPromptSubmit", prompt=text).get("stopReason")

    def tool(self):
        return self.event("PreToolUse", **FAILURE).get("stopReason")

    def loop(self):
        """The calls made before one was refused."""
        for made in range(30):
            if self.tool():
                return made
            self.event("PostToolUseFailure", **FAILURE)
        return None

    def spend(self, usd, *, ago=0, turn="first", **labels):
        fields = {"session.id": self.id, "prompt.id": turn, "model": "dollar", "input_tokens": usd * 1000}
        fields |= {"output_tokens": 1, "request_id": secrets.token_hex(8), "event.name": "api_request"}
        about = {"service.name": "claude-code"} | {f"tailstop.label.{name}": value for name, value in labels.items()}
        record = {"timeUnixNano": time.time_ns() - ago * 10**9, "body": {"stringValue": "claude_code.api_request"}}
        scope = {"logRecords": [record | {"attributes": attributes(fields)}]}
        logs = {"resourceLogs": [{"resource": {"attributes": attributes(about)}, "scopeLogs": [scope]}]}
        self.collector.send(json.dumps(logs), "application/json", "logs")


def attributes(fields):
    return [{"key": key, "value": {"stringValue": str(value)}} for key, value in fields.items()]


@pytest.fixture
def session(collector):
    begun = Session(collector)
    assert begun.prompt() is None
    return begun


def test_only_a_persons_prompt_lifts_a_loops_kill(session):
    calls = session.loop()
    assert f"http://dashboard.test/run?id={session.id}" in session.tool()
    session.prompt("<task-notification>done</task-notification>")
    assert session.tool()
    assert session.prompt() is None
    assert session.loop() == calls


def test_a_check_that_the_person_asks_for_again_is_no_loop(session):
    for _ in range(12):
        assert (session.prompt(), session.tool()) == (None, None)
        assert session.event("PostToolUseFailure", **FAILURE) == {}


def test_the_backstop_ends_each_turn_and_at_last_the_run(session):
    for turn in range(8):
        session.spend(30, turn=f"turn {turn}")
        assert "Send another prompt" in session.tool()
        assert session.prompt() is None
        assert session.collector.get(f"runs/{session.id}")["status"] == "running"
    session.spend(30, turn="last")
    assert "tailstop resume" in session.prompt()


def test_a_users_ceiling_needs_resume_even_after_a_break(session):
    session.spend(3, ago=1000, team="runs")
    session.spend(1, team="runs")
    assert f"tailstop resume {session.id} --max-usd" in session.prompt()
    session.collector.post(f"runs/{session.id}/resume", max_usd=9)
    assert session.prompt() is None


def test_a_sessions_budget_outlasts_a_break(session):
    session.spend(2, ago=1000, team="sessions")
    session.spend(1, team="sessions")
    assert session.collector.get("runs", session=session.id)["total"] == 2
    assert "per-session" in session.tool()
    assert "per-session" in session.prompt()


def test_a_kill_by_hand_stops_the_run_that_follows_a_break(session):
    session.spend(1, ago=1000)
    session.spend(1)
    latest = session.collector.get("runs", session=session.id)["runs"][0]["id"]
    assert session.collector.post(f"runs/{latest}/kill")["kill"]["enforced"]
    assert f"tailstop resume {latest}" in session.prompt()


def test_a_subscriptions_dollars_are_given_apart(session):
    session.spend(3, billing="subscription", project="mixed")
    Session(session.collector).spend(1, project="mixed")
    tail = eventually(lambda: session.collector.get("tail", label="project=mixed"))
    assert (tail["billed_usd"], tail["notional_usd"]) == (1, 3)
    report = tailstop("report", "--label", "project=mixed", env={"TAILSTOP_URL": session.collector.url})
    assert "$1.00 is billed" in report.stdout


@pytest.mark.parametrize("size", [1, 9 << 20])
def test_the_command_finds_its_collector_and_prints_the_answer(session, size):
    session.loop()
    event = {"hook_event_name": "PreToolUse", "session_id": session.id, "tool_input": "x" * size}
    done = tailstop("hook", input=json.dumps(event), env={"TAILSTOP_HOME": str(session.collector.home)})
    assert (done.returncode, json.loads(done.stdout)["continue"]) == (0, False)


def test_nothing_that_goes_wrong_blocks_the_cli(collector, tmp_path):
    event, env = json.dumps({"hook_event_name": "PreToolUse", "session_id": "s"}), {"XDG_CACHE_HOME": str(tmp_path)}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hung = ["--url", f"http://127.0.0.1:{silent.getsockname()[1]}"]
        closed, real = ["--url", f"http://127.0.0.1:{free_port()}"], ["--url", collector.url]
        cases = [([], event), (closed, event), (hung, event), (real, "{"), (["vim", "--new", "x", *real], event)]
        for arguments, text in cases:
            done = tailstop("hook", *arguments, input=text, env=env)
            assert (done.returncode, done.stdout) == (0, "")
        assert not tailstop("hook", *hung, input=event, env=env).stderr  # it did not wait again


def test_the_hook_imports_nothing_but_the_standard_library(collector):
    command = [sys.executable, "-X", "importtime", "-m", "tailstop_cli", "hook", "claude", "--url", collector.url]
    imported = subprocess.run(command, input="{}", capture_output=True, text=True, check=True).stderr
    assert not {"click", "msgspec", "urllib3", "tailstop"} & set(imported.split())


def test_a_personal_token_has_its_labels_and_only_its_own_sessions(collector, session):
    def as_user(name, *labels):
        secret = tailstop("tokens", "add", name, "--role", "agent", *labels, env={"TAILSTOP_URL": collector.url}).stdout
        client = copy.copy(collector)
        client.http = urllib3.PoolManager(headers={"Authorization": f"Bearer {secret.strip()}"})
        return client

    ada = Session(as_user("ada", "--label", "team=sessions"))
    assert ada.loop()
    assert ada.prompt() is None
    ada.spend(3)
    assert "per-session" in ada.tool()
    assert ada.collector.post(f"runs/{ada.id}/end", outcome="success")["cost_usd"] == 3
    assert collector.get(f"runs/{ada.id}")["status"] == "finished"
    event = {"hook_event_name": "UserPromptSubmit", "session_id": session.id, "prompt": "Go on."}
    assert ada.collector.request("POST", "/api/v1/hook", json=event).status == 403
    assert ada.collector.request("POST", f"/api/v1/runs/{session.id}/end").status == 403
