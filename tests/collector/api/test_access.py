import os
import subprocess
import sys

import pytest

from tests.guard.driver import Agent
from tests.support.agent_spans import body_of, run_spans
from tests.support.collector import Collector

ADMIN, AGENT = "admin-" + "a" * 20, "agent-" + "b" * 20
TOKENS = {"TAILSTOP_ADMIN_TOKEN": ADMIN, "TAILSTOP_AGENT_TOKEN": AGENT}


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("home"), env=TOKENS) as collector:
        yield collector


def status(collector, method, path, token=None, body=None, **headers):
    headers |= {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    response = collector.request(method, path, body=body, headers=headers)
    assert ADMIN.encode() not in response.data
    assert AGENT.encode() not in response.data
    return response.status


@pytest.mark.parametrize("command", ["up", "collector", "gateway"])
@pytest.mark.parametrize("tokens", [{}, {"TAILSTOP_ADMIN_TOKEN": ADMIN}, dict.fromkeys(TOKENS, ADMIN)])
def test_nothing_starts_off_loopback_without_two_tokens(home, command, tokens):
    arguments = [sys.executable, "-m", "tailstop_cli", command, "--host", "0.0.0.0"]
    refused = subprocess.run(arguments, env=os.environ | tokens, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1
    assert "TAILSTOP_AGENT_TOKEN" in refused.stderr
    assert ADMIN not in refused.stderr


def test_an_agents_token_sends_spans_and_an_admins_reads_them(locked):
    body = body_of(run_spans("one", 1))
    assert [status(locked, "POST", "/v1/traces", token, body) for token in (None, "wrong", AGENT)] == [401, 401, 200]
    assert [status(locked, "GET", "/api/v1/runs/one", token) for token in (None, AGENT, ADMIN)] == [401, 403, 200]
    assert status(locked, "GET", "/healthz") == 200


def test_a_web_page_can_neither_read_nor_change_anything(collector):
    assert status(collector, "GET", "/api/v1/runs", Host=f"rebound.example:{collector.port}") == 403
    for origin in ("https://site.example", "null", "http://127.0.0.1:1"):
        assert status(collector, "POST", "/api/v1/runs/one/kill", Origin=origin) == 403
        assert status(collector, "POST", "/v1/traces", body=b"{}", Origin=origin) == 403
    assert status(collector, "GET", "/docs", **{"Sec-Fetch-Dest": "iframe"}) == 403
    assert status(collector, "GET", "/api/v1/runs", Origin=collector.url) == 200


def test_an_agent_with_a_wrong_token_is_refused_and_not_left_unguarded(locked, home, provider, monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", locked.url)
    with Agent(home, provider) as agent:
        refusals = [agent.ask().refusal for _ in range(2)]
    assert all("set TAILSTOP_TOKEN" in refusal.reason and not refusal.killed for refusal in refusals)
    assert provider.calls == 0
