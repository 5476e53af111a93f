import multiprocessing
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec import msgpack

from tailstop.core.tokens import SHARED
from tailstop.errors import TailstopError
from tailstop.ledger import (
    Admit,
    Admitted,
    BudgetUse,
    Changes,
    Check,
    ForGuards,
    GetRuns,
    Kill,
    LedgerUnreachable,
    NotAllowed,
    Publish,
    Rejected,
    Resume,
    Settle,
    Start,
    Wait,
    copy,
    open_ledger,
    serve,
)
from tailstop.ledger.transaction import Operation
from tests.ledger.world import World, fixed, run, step, usd
from tests.support.waiting import eventually, free_port

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_no_spending_is_lost_across_a_fork(world):
    context = multiprocessing.get_context("fork")
    started, closed = context.Event(), context.Event()

    def spend():
        world.ledger.do(Admit(run(), "child"))
        started.set()
        closed.wait()
        world.calls_that_pass(100, run(), 0.01)

    world.call(run(), 0.01)
    child = context.Process(target=spend)
    child.start()
    started.wait()
    world.ledger.close()
    closed.set()
    child.join()
    world.ledger = world.process()
    assert (child.exitcode, world.state().spent.nanos) == (0, usd(1.01))


def test_a_process_sees_at_its_next_call_what_others_have_changed(world):
    own = world.process("budgets: [{name: own, max_steps: 50}]")
    for ledger in [own, own, world.ledger] * 2:
        world.call(run(), 1, ledger=ledger)
    assert world.state().spent.nanos == usd(6)

    def stopped_by(run_id, change):
        assert world.calls_that_pass(3, run(run_id), ledger=own) == 3
        change()
        own.do(ForGuards())  # as a guard does when a call begins, which looks at the file
        return world.call(run(run_id), ledger=own).refusal.rule

    assert stopped_by("a", lambda: world.do(Kill("a"))) == "manual"
    assert stopped_by("b", lambda: world.configure("budgets: [{name: new, max_steps: 3}]")) == "new"
    world.configure("")
    file = next(world.folder.glob("own*.yaml"))
    assert stopped_by("c", lambda: file.write_text("budgets: [{name: edited, max_steps: 3}]")) == "edited"


def test_a_newer_or_damaged_file_is_refused_and_left_alone(home):
    open_ledger().close()
    file = home / "ledger.sqlite"
    assert file.stat().st_mode & 0o777 == 0o600
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute("UPDATE published SET format = 99")
    with pytest.raises(TailstopError, match="format 99"):
        open_ledger()
    file.write_bytes(b"something else" * 100)
    with pytest.raises(TailstopError, match="not a database"):
        open_ledger()
    assert file.read_bytes() == b"something else" * 100


def test_a_newer_postgres_ledger_is_refused(postgres, monkeypatch):
    monkeypatch.setenv("TAILSTOP_LEDGER", url := postgres.new_database())
    open_ledger().close()
    postgres.execute("UPDATE tailstop.published SET format = 99", url.rpartition("/")[2])
    with pytest.raises(TailstopError, match="format 99"):
        open_ledger()


@pytest.mark.parametrize("address", ["mysql://a:hunter2@127.0.0.1/x", "postgresql://a:hunter2@127.0.0.1:{}/x"])
def test_a_bad_address_is_reported_without_its_password(address, monkeypatch):
    monkeypatch.setenv("TAILSTOP_LEDGER", address.format(free_port()))
    with pytest.raises(TailstopError) as raised:
        open_ledger()
    assert "hunter2" not in str(raised.value)


def test_nested_runs_on_shared_budgets_never_deadlock_in_postgres(postgres, home):
    url = postgres.new_database()
    with closing(World(home, url)) as world:
        world.configure("budgets: [{name: a, per: team, max_usd: 99}, {name: b, per: user, max_usd: 99}]")

        def work(seed):
            choose = random.Random(seed).choice
            for _ in range(15):
                id = choose(["outer", "middle", "inner1", "inner2", f"lone{seed}"])
                parent = {"middle": "outer", "inner1": "middle", "inner2": "outer"}.get(id)
                world.call(run(id, labels={"team": choose("xy"), "user": choose("xy")}, parent_id=parent), 0.01)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(work, range(8)))
        assert (
            sum(world.state(id).spent.steps for id in ["outer", *(f"lone{n}" for n in range(8))] if world.state(id))
            > 100
        )
    assert postgres.execute("SELECT sum(deadlocks) FROM pg_stat_database") == [(0,)]


def test_an_agents_token_can_spend_and_stop_and_nothing_else(remote):
    remote.server.caller = SHARED["agent"]
    assert isinstance(remote.call(run()), Admitted)
    assert remote.do(Kill("run")).killed
    for operation in Resume("run", by="me"), GetRuns(["run"]), Changes(), BudgetUse():
        with pytest.raises(NotAllowed):
            remote.do(operation)
    with pytest.raises(NotAllowed):
        remote.configure("")
    open_to_agents = {kind.__name__ for kind in Operation.__subclasses__() if kind.for_agents}
    assert not open_to_agents & {Publish.__name__, "Erase", "Charge", "ReadPage", "WritePage", "SendTest"}


def test_an_agent_cannot_pay_itself_back(remote):
    remote.call(run(max_usd=1), 0.9)
    remote.call(run(), event=step(-5))
    with pytest.raises(TailstopError, match="input_nanos"):
        remote.admit(run(), fixed(-5))
    assert remote.state().spent.nanos == usd(0.9)


@pytest.mark.parametrize(
    "body", [b"", b"{}", msgpack.encode([{"type": "Nothing"}]), b"\x91" * 100_000, bytes(9 << 20)], ids=len
)
def test_a_malformed_request_gets_its_cause(local, body):
    assert "request" in msgpack.decode(serve(local.ledger, body, SHARED["agent"]))[1]


def test_without_its_ledger_a_call_under_a_ceiling_waits_and_then_is_refused(remote, monkeypatch):
    remote.configure("budgets: [{name: ticket, task: support, max_usd: 1}]")
    remote.call(run("earlier", "support"))
    remote.server.down = True
    waiting = [Admit(run(max_usd=1), "code"), Admit(run("next", "support"), "budget")]
    assert all(isinstance(remote.do(admit), Wait) for admit in waiting)
    monkeypatch.setattr("tailstop.ledger.client.RESTART_SECONDS", 0)
    assert (remote.do(waiting[0]).refusal.rule, remote.do(waiting[0]).refusal.killed) == ("ledger-unreachable", False)
    with pytest.raises(LedgerUnreachable):
        remote.state()
    remote.server.down = False
    assert isinstance(remote.do(waiting[1]), Admitted)


def test_without_its_ledger_other_calls_go_on_and_are_charged_later(remote):
    remote.admit(run(), fixed(2), "before")
    remote.call(run("killed"))
    remote.do(Kill("killed"))
    remote.do(Check("killed"))
    remote.server.down = True
    assert remote.do(Start(run())).refusal is None
    remote.do(Settle("run", "before", step(1)))
    assert remote.calls_that_pass(3, run(), 1) == 3
    assert isinstance(remote.call(run("killed")), Rejected)
    remote.server.down = False
    eventually(lambda: remote.state().spent.nanos == usd(4))
    assert (remote.state().spent.steps, remote.state().held.nanos) == (4, 0)


def test_copying_brings_spending_and_kills_and_can_be_repeated(local, postgres):
    config, blue = "budgets: [{name: team, per: team, every: day, max_usd: 50}]", {"team": "blue"}
    with closing(World(local.folder, postgres.new_database())) as fleet:
        for world in local, fleet:
            world.configure(config)
        fleet.call(run("native", labels=blue), 1)
        for n in range(210):
            local.call(run(f"r{n}", labels=blue, max_usd=1), 0.1)
        local.die_holding(run("r0", labels=blue), fixed(0.5), "open")
        for id in "r1", "r2":
            local.do(Kill(id))
        assert dict(copy(local.ledger, fleet.ledger)) == {"runs": 210, "accounts": 1, "memory": 2, "problems": 1}
        assert {state.id for state in fleet.do(Changes()).runs} == {"r1", "r2"}

        fleet.now_ns = local.now_ns = local.now_ns + 10**9
        fleet.do(Resume("r1", by="ana"))
        fleet.do(Kill("r3"))
        local.now_ns += 10**9
        local.call(run("r3", labels=blue), 0.5)
        for _ in range(2):
            list(copy(local.ledger, fleet.ledger))
        assert [use.cost_usd for use in fleet.do(BudgetUse())] == [1 + 21 + 0.5 + 0.5]
        assert [bool(fleet.state(id).kill) for id in ("r1", "r2", "r3")] == [False, True, True]
        assert [fleet.state(id).spent.nanos for id in ("r0", "r3")] == [usd(0.6)] * 2
        with pytest.raises(TailstopError, match="same ledger"):
            list(copy(fleet.ledger, fleet.ledger))
