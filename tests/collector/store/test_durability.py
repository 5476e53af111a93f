"""Hard kills, full disks and stalls."""

import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil
import pytest
import urllib3

from tailstop.errors import TailstopError
from tailstop_collector.ingest import write_queue
from tailstop_collector.ingest.erase import Erasure
from tailstop_collector.store import Overloaded, open_store
from tailstop_collector.store.duckdb import store as duckdb_store
from tests.support.agent_spans import body_of, run_spans, send
from tests.support.clickhouse import DUCKDB_ONLY
from tests.support.collector import Collector
from tests.support.waiting import eventually, free_port

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def collector(home, new_store):
    with Collector(home, env={"TAILSTOP_STORE": new_store()}) as started:
        yield started


def sql(collector, text):
    return collector.post("sql", sql=text)["rows"]


def test_every_acknowledged_span_is_there_once_after_hard_kills(collector):
    """Each request updates the same runs, which is what corrupts an indexed table."""
    acknowledged, unanswered, numbers = set(), [], count()
    looping = list(run_spans("looping", 30, loop=True, ended=False))
    send(collector, looping[:5])

    def agent():
        while True:
            spans = [span for run in range(30) for span in run_spans(f"run-{run}", 1, ended=False, n=next(numbers))]
            try:
                send(collector, spans)
            except urllib3.exceptions.HTTPError:
                return unanswered.append(spans)
            acknowledged.update(span["spanId"] for span in spans)

    for enough in (600, 1500):
        with ThreadPoolExecutor(4) as pool:
            agents = [pool.submit(agent) for _ in range(4)]
            eventually(lambda enough=enough: len(acknowledged) >= enough)
            collector.kill()
        [finished.result() for finished in agents]
        collector.start()
        assert acknowledged <= {span_id for [span_id] in sql(collector, "SELECT span_id FROM spans")}
        while unanswered:
            send(collector, spans := unanswered.pop())
            acknowledged.update(span["spanId"] for span in spans)

    total = len(acknowledged) + 5
    assert sql(collector, "SELECT count(*), count(DISTINCT span_id) FROM spans") == [[total, total]]
    assert sql(collector, "SELECT count(*), sum(spans) FROM runs") == [[31, total]]
    send(collector, looping[5:], run_spans("undisturbed", 30, loop=True, ended=False))
    assert collector.get("runs/looping")["kill"] == collector.get("runs/undisturbed")["kill"] is not None


@DUCKDB_ONLY
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_writes_that_fail_give_503_and_fail_the_health_check_until_they_work_again(collector):
    send(collector, run_spans("before", 2))
    process, spans = psutil.Process(collector.process.pid), list(run_spans("during", 2))
    process.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))

    refusal = collector.request("POST", "/v1/traces", body=body_of(spans), headers=JSON)
    assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
    assert collector.request("GET", "/healthz").status == 503

    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    eventually(lambda: collector.request("GET", "/healthz").status == 200)
    send(collector, spans)
    assert sql(collector, "SELECT id, spans FROM runs ORDER BY id") == [["before", 5], ["during", 5]]

    command = [sys.executable, "-m", "tailstop_cli", "collector", f"--port={free_port()}", "--grpc-port=0"]
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1
    assert f"pid {collector.process.pid}, at {collector.url}" in second.stderr


@DUCKDB_ONLY
def test_a_nearly_full_disk_refuses_spans_and_still_answers(pipeline, monkeypatch):
    pipeline.send(run_spans("before", 1))
    with monkeypatch.context() as patch, pytest.raises(Overloaded, match="is full"):
        patch.setattr(duckdb_store, "RESERVE_BYTES", 1 << 62)
        pipeline.send(run_spans("during", 1))
    pipeline.send(run_spans("after", 1))
    assert pipeline.rows("SELECT id FROM runs ORDER BY id") == [("after",), ("before",)]
    assert pipeline.ingest.refused_requests == 1


def test_a_stalled_store_fills_a_bounded_queue_and_loses_nothing_of_it(pipeline, monkeypatch):
    monkeypatch.setattr(write_queue, "MAX_QUEUED_SPANS", 1000)
    going, commit, accepted = threading.Event(), pipeline.store.commit, []
    monkeypatch.setattr(pipeline.store, "commit", lambda changes: going.wait() and commit(changes))
    with pytest.raises(Overloaded):
        for number in range(20):
            accepted.append(pipeline.submit(run_spans(f"run-{number}", 50, ended=False)))
    assert (len(accepted), any(future.done() for future in accepted)) == (10, False)

    going.set()
    pipeline.restart()
    assert [future.result() for future in accepted] == [None] * 10
    assert pipeline.rows("SELECT count(*) FROM spans") == [(1000,)]


def test_spans_that_arrive_while_delete_rewrites_the_file_are_kept(pipeline):
    pipeline.send(run_spans("gone", 2))
    sent = 0
    with ThreadPoolExecutor(1) as pool:
        deleting = pool.submit(pipeline.eraser.erase, Erasure(ids=["gone"]))
        while not deleting.done():
            pipeline.send(run_spans("kept", 1))
            sent += 3
            assert pipeline.run("kept").spans == sent
    assert deleting.result().runs == 1
    pipeline.restart()
    assert pipeline.rows("SELECT id, spans, (SELECT count(*) FROM spans) FROM runs") == [("kept", sent, sent)]


@DUCKDB_ONLY
def test_the_log_is_applied_once_wherever_a_crash_left_it(pipeline, home):
    log, spans = home / "store/staged.log", list(run_spans("a", 2))
    pipeline.send(spans[:2])
    pipeline.send(spans[2:4])
    written = log.read_bytes()
    for left in (written + written[:100], written):  # cut short in a write, and applied but not yet emptied
        pipeline.close()
        log.write_bytes(left)
        pipeline.open()
        assert pipeline.rows("SELECT spans, (SELECT count(*) FROM spans) FROM runs") == [(4, 4)]
    pipeline.send(spans[4:])
    pipeline.restart()
    assert pipeline.run("a").spans == 5


def test_absurd_times_cost_no_request(pipeline):
    pipeline.send([{**span, "startTimeUnixNano": "1700000000"} for span in run_spans("a", 20)])
    assert pipeline.run("a").tool_calls == 20


def test_a_newer_format_is_refused(home):
    store = open_store(home)
    with store.database.transaction():
        store.database.execute("UPDATE meta SET format = format + 1")
    store.close()
    with pytest.raises(TailstopError, match=r"has format 3.*upgrade"):
        open_store(home)


def test_a_damaged_file_is_named_and_left_alone(home):
    (home / "store").mkdir()
    (home / "store/spans.duckdb").write_text("not a database" * 1000)
    with pytest.raises(TailstopError, match=r"cannot open .*spans\.duckdb"):
        open_store(home)
    assert (home / "store/spans.duckdb").read_text().startswith("not a database")
