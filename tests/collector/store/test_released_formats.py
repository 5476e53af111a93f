"""Homes that were written in formats 1 and 2. They are never made again: a later format has to migrate them.

Format 2's collector was ended by `kill -9`, and the run "spooled" was made after that.

Format 1's crashed home and fleet hold the same runs. In both, the collector was ended by `kill -9` just after it had
acknowledged the run "last". The agent of "held" was then ended the same way, during its second call. The fleet's
archive also has a dump of PostgreSQL, and ClickHouse's tables as statements.
"""

import signal
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tailstop.export import deliver_spooled
from tailstop.ledger import BudgetUse, GetRuns, Resume, Tick
from tailstop_collector.analytics.spend import of_run, spend
from tailstop_collector.ingest.upgrade import OUTDATED, Upgrade
from tailstop_collector.otlp.decoding import decode
from tests.support.agent_spans import STEP_USD, run_spans, send
from tests.support.collector import Collector
from tests.support.pipeline import Pipeline
from tests.support.span_changes import shifted
from tests.support.waiting import eventually

CALL_USD = 0.00011


def unpack(name, home):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(home, filter="data")


def test_format_1_opens_whole_and_its_runs_go_on(home):
    unpack("home-format-1.tar.xz", home)
    with closing(Pipeline(home, (home / "tailstop.yaml").read_text())) as pipeline:
        sound = pipeline.run("sound")
        assert (sound.steps, sound.outcome, sound.labels) == (3, "success", {"team": "blue"})
        assert sound.cost_usd == pytest.approx(3 * STEP_USD)
        tool = next(entry for entry in pipeline.store.trajectory("sound") if entry.kind == "tool")
        assert pipeline.store.span("sound", tool.span_id).attributes["gen_ai.tool.call.result"] == "page 0"
        assert (pipeline.run("stuck").kill.rule, pipeline.run("stuck").kill.step) == ("loop", 5)

        guarded = pipeline.ledger.do(GetRuns(["guarded"]))["guarded"]
        assert (guarded.spent.nanos, guarded.ceilings.max_usd, guarded.kill.reason) == (10**8, 1, "enough")
        (team,) = pipeline.ledger.do(BudgetUse())
        assert team.cost_usd == pytest.approx(0.1 + 3 * STEP_USD)

        pipeline.send(run_spans("open", 2, loop=True, ended=False))
        assert pipeline.run("open").steps == 5


def test_format_2_opens_whole_and_its_runs_go_on(home):
    unpack("home-format-2.tar.xz", home)
    with Collector(home) as collector:
        eventually(lambda: (collector.get("runs/spooled") or {}).get("status") == "finished")
        assert {run["id"]: (run["steps"], run["status"]) for run in collector.get("runs")["runs"]} == {
            "sound": (3, "finished"),
            "stuck": (12, "killed"),
            "open": (3, "running"),
            "guarded": (1, "killed"),
            "last": (2, "finished"),
            "spooled": (1, "finished"),
        }
        assert collector.get("runs/sound")["outcome"] == "success"
        parts = {part["kind"]: part["usd"] for part in collector.get("runs/sound/spend")["parts"]}
        assert sum(parts.values()) == pytest.approx(3 * STEP_USD)
        assert [use["cost_usd"] for use in collector.get("budgets")["budgets"]] == [pytest.approx(5 * STEP_USD)]
        assert [token["name"] for token in collector.get("tokens")["tokens"]] == ["ada"]
        assert [pause["reason"] for pause in collector.get("pauses")["pauses"]] == ["looping"]
        assert collector.post("runs/guarded/resume")["status"] == "finished"
        send(collector, run_spans("open", 2, ended=False))
        assert collector.get("runs/open")["steps"] == 5


def test_a_home_that_kill_9_left_opens_whole(home):
    unpack("crashed-home-format-1.tar.xz", home)
    assert (home / "store/staged.log").stat().st_size
    check_after_crash(home)


# Opens the store and upgrades its runs, and is killed just after the statement or the commit that holds a given text.
DYING = """
import os, pathlib, signal, sys
import duckdb
from tailstop_collector.ingest import upgrade
from tailstop_collector.store.clickhouse.database import ClickHouse
from tests.support.pipeline import Pipeline

def die_after(owner, name):
    method = getattr(owner, name)
    def dying(self, first, *more):
        result = method(self, first, *more)
        if sys.argv[1] in str(first):
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(owner, name, dying)

die_after(duckdb.DuckDBPyConnection, "execute")
die_after(ClickHouse, "execute")
die_after(upgrade.RunWriter, "upgrade")
upgrade.SPANS_AT_ONCE = 1
home = pathlib.Path(os.environ["TAILSTOP_HOME"])
pipeline = Pipeline(home, (home / "tailstop.yaml").read_text())
upgrade.Upgrade(pipeline.store, pipeline.writer).work(seconds=60)
"""


def die_while_migrating(*places):
    for place in places:
        ended = subprocess.run([sys.executable, "-c", DYING, place], cwd=Path(__file__).parents[3], check=False)
        assert ended.returncode == -signal.SIGKILL, place


def test_a_migration_that_is_killed_halfway_goes_on(home):
    unpack("crashed-home-format-1.tar.xz", home)
    die_while_migrating("SET staged", "DROP TABLE runs", "['open']")
    check_after_crash(home)


def test_a_fleet_that_kill_9_left_opens_whole(home, postgres, clickhouse, monkeypatch):
    unpack("fleet-format-1.tar.xz", home)
    ledger, store = postgres.new_database(), clickhouse.new_database()
    postgres.execute((home / "postgres.sql").read_text(), urlsplit(ledger).path.strip("/"))
    clickhouse.execute(f"CREATE DATABASE {urlsplit(store).path.strip('/')}")
    for statement in sorted((home / "clickhouse").iterdir()):
        clickhouse.execute(statement.read_bytes(), store)
    monkeypatch.setenv("TAILSTOP_LEDGER", ledger)
    monkeypatch.setenv("TAILSTOP_STORE", store)
    die_while_migrating("REPLACE VIEW runs ", "['open']")
    check_after_crash(home)


def upgrade(pipeline):
    """It changes nothing that format 1 knew."""
    known = """SELECT id, status, outcome, steps, cost_usd, kill_rule, kill_step, flags, looped, hit_ceiling, heard_ns
        FROM runs ORDER BY id"""
    pipeline.writer.sync_ledger()
    before = pipeline.rows(known)
    assert pipeline.store.count(OUTDATED)
    Upgrade(pipeline.store, pipeline.writer).work(seconds=60)
    assert (pipeline.store.count(OUTDATED), pipeline.rows(known)) == (0, before)
    sound = spend(pipeline.store, *of_run("sound"))
    assert {part.kind: part.usd for part in sound.parts} == pytest.approx({"prompt": 3 * 2e-3, "output": 3 * 8e-4})
    assert [waste.kind for waste in spend(pipeline.store, *of_run("stuck")).waste] == ["loops", "after_kill"]


def check_after_crash(home):
    config = (home / "tailstop.yaml").read_text() + "\nabandon_after_seconds: 1000000000\n"  # the home grows older
    with closing(Pipeline(home, config)) as pipeline:
        upgrade(pipeline)
        deliver_spooled(lambda body: pipeline.ingest.submit(decode(body)).result())
        assert pipeline.rows("SELECT id, steps, status FROM runs ORDER BY id") == [
            ("guarded", 1, "killed"),
            ("held", 1, "running"),
            ("last", 2, "finished"),
            ("open", 3, "running"),
            ("sound", 3, "finished"),
            ("stuck", 8, "killed"),
        ]
        assert (pipeline.run("sound").outcome, pipeline.run("sound").labels) == ("success", {"team": "blue"})
        assert pipeline.run("held").cost_usd == pytest.approx(CALL_USD)
        tool = next(entry for entry in pipeline.store.trajectory("last") if entry.kind == "tool")
        assert pipeline.store.span("last", tool.span_id).attributes["gen_ai.tool.call.result"] == "page 0"

        since = time.time() - pipeline.run("open").updated_at.timestamp()  # a long pause would count as polling
        [(trace, root)] = pipeline.rows("SELECT DISTINCT trace_id, parent_id FROM spans WHERE run_id = 'open'")
        more = run_spans("open", 12, loop=True, ended=False)
        pipeline.send([shifted(span, 1 - since) | {"traceId": trace, "parentSpanId": root} for span in more])
        assert (pipeline.run("open").kill.rule, pipeline.run("open").kill.step) == ("loop", 13)

        assert pipeline.run("guarded").kill.reason == "enough (by ops)"
        assert pipeline.control.resume(Resume("guarded", by="ops")).status == "finished"

        held = pipeline.ledger.do(GetRuns(["held"]))["held"]
        assert (held.open_calls, held.spent.nanos, held.ceilings.max_usd) == (1, 110_000, 1)
        assert held.held.nanos > 1000 * 8000  # the call asked for up to 1,000 tokens
        pipeline.ledger.do(Tick())  # nobody has renewed the hold, so it is charged
        (team,) = pipeline.ledger.do(BudgetUse())
        assert team.held_usd == 0
        assert team.cost_usd == pytest.approx(3 * STEP_USD + 2 * CALL_USD + held.held.nanos / 1e9)
