"""Whatever is wrong with whichever ledger: no limit or kill is lifted, one call waits, and every call is charged."""

import os
import signal
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from urllib.parse import urlsplit

import pytest

from tailstop.config.file import ConfigFile
from tailstop.core.budgets import Amount
from tailstop.errors import TailstopError
from tailstop.ledger import (
    Admit,
    Admitted,
    BudgetUse,
    Charge,
    Erase,
    ForGuards,
    Kill,
    LedgerUnreachable,
    Resume,
    Settle,
    Start,
    Tick,
    Total,
    client,
    open_ledger,
    sqlite,
)
from tailstop.ledger.backlog import Backlog
from tests.ledger.world import World, run, step
from tests.support.collector import Collector
from tests.support.relay import relay_to
from tests.support.waiting import eventually, free_port

CONFIG = """
budgets:
  - {name: capped, task: capped, max_usd: 5}
  - {name: backstop, max_steps: 4}
  - {name: watch, per: all, max_usd: 3000, then: alert}
"""
FAULTS = ["stopped", "frozen", "slow", "dripping", "rubbish"]
CASES = [("sqlite", "locked"), *((kind, fault) for kind in ("remote", "postgres", "pooler") for fault in FAULTS)]


@pytest.fixture
def start(monkeypatch):
    """Opens the ledger as a guarded process does."""
    monkeypatch.setattr(client, "RESTART_SECONDS", 0)
    monkeypatch.setattr(client, "PROBE_SECONDS", 0.02)
    with ExitStack() as stack:

        def opened(patience=10):
            monkeypatch.setenv("TAILSTOP_PATIENCE_SECONDS", str(patience))
            ledger = stack.enter_context(closing(open_ledger(ConfigFile())))
            ledger.do(ForGuards())
            return ledger

        yield opened


@contextmanager
def locked(home):
    """As by a process that was suspended in a transaction."""
    with closing(sqlite3.connect(home / "ledger.sqlite")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def trouble(world, fault, home, monkeypatch):
    """A block in which the ledger has the fault, for the processes that `start` opens."""
    if fault == "locked":
        yield lambda: locked(home)
        return
    address = world.address or f"http://127.0.0.1:{world.server.server_port}"
    port = urlsplit(address).port
    with relay_to(port) as relay:

        @contextmanager
        def block():
            relay.fault = fault
            yield
            relay.fault = None

        name = "TAILSTOP_LEDGER" if world.address else "TAILSTOP_URL"
        monkeypatch.setenv(name, address.replace(str(port), str(relay.port)))
        yield block


def steps_charged(world):
    return sum(use.steps for use in world.do(BudgetUse()) if use.budget == "watch")


@pytest.mark.parametrize(("world", "fault"), CASES, indirect=["world"])
def test_a_process_that_starts_in_an_outage_is_bound_waits_once_and_is_charged(world, trouble, start, monkeypatch):
    world.configure(CONFIG)
    world.do(Kill("killed", run=run("killed")))
    earlier = start()
    assert world.call(run("killed"), ledger=earlier).refusal.killed
    earlier.close()

    with trouble(), monkeypatch.context() as patch:
        patch.setattr("tailstop.ledger.link.TIMEOUT_SECONDS", 0.1)
        ledger = start(patience=0.1)
        assert isinstance(world.call(run(), 1, ledger=ledger), Admitted)
        # An event loop may not wait, so these answers are given at once.
        for number in range(3):
            assert isinstance(ledger.do_nowait(Admit(run(), f"unheld{number}")), Admitted)
            ledger.do_nowait(Settle("run", f"unheld{number}", step(1)))
        assert ledger.do_nowait(Admit(run(), "fifth")).refusal.rule == "backstop"
        assert ledger.do_nowait(Admit(run("killed"), "call")).refusal.killed
        assert ledger.do(Admit(run("new", "capped"), "call", patient=False)).refusal.rule == "ledger-unreachable"

    eventually(lambda: steps_charged(world) == 4 and world.state().kill)
    assert isinstance(world.call(run("other", "capped"), ledger=ledger), Admitted)
    eventually(lambda: not ledger.link.outage.is_on)


def test_a_frozen_server_behind_open_connections_stalls_one_call(postgres, home, start, monkeypatch):
    monkeypatch.setenv("TAILSTOP_LEDGER", url := postgres.new_database())
    with closing(World(home, url)) as world:
        world.configure(CONFIG)
        ledger = start(patience=0.3)
        with postgres.frozen():
            assert isinstance(world.call(run(), ledger=ledger), Admitted)
            assert isinstance(ledger.do_nowait(Admit(run(), "second")), Admitted)
        eventually(lambda: steps_charged(world) >= 1)


def test_a_fault_of_ours_lifts_neither_a_collectors_budget_nor_a_kill(local, start):
    local.configure(CONFIG)
    ledger = start()
    ledger.do(Start(run("killed")))
    ledger.do(Kill("killed"))
    assert ledger.refusal_unchecked(run("new", "capped"), []).rule == "fault"
    assert start().refusal_unchecked(run("killed"), []).killed
    assert ledger.refusal_unchecked(run(), []) is None
    ledger.do(Resume("killed", "ana"))
    assert start().refusal_unchecked(run("killed"), []) is None


def leave_backlog(world, start, *run_ids):
    ledger = start(patience=0.01)
    with locked(world.folder):
        for run_id in run_ids:
            world.call(run(run_id), 1, ledger=ledger)
        ledger.close()


def test_a_collector_sends_what_an_ended_process_left(local, start):
    local.now_ns = time.time_ns()
    collector = local.process(collector=True)
    leave_backlog(local, start, "run")
    eventually(lambda: collector.do(Tick()) or local.state())


def test_a_real_collector_sends_what_was_left_under_its_own_url(home):
    with Collector(home, CONFIG) as collector:
        with closing(Backlog(collector.url, bytes)) as left:
            left.add(Settle("run", "call", step(1), unheld=Admit(run(), "call")))
        eventually(lambda: [use["steps"] for use in collector.get("budgets")["budgets"]] == [1])


def test_a_long_backlog_holds_up_no_call_without_a_ceiling(local, start, home):
    with closing(Backlog("local", bytes)) as left:
        for number in range(1000):
            left.add(Start(run(f"r{number}")))
    ledger = start(patience=0.001)
    assert isinstance(ledger.do_nowait(Admit(run(), "call")), Admitted)
    eventually(lambda: local.state("r999"))


def test_ctrl_c_ends_a_wait_for_a_frozen_postgres(postgres, home):
    with closing(World(home, postgres.new_database())) as world:
        world.call(run(max_usd=1))
        with postgres.frozen():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                world.admit(run(max_usd=1))
        assert isinstance(world.call(run(max_usd=1)), Admitted)


def test_a_record_that_always_fails_holds_up_no_other_and_is_erased_with_its_run(local, start, home):
    local.call(run("damaged"))
    leave_backlog(local, start, "damaged", "sound", "erased")
    with closing(sqlite3.connect(home / "ledger.sqlite")) as file, file:
        [(record,)] = file.execute("SELECT record FROM runs")
        file.execute("UPDATE runs SET record = x'00'")
    ledger = start()
    eventually(lambda: ledger.do(Erase(["erased"])))
    assert (local.state("sound").spent.steps, local.state("erased")) == (1, None)
    assert [path.suffix for path in home.glob("backlog/*/*")] == [".failed"]
    with closing(sqlite3.connect(home / "ledger.sqlite")) as file, file:
        file.execute("UPDATE runs SET record = ? WHERE record = x'00'", (record,))
    ledger.do(Erase(["damaged"]))
    assert (list(home.glob("backlog/*/*")), local.state("damaged")) == ([], None)


def test_a_batch_with_more_runs_than_postgres_has_locks_is_charged(postgres, home):
    with closing(World(home, postgres.new_database())) as world:
        world.configure("budgets: [{name: daily, per: user, max_usd: 5}]")
        world.do(Charge([Total(run(f"r{n}", labels={"user": f"u{n}"}), Amount(1, 1, 1), 0) for n in range(8192)]))
        assert len(world.do(BudgetUse(10_000))) == 8192


def test_a_wrong_database_is_an_error_and_no_outage(postgres, home, monkeypatch):
    monkeypatch.setenv("TAILSTOP_LEDGER", postgres.url("typo"))
    with pytest.raises(TailstopError, match="typo"):
        open_ledger(ConfigFile())


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("TAILSTOP_URL", "http://ana:hun@ter2@127.0.0.1:{}"),
        ("TAILSTOP_URL", "http://ana:hun/ter2@127.0.0.1:{}"),
        ("TAILSTOP_LEDGER", "postgresql://ana:hun@ter2@127.0.0.1:{}/x"),
        ("TAILSTOP_LEDGER", "postgresql://ana:hun/ter2@127.0.0.1:{}/x"),
    ],
)
def test_no_part_of_a_password_is_in_an_error(home, monkeypatch, name, address):
    monkeypatch.setenv(name, address.format(free_port()))
    with pytest.raises(TailstopError) as raised, closing(open_ledger()) as ledger:
        ledger.do(BudgetUse())
    assert "hun" not in str(raised.value)
    assert "ter2" not in str(raised.value)


def test_a_home_on_a_network_disk_is_refused_with_the_remedy(home, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "MOUNTS", mounts := tmp_path / "mounts")
    mounts.write_text(f"/dev/sda / ext4 rw 0 0\nfiler:/homes {tmp_path} nfs4 rw 0 0\n")
    with pytest.raises(TailstopError, match=r"network disk \(nfs4\).*TAILSTOP_HOME"):
        open_ledger()
    mounts.write_text(mounts.read_text() + f"/dev/sdb {home} xfs rw 0 0\n")
    open_ledger().close()


def test_no_checkpoint_runs_beside_a_writer(local, home, monkeypatch):
    monkeypatch.setattr(sqlite, "CHECKPOINT_AFTER_WRITES", 0)
    monkeypatch.setattr(sqlite, "PATIENCE_SECONDS", 0.01)
    before = (home / "ledger.sqlite").read_bytes()
    with locked(home), pytest.raises(LedgerUnreachable):
        local.configure(CONFIG)
    assert (home / "ledger.sqlite").read_bytes() == before
    local.configure(CONFIG)
    assert (home / "ledger.sqlite").read_bytes() != before
