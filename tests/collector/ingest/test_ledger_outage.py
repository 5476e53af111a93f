"""Spans are stored while the ledger is away, and it is told afterwards."""

from contextlib import closing

import pytest

from tailstop.ledger import BudgetUse, GetRuns, Kill, RunInfo
from tailstop_collector.ingest import ledger_backlog
from tests.support.agent_spans import STEP_USD, run_spans
from tests.support.pipeline import Pipeline
from tests.support.waiting import eventually

CONFIG = """
rules: [{name: long, when: "steps > 2", then: alert}]
budgets: [{name: team, per: team, max_usd: 5}]
"""
BLUE = {"tailstop.label.team": "blue"}


def test_kills_alerts_and_charges_outlast_an_outage_and_a_restart(home, postgres, receiver, monkeypatch):
    monkeypatch.setenv("TAILSTOP_LEDGER", postgres.new_database())
    monkeypatch.setattr(ledger_backlog, "REPLAY_BYTES", 1)
    backlog = home / "store" / ledger_backlog.FILE
    with closing(Pipeline(home, CONFIG + receiver.config)) as pipeline:
        pipeline.ledger.do(Kill("killed-before", run=RunInfo("killed-before", "job")))
        pipeline.tick()
        postgres.crash()
        try:
            pipeline.send(run_spans("stuck", 12, loop=True, ended=False), run_spans("killed-before", 1))
            with backlog.open("ab") as file:
                file.write(b'\n{"type":"Kill","run_')  # as a crash would leave it
            pipeline.send(run_spans("sound", 1, ended=False, **BLUE))
            pipeline.send(run_spans("sound", 1, **BLUE))
            assert (pipeline.store.run("stuck").kill.step, pipeline.store.run("sound").steps) == (10, 2)
        finally:
            postgres.start()
        pipeline.restart()
        eventually(lambda: pipeline.tick() or not backlog.exists())

        assert pipeline.ledger.do(GetRuns(["stuck"]))["stuck"].kill.rule == "loop"
        assert pipeline.run("killed-before").status == "killed"
        assert pipeline.ledger.do(BudgetUse())[0].cost_usd == pytest.approx(2 * STEP_USD)
        eventually(lambda: any(event["data"].get("rule") == "long" for event in receiver.events))

        def killed():
            pipeline.ledger.deliver()  # as a collector does each second, which sends what the crash interrupted
            return {event["run_id"] for event in receiver.of_type("run.killed")}

        eventually(lambda: killed() == {"killed-before", "stuck"}, seconds=90)
        assert {event["run_id"]: event["step"] for event in receiver.of_type("run.killed")}["stuck"] == 10
