"""Every route and every ledger operation against every kind of token. A new one must be added to its table here."""

import re
import secrets

import pytest
from msgspec import msgpack

from tailstop.client import Client
from tailstop.ledger import Start
from tailstop.ledger.remote import LedgerReply
from tailstop.ledger.transaction import Operation
from tests.collector.api.test_access import ADMIN, AGENT, TOKENS
from tests.ledger import test_sent_twice
from tests.ledger.world import run
from tests.support.agent_spans import body_of, run_spans
from tests.support.collector import Collector

# `owner` and `stranger` are personal agents' tokens. The run that is asked about is the owner's.
ADMINS = {"shared admin", "admin"}
READERS = ADMINS | {"reader"}
AGENTS = ADMINS | {"shared agent", "owner", "stranger"}
OWNERS = ADMINS | {"owner"}
IN_THE_RUN = OWNERS | {"shared agent"}
TOKEN_HOLDERS = READERS | AGENTS
ANYONE = TOKEN_HOLDERS | {"nobody", "unknown", "revoked"}

ROUTES = {
    "GET /healthz": ANYONE,
    "GET /docs": ANYONE,
    "GET /openapi.json": ANYONE,
    "GET /metrics": READERS,
    "POST /v1/traces": AGENTS,
    "POST /v1/logs": AGENTS,
    "POST /v1/metrics": AGENTS,
    "POST /api/v1/ledger": AGENTS,
    "GET /api/v1/me": TOKEN_HOLDERS,
    "GET /api/v1/runs": READERS | {"owner", "stranger"},
    "GET /api/v1/alerts": READERS,
    "GET /api/v1/approvals": READERS,
    "POST /api/v1/approvals/{id}/approve": ADMINS,
    "POST /api/v1/approvals/{id}/deny": ADMINS,
    "POST /api/v1/backup": ADMINS,
    "GET /api/v1/budgets": READERS,
    "POST /api/v1/budgets/sheet": READERS,
    "GET /api/v1/ceilings": READERS,
    "GET /api/v1/charts/choices": READERS,
    "GET /api/v1/charts/distribution": READERS,
    "GET /api/v1/charts/models": READERS,
    "GET /api/v1/charts/period-before": READERS,
    "GET /api/v1/charts/rules": READERS,
    "GET /api/v1/charts/run": READERS,
    "GET /api/v1/charts/spend": READERS,
    "GET /api/v1/charts/tools": READERS,
    "GET /api/v1/charts/trend": READERS,
    "GET /api/v1/charts/yardstick": READERS,
    "GET /api/v1/compare": READERS,
    "GET /api/v1/config": READERS,
    "PUT /api/v1/config": ADMINS,
    "POST /api/v1/config/check": READERS,
    "POST /api/v1/config/edit": READERS,
    "POST /api/v1/delete": ADMINS,
    "GET /api/v1/deliveries": READERS,
    "POST /api/v1/deliveries/{delivery_id}/cancel": ADMINS,
    "POST /api/v1/deliveries/{delivery_id}/retry": ADMINS,
    "GET /api/v1/edits": READERS,
    "GET /api/v1/export": READERS,
    "GET /api/v1/facts": READERS,
    "GET /api/v1/limits": READERS,
    "GET /api/v1/pauses": READERS,
    "POST /api/v1/pauses": ADMINS,
    "POST /api/v1/pauses/{id}/end": ADMINS,
    "GET /api/v1/problems": READERS,
    "POST /api/v1/problems/{id}": ADMINS,
    "POST /api/v1/rebuild": ADMINS,
    "POST /api/v1/reprice": ADMINS,
    "POST /api/v1/resume": ADMINS,
    "POST /api/v1/rules/backtest": READERS,
    "GET /api/v1/rules/missing-labels": READERS,
    "POST /api/v1/rules/missing-labels": READERS,
    "GET /api/v1/rules/status": READERS,
    "POST /api/v1/rules/status": READERS,
    "POST /api/v1/rules/suggest": READERS,
    "GET /api/v1/runs/{run_id}": READERS | OWNERS,
    "GET /api/v1/runs/{run_id}/context": READERS | OWNERS,
    "POST /api/v1/runs/{run_id}/kill": OWNERS,
    "POST /api/v1/runs/{run_id}/outcome": IN_THE_RUN,
    "POST /api/v1/runs/{run_id}/end": IN_THE_RUN,
    "POST /api/v1/runs/{run_id}/progress": IN_THE_RUN,
    "GET /api/v1/runs/{run_id}/status": READERS | IN_THE_RUN,
    "POST /api/v1/hook": AGENTS,
    "POST /api/v1/runs/{run_id}/resume": ADMINS,
    "GET /api/v1/runs/{run_id}/spans/{span_id}": READERS | OWNERS,
    "GET /api/v1/runs/{run_id}/spend": READERS | OWNERS,
    "GET /api/v1/runs/{run_id}/steps": READERS | OWNERS,
    "GET /api/v1/sessions": READERS,
    "GET /api/v1/spend": READERS,
    "POST /api/v1/sql": READERS,
    "GET /api/v1/tail": READERS,
    "GET /api/v1/tasks": READERS,
    "GET /api/v1/tokens": ADMINS,
    "POST /api/v1/tokens": ADMINS,
    "POST /api/v1/tokens/{name}/revoke": ADMINS,
    "POST /api/v1/webhooks/{name}/test": ADMINS,
    "GET /api/v1/writes": READERS,
    "GET /api/v1/explain": READERS,
    "GET /api/v1/runs/{run_id}/comparison": READERS,
    "GET /api/v1/runs/{run_id}/snapshot": ADMINS,
    "GET /api/v1/runs/{run_id}/transcript": READERS | OWNERS,
    "GET /api/v1/spend/over-time": READERS,
    "GET /api/v1/spend/statement": READERS,
}

OPERATIONS = {
    **dict.fromkeys(["FindToken", "ForGuards", "Own", "Recall", "Tick"], AGENTS),
    **dict.fromkeys(["Admit", "Settle", "Renew", "Start", "Observe", "Check", "End", "Kill"], IN_THE_RUN),
    **dict.fromkeys(["Claim", "Finish", "Move", "Origins", "FollowThread"], IN_THE_RUN),
    **dict.fromkeys(["SaveCheckpoint", "LoadCheckpoint", "AddNextStep"], IN_THE_RUN),
    **dict.fromkeys(["Resume", "ResumeRule", "Decide", "Approvals", "Writes", "Erase", "Publish"], ADMINS),
    **dict.fromkeys(["GetRuns", "Changes", "Charge", "BudgetUse", "Figures", "ReadPage", "WritePage"], ADMINS),
    **dict.fromkeys(["Alerts", "Notify", "SetAlerts", "Deliveries", "Redeliver", "CancelDelivery", "SendTest"], ADMINS),
    **dict.fromkeys(["StartPause", "EndPause", "Pauses", "CountFailures", "SetProblem", "ProblemStates"], ADMINS),
    **dict.fromkeys(["AddToken", "RevokeToken", "Tokens", "NoteEdit", "Edits", "Hook"], ADMINS),
}
# The others' examples are those of test_sent_twice.py.
EXAMPLES = {
    "AddNextStep": {"type": "AddNextStep", "refusal": {"run_id": "run", "rule": "manual", "reason": ""}},
    "CancelDelivery": {"type": "CancelDelivery", "id": "none"},
    "Redeliver": {"type": "Redeliver", "id": "none"},
    "WritePage": {"type": "WritePage", "page": {"ledger": 0, "table": "runs", "rows": []}},
    "Erase": {"type": "Erase"},
    "Resume": {"type": "Resume", "run_id": "run", "by": "ada"},
}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("home"), env=TOKENS) as started:
        yield started


@pytest.fixture(scope="module")
def callers(collector):
    admin = Client(collector.url, ADMIN)
    roles = {"admin": "admin", "reader": "reader", "owner": "agent", "stranger": "agent", "revoked": "admin"}
    made = {name: admin.post("tokens", {"name": f"the-{name}", "role": role})["secret"] for name, role in roles.items()}
    admin.post("tokens/the-revoked/revoke")
    assert operate(collector, made["owner"], Start(run())) is None
    Client(collector.url, made["owner"]).request("POST", "/v1/traces", body_of(run_spans("run", 1))).drain_conn()
    unknown = made["owner"][:-8] + secrets.token_hex(4)
    return made | {"shared admin": ADMIN, "shared agent": AGENT, "nobody": "", "unknown": unknown}


def ask(collector, secret, method, path, body=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {secret}"} if secret else {})
    return collector.request(method, path, body=body, headers=headers)


def operate(collector, secret, operation):
    """Why it is not allowed, or None."""
    response = ask(collector, secret, "POST", "/api/v1/ledger", msgpack.encode([operation]))
    if response.status != 200:
        assert response.status in (401, 403)
        return response.status
    reply = msgpack.decode(response.data, type=LedgerReply)
    assert "cannot read" not in (reply.error or "")
    return reply.kind if reply.kind in ("NotAllowed", "Forbidden") else None


def test_every_route_is_in_the_table(collector):
    paths = collector.request("GET", "/openapi.json").json()["paths"]
    described = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert described | {"GET /docs", "GET /openapi.json", "POST /api/v1/ledger"} == ROUTES.keys()


@pytest.mark.parametrize("route", ROUTES)
def test_who_may_use_a_route(collector, callers, route):
    method, path = route.split()
    path = re.sub(r"\{\w+\}", "none", path.replace("{run_id}", "run"))
    body = None if method == "GET" else b"?"  # which a route that takes a body refuses, after the caller is let in
    statuses = {name: ask(collector, secret, method, path, body).status for name, secret in callers.items()}
    assert {name for name, status in statuses.items() if status not in (401, 403)} == ROUTES[route]
    assert max(statuses.values()) < 500
    assert all((statuses[name] == 403) == (name in TOKEN_HOLDERS) for name in ANYONE - ROUTES[route])


def test_every_operation_is_in_the_table():
    assert OPERATIONS.keys() == {kind.__name__ for kind in Operation.__subclasses__()}


@pytest.mark.parametrize("name", OPERATIONS)
def test_who_may_make_an_operation(collector, callers, name):
    examples = {key.split()[0]: example for key, example in reversed(test_sent_twice.OPERATIONS.items())} | EXAMPLES
    order = sorted(callers, key=lambda caller: caller != "stranger")  # before anyone has sent this request
    allowed = {caller for caller in order if operate(collector, callers[caller], examples[name]) is None}
    assert allowed == OPERATIONS[name]
