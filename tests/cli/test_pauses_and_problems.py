"""Pauses and problems as a team uses them: by command, with a real SDK, on one collector and on a fleet's databases."""

import json
import subprocess
import sys

import pytest

from tests.dashboard.conftest import scripted
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.commands import tailstop
from tests.support.provider import Provider
from tests.support.waiting import eventually

AGENT = """
import openai, tailstop

for customer in "acme", "broke", "other":
    try:
        with tailstop.run("chat", labels={"customer": customer}):
            openai.OpenAI().chat.completions.create(model="gpt-4.1", messages=[{"role": "user", "content": "Hi"}])
            raise KeyError(customer)
    except Exception as error:
        print(getattr(tailstop.refusal_of(error), "kind", None))
"""
BURST = "rules: [{name: burst, when: runs >= 3, over: 1h, task: burst, per: customer, then: pause, for: 30m}]\n"


def failed(run_id, message):
    spans = list(run_spans(run_id, 1, **{"tailstop.label.customer": "acme"}))
    spans[-1]["status"] = {"code": 2, "message": message}
    return spans


def test_with_no_collector(home, monkeypatch):
    (home / "tailstop.yaml").write_text("budgets: [{name: plan, per: customer, labels: {customer: broke}, max_usd: 0}]")
    monkeypatch.chdir(home)
    pause_id = tailstop("pause", "--label", "customer=acme", "--until", "08:00").stdout.strip()
    with Provider() as provider:
        for name, value in provider.environment.items():
            monkeypatch.setenv(name, value)
        assert subprocess.check_output([sys.executable, "-c", AGENT], text=True).split() == ["pause", "budget", "None"]
    assert tailstop("unpause", pause_id).returncode == 0
    [problem] = json.loads(tailstop("problems", "--json").stdout)["problems"]
    assert (problem["kind"], problem["runs"], problem["error"]) == ("failure", 1, "KeyError")
    assert "muted" in tailstop("problems", "mute", problem["id"], "--for", "1h").stdout


@pytest.mark.parametrize(
    "bad", [["--for", "soon"], ["--until", "2020-01-01"], ["--until", "25:00"], ["--label", "acme"]]
)
def test_a_bad_value_is_named(home, bad):
    done = tailstop("pause", "--task", "job", *bad)
    assert done.returncode == 2
    assert f'"{bad[1]}"' in done.stderr


@pytest.mark.parametrize("fleet", [False, True])
def test_on_a_collector(home, receiver, request, fleet):
    env = {}
    if fleet:
        store, ledger = (request.getfixturevalue(name).new_database() for name in ("clickhouse", "postgres"))
        env = {"TAILSTOP_STORE": store, "TAILSTOP_LEDGER": ledger}
    with Collector(home, BURST + receiver.config, env=env) as collector:
        stuck = [("support", "lookup", {"id": 7}, '{"error": "the order service is down"}')] * 12
        send(collector, *(scripted(f"stuck-{n}", stuck, ended=False) for n in range(3)), run_spans("fine", 2))
        send(collector, *(failed(f"crash-{n}", f"order {n}17 timed out") for n in range(6)), failed("odd", "no disk"))
        crashes, loop, odd = collector.get("problems")["problems"]
        assert (crashes["kind"], crashes["runs"], odd["error"]) == ("failure", 6, "no disk")
        assert crashes["labels"] == [{"name": "customer", "value": "acme", "runs": 6}]
        assert (loop["kind"], loop["tool"], loop["runs"]) == ("loop", "lookup", 3)
        assert "the order service is down" in loop["error"]
        assert receiver.wait_for("run.killed")["problem"]["id"] == loop["id"]
        assert receiver.wait_for("alert.firing")["rule"] == "repeated-failure"
        assert collector.get("runs", problem=loop["id"])["total"] == 3

        assert collector.post(f"problems/{odd['id']}", status="resolved")["status"] == "resolved"
        send(collector, failed("again", "no disk"))
        [again] = collector.get("problems", problem=odd["id"])["problems"]
        assert (again["status"], again["recurred"]) == ("open", True)

        send(
            collector, *(run_spans(f"burst-{n}", 1, task="burst", **{"tailstop.label.customer": "*"}) for n in range(3))
        )
        started = receiver.wait_for("pause.started")
        assert (started["task"], started["labels"]) == ("burst", {"customer": "[*]"})
        collector.post(f"pauses/{started['pause_id']}/end", by="ada")
        assert receiver.wait_for("pause.ended")["by"] == "ada"
        send(
            collector, *(run_spans(f"next-{n}", 1, task="burst", **{"tailstop.label.customer": "b"}) for n in range(3))
        )
        assert [pause["group"] for pause in eventually(lambda: collector.get("pauses")["pauses"])] == ["b"]
