"""Kill, resume and approve need only the ledger."""

import signal
import socket
import threading
from contextlib import ExitStack

import pytest

from tailstop.errors import TailstopError
from tailstop.ledger import GetRuns, Kill, Resume, ResumeRule, RunInfo, Start, UnknownRun, open_ledger
from tailstop_collector import control
from tailstop_collector.ingest.erase import Erasure
from tailstop_collector.store import Overloaded
from tailstop_collector.store.duckdb import store as duckdb_store
from tests.support.agent_spans import run_spans, send
from tests.support.clickhouse import DUCKDB_ONLY
from tests.support.collector import Collector


def is_killed(ledger, run_id):
    return bool(ledger.do(GetRuns([run_id]))[run_id].kill)


def test_a_run_whose_spans_have_not_arrived_is_killed_and_resumed(pipeline):
    pipeline.ledger.do(Start(RunInfo("early", "audit", labels={"team": "blue"})))
    run = pipeline.control.kill(Kill("early", reason="enough"))
    assert (run.status, run.task, run.labels, run.kill.enforced) == ("killed", "audit", {"team": "blue"}, True)
    assert pipeline.control.resume(Resume("early", by="ops")).status == "running"
    assert not is_killed(pipeline.ledger, "early")


def test_a_run_that_was_killed_and_deleted_can_be_resumed(pipeline):
    pipeline.send(run_spans("nightly", 2))
    pipeline.control.kill(Kill("nightly"))
    pipeline.eraser.erase(Erasure(ids=["nightly"]))
    assert pipeline.control.kill(Kill("nightly")).status == "killed"
    run = pipeline.control.resume(Resume("nightly", by="ops"))
    assert (run.id, run.kill) == ("nightly", None)
    assert pipeline.ledger.do(Start(RunInfo("nightly", "job"))).refusal is None


@DUCKDB_ONLY
def test_a_run_that_only_a_full_store_knows_is_killed_with_its_figures(pipeline, receiver, monkeypatch):
    pipeline.restart(receiver.config)
    pipeline.send(run_spans("a", 3, ended=False))
    monkeypatch.setattr(duckdb_store, "RESERVE_BYTES", 1 << 62)
    with pytest.raises(Overloaded):
        pipeline.send(run_spans("a", 1, ended=False))

    run, event = pipeline.control.kill(Kill("a")), receiver.wait_for("run.killed")
    assert (run.status, run.steps, run.kill.step, run.kill.enforced) == ("killed", 3, 3, False)
    assert (event["task"], event["step"], event["tokens"]) == ("job", 3, 3300)
    assert pipeline.control.resume(Resume("a", by="ops")).status == pipeline.run("a").status == "running"


@DUCKDB_ONLY
def test_decisions_pass_a_writer_that_hangs_and_are_not_repeated_when_it_wakes(pipeline, monkeypatch):
    monkeypatch.setattr(control, "DESCRIBE_SECONDS", 0.05)
    monkeypatch.setattr(control, "ANSWER_SECONDS", 0.05)
    pipeline.send(run_spans("a", 2, ended=False), run_spans("b", 2, ended=False))
    hanging, woken = threading.Event(), threading.Event()
    threading.Thread(target=pipeline.writer.queue.call, args=[lambda: hanging.set() or woken.wait()]).start()
    hanging.wait()
    try:
        assert pipeline.control.kill(Kill("a")).status == "killed"
        assert pipeline.control.resume_rule(ResumeRule("manual", by="ops")) == ["a"]
        assert pipeline.control.kill(Kill("b")).status == "killed"
    finally:
        woken.set()
    assert (pipeline.run("a").status, pipeline.run("b").status) == ("running", "killed")


@DUCKDB_ONLY
def test_a_failed_job_that_is_no_store_fault_runs_no_recovery_and_keeps_the_router(pipeline, monkeypatch):
    def fail_with(error):
        def work(change):
            raise error

        with pytest.raises(Exception, match="on purpose"):
            pipeline.writer.edit(work)

    pipeline.send(run_spans("a", 1))
    rereads = []
    monkeypatch.setattr(pipeline.store, "recent_records", lambda: rereads.append(1) or [])
    with pytest.raises(UnknownRun, match='there is no run "mistyped"'):
        pipeline.control.kill(Kill("mistyped"))
    fail_with(TailstopError("on purpose"))
    fail_with(ValueError("on purpose"))
    assert pipeline.rows("SELECT recoveries FROM meta") == [(0,)]
    fail_with(OSError("on purpose"))
    assert pipeline.rows("SELECT recoveries FROM meta") == [(1,)]
    pipeline.send(run_spans("b", 1))
    assert rereads == []


def test_the_routes_answer_while_readers_of_a_frozen_store_hold_every_thread(home, clickhouse):
    with Collector(home, env={"TAILSTOP_STORE": clickhouse.new_database()}) as collector, ExitStack() as stack:
        ledger = open_ledger(collector=True)
        stack.callback(ledger.close)
        send(collector, run_spans("a", 1))
        ledger.do(Start(RunInfo("a", "job")))
        clickhouse.process.send_signal(signal.SIGSTOP)
        stack.callback(clickhouse.process.send_signal, signal.SIGCONT)
        for _ in range(50):
            reader = stack.enter_context(socket.create_connection(("127.0.0.1", collector.port)))
            reader.sendall(b"GET /api/v1/runs/a/steps HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")

        assert collector.post("runs/a/kill")["status"] == "killed"
        assert is_killed(ledger, "a")
        assert collector.post("runs/a/resume")["status"] == "running"
        assert collector.request("POST", "/api/v1/approvals/none/approve").status == 404
