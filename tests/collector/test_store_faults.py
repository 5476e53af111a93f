"""Whatever happens to the store, guards' calls and kills go on, spans are refused, and `/healthz` says so."""

import shutil
import signal
import socket
import socketserver
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace

import pytest
import uvicorn

from tailstop.access import Access
from tailstop.errors import TailstopError
from tailstop.home import Address
from tailstop.ledger import RunInfo, Start, open_ledger
from tailstop_collector import collector as collector_module
from tailstop_collector import control
from tailstop_collector.api import plumbing
from tailstop_collector.api.app import build_app
from tailstop_collector.ingest import write_queue
from tailstop_collector.store import Overloaded, exports, open_store, waiting
from tailstop_collector.store.clickhouse import liveness
from tailstop_collector.store.clickhouse import store as clickhouse_store
from tailstop_collector.store.duckdb import database
from tests.support.agent_spans import body_of, run_spans, send
from tests.support.collector import Collector
from tests.support.pipeline import Pipeline
from tests.support.waiting import eventually

JSON = {"Content-Type": "application/json"}
RUBBISH = {
    "a page": b"HTTP/1.1 200 OK\r\nContent-Length: 18\r\n\r\n<html>hello</html>",
    "nothing": b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n",
    "no HTTP": b"\x00\xff" * 50 + b"\r\n",
}


class Relay(socketserver.ThreadingTCPServer):
    """The network between a collector and ClickHouse. It passes bytes on until it is given a `fault`."""

    daemon_threads, block_on_close, request_queue_size, fault = True, False, 128, None

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream = port
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, client, _):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.upstream)) as server:
            threading.Thread(target=self.pass_back, args=(server, client), daemon=True).start()
            while data := client.recv(1 << 16):
                if self.fault in RUBBISH:
                    client.sendall(RUBBISH[self.fault])
                if self.fault in ("stopped", *RUBBISH):
                    return
                while self.fault == "slow" and not data.startswith(b"GET /ping"):
                    threading.Event().wait(0.02)
                server.sendall(data)

    def pass_back(self, server, client):
        with suppress(OSError):
            while data := server.recv(1 << 16):
                client.sendall(data)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(liveness, "PING_EVERY_SECONDS", 0.1)
    monkeypatch.setattr(liveness, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(write_queue, "STALL_SECONDS", 2)
    monkeypatch.setattr(write_queue, "REQUEST_SECONDS", 3)
    monkeypatch.setattr(control, "TROUBLED_SECONDS", 0.1)
    monkeypatch.setattr(collector_module, "BASELINE_SECONDS", 0.1)


@contextmanager
def served(home):
    """A collector in this process, so that its deadlines can be short."""
    client = Collector(home)
    with closing(collector_module.Collector(Address(client.url, 0, None, None, 0))) as parts:
        app = build_app(parts, Access("127.0.0.1"))
        server = uvicorn.Server(uvicorn.Config(app, port=client.port, log_config=None, lifespan="off", ws="none"))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield client, parts
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(
    params=[
        "duckdb/frozen",
        "duckdb/failing",
        *(f"clickhouse/{name}" for name in ("stopped", "frozen", "slow", *RUBBISH)),
    ]
)
def site(request, home, monkeypatch, impatient):
    """A collector, and `fault`, in whose block its store has this test's fault."""
    kind, name = request.param.split("/")
    with ExitStack() as stack:
        if kind == "clickhouse":
            server = request.getfixturevalue("clickhouse")
            relay = stack.enter_context(Relay(server.port))
            stack.callback(relay.shutdown)
            address = server.new_database().replace(f":{server.port}/", f":{relay.server_address[1]}/")
            monkeypatch.setenv("TAILSTOP_STORE", address)
        client, parts = stack.enter_context(served(home))

        @contextmanager
        def fault():
            with ExitStack() as undo:
                if kind == "duckdb" and name == "frozen":  # as in a write to a disk that hangs
                    undo.enter_context(parts.store.database._writing)
                elif kind == "duckdb":
                    undo.enter_context(pytest.MonkeyPatch.context()).setattr(
                        parts.store.details, "_transaction", broken
                    )
                elif name == "frozen":
                    server.process.send_signal(signal.SIGSTOP)
                    undo.callback(server.process.send_signal, signal.SIGCONT)
                else:
                    relay.fault = name
                    undo.callback(setattr, relay, "fault", None)
                yield

        yield SimpleNamespace(collector=client, fault=fault)


def broken():
    raise OSError("Input/output error")


def health(collector, query=""):
    return collector.request("GET", f"/healthz{query}").status


def offer(collector, spans):
    return collector.request("POST", "/v1/traces", body=body_of(spans), headers=JSON).status


def test_enforcement_goes_on_and_no_span_is_lost(site, monkeypatch):
    collector, during = site.collector, list(run_spans("during", 2))
    send(collector, run_spans("before", 2))
    monkeypatch.setenv("TAILSTOP_URL", collector.url)
    with site.fault(), ExitStack() as stack:
        assert offer(collector, during) == 503
        eventually(lambda: health(collector) == health(collector, "?only=spans") == 503)
        for ask in [b"GET /api/v1/runs"] * 50 + [b"GET /metrics"] * 5:
            reader = stack.enter_context(socket.create_connection(("127.0.0.1", collector.port)))
            reader.sendall(ask + b" HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")

        guard = stack.enter_context(closing(open_ledger()))
        assert guard.do(Start(RunInfo("guarded", "job"))).refusal is None
        assert collector.post("runs/guarded/kill")["status"] == "killed"
        assert guard.do(Start(RunInfo("guarded", "job"))).refusal.killed
        assert health(collector, "?only=calls") == 200

        text = 'require_ceiling: true\nrules: [{name: r, when: "steps > p95(steps)", then: alert}]'
        saved = collector.request(
            "PUT", "/api/v1/config", json={"text": text, "version": collector.get("config")["version"]}
        )
        assert saved.status == 200, saved.data
        assert guard.do(Start(RunInfo("unbounded", "job"))).refusal

    eventually(lambda: health(collector) == 200 and offer(collector, during) == 200)
    assert collector.post("sql", sql="SELECT id, spans FROM runs ORDER BY id")["rows"] == [["before", 5], ["during", 5]]


def test_a_ledger_that_is_away_fails_the_health_check_of_calls_alone(home, postgres, monkeypatch):
    monkeypatch.setenv("TAILSTOP_LEDGER", postgres.new_database())
    with served(home) as (collector, _):
        postgres.crash()
        try:
            eventually(lambda: health(collector) == health(collector, "?only=calls") == 503)
            assert health(collector, "?only=spans") == offer(collector, run_spans("a", 1)) == 200
        finally:
            postgres.start()
        eventually(lambda: health(collector) == 200)


def test_sql_that_waits_too_long_for_its_turn_is_refused_and_holds_up_nothing(home, monkeypatch):
    monkeypatch.setattr(plumbing, "LANE_SECONDS", 0.2)
    begun, going, answer = [], threading.Event(), exports.answer_question
    monkeypatch.setattr(exports, "answer_question", lambda *it: begun.append(1) or (going.wait() and answer(*it)))
    with served(home) as (collector, _), ThreadPoolExecutor(4) as pool:
        slow = [pool.submit(collector.post, "sql", sql="SELECT 1") for _ in range(4)]
        try:
            eventually(lambda: len(begun) == 4)
            assert collector.request("POST", "/api/v1/sql", json={"sql": "SELECT 1"}).status == 503
            assert (health(collector), collector.get("runs")["total"]) == (200, 0)
        finally:
            going.set()
        assert [query.result()["rows"] for query in slow] == [[[1]]] * 4


def test_a_query_that_never_ends_is_given_up(home, new_store, monkeypatch):
    monkeypatch.setattr(database, "WATCH_EVERY_SECONDS", 0.05)
    address = new_store()
    with closing(open_store(home, address)) as store:
        with monkeypatch.context() as patch, pytest.raises(Overloaded):
            patch.setattr(waiting, "LONGEST_SECONDS", 0.2)
            if address:
                store.database.read("SELECT sleep(3)")
            else:
                store.query("SELECT sum(range) FROM range(1e13::BIGINT)")
        assert store.count() == 0


def test_a_long_query_on_a_live_server_is_waited_for(home, clickhouse, impatient):
    with closing(open_store(home, clickhouse.new_database())) as store:
        assert len(store.database.read("SELECT sleep(1.5)")) == 1


@pytest.mark.parametrize("made_again", [False, True])
def test_a_removed_home_refuses_spans_and_fails_the_health_check(home, new_store, monkeypatch, made_again):
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    with served(home) as (collector, _):
        home.rename(home.with_name("gone"))
        if made_again:
            shutil.copytree(home.with_name("gone"), home, dirs_exist_ok=True)
        assert offer(collector, run_spans("a", 1)) == 503
        eventually(lambda: health(collector) == 503)


@pytest.fixture
def small_disk(home):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", home], capture_output=True).returncode:
        pytest.skip("mounting a small disk takes privileges")
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


def test_a_full_disk_leaves_queries_and_delete_working(small_disk):
    with served(small_disk) as (collector, _):
        send(collector, *(run_spans(f"run-{number}", 1) for number in range(300)))
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(100 << 20))
        assert collector.get("runs")["total"] == 300
        assert collector.post("sql", sql="SELECT count(*) FROM spans")["rows"] == [[900]]
        assert offer(collector, run_spans("late", 1)) == 503
        eventually(lambda: health(collector) == 503)
        assert collector.post("delete", runs=["run-1"]) == {"runs": 1, "spans": 3}

        (small_disk / "filler").unlink()
        eventually(lambda: health(collector) == 200 and offer(collector, run_spans("late", 1)) == 200)


def test_a_missing_grant_and_a_wrong_password_are_named(home, clickhouse):
    with pytest.raises(TailstopError, match="TABLE ENGINE ON ReplacingMergeTree"):
        open_store(home, clickhouse.new_database(user="without_engine"))
    with pytest.raises(TailstopError, match=r"(?i)authentication failed") as refusal:
        open_store(home, clickhouse.new_database().replace("word@", "hunter2@"))
    assert "hunter2" not in str(refusal.value)


def test_commits_are_gathered_when_clickhouse_has_many_parts(home, clickhouse, monkeypatch):
    monkeypatch.setattr(clickhouse_store, "COUNT_PARTS_EVERY_SECONDS", 0)
    monkeypatch.setenv("TAILSTOP_STORE", clickhouse.new_database())
    with closing(Pipeline(home)) as pipeline:
        pipeline.send(run_spans("first", 1))
        assert pipeline.writer.queue.call(pipeline.store.gather_seconds) == 0
        monkeypatch.setattr(clickhouse_store, "MANY_PARTS", 0)
        monkeypatch.setattr(clickhouse_store, "GATHER_SECONDS", 600)
        monkeypatch.setattr(write_queue, "GROUP_SPANS", 15)
        commits, commit = [], pipeline.store.commit
        monkeypatch.setattr(pipeline.store, "commit", lambda it: commits.append(len(it.records)) or commit(it))
        waiting_requests = [pipeline.submit(run_spans(f"run-{number}", 1)) for number in range(5)]
        assert [request.result(30) for request in waiting_requests] == [None] * 5
        assert commits == [15]
