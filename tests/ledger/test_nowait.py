"""`do_nowait` does what `do` does, or raises and changes nothing."""

import sqlite3
import threading
from contextlib import closing

import pytest

from tailstop.core.policies import ToolPolicy
from tailstop.ledger import Admit, Admitted, Attempt, Check, Claim, Erase, Settle, WouldBlock, Writes
from tests.ledger.world import fixed, run, step, usd


def test_only_a_local_ledger_answers_at_once(world):
    admit = Admit(run(), "call", fixed(1))
    if world.ledger.local:
        assert isinstance(world.ledger.do_nowait(admit), Admitted)
    else:
        with pytest.raises(WouldBlock):
            world.ledger.do_nowait(admit)
        assert world.state() is None


def test_a_locked_file_is_not_waited_for_and_is_no_outage(local):
    local.admit(run(), fixed(1), "call")
    settle = Settle("run", "call", step(0.5))
    with closing(sqlite3.connect(local.ledger.backend.database.path)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(WouldBlock):
            local.ledger.do_nowait(settle)
        assert local.ledger.do_nowait(Check("run")).spent.nanos == 0
    local.ledger.do_nowait(settle)
    assert local.do(Check("run")).spent.nanos == usd(0.5)


def test_another_threads_transaction_is_not_waited_for(local):
    local.call(run(), 1)
    inside, leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=local.ledger.backend.transact, args=(lambda _: (inside.set(), leave.wait()), True))
    thread.start()
    inside.wait()
    try:
        for operation in (Admit(run(), "call"), Check("run")):
            with pytest.raises(WouldBlock):
                local.ledger.do_nowait(operation)
    finally:
        leave.set()
        thread.join()


def test_what_must_reach_the_disk_is_left_undone(local):
    local.call(run(), 1)
    claim = Claim(run(), "sdk", "op", Attempt("a", ("host", 1, 0.0)), "pay", ToolPolicy(writes=True))
    for operation in (claim, Erase(["run"])):
        with pytest.raises(WouldBlock):
            local.ledger.do_nowait(operation)
    assert local.do(Writes("run")) == []
    assert local.state()


def test_an_outage_is_answered_from_memory(remote):
    remote.server.down = True
    remote.admit(run())
    assert isinstance(remote.ledger.do_nowait(Admit(run(), "call")), Admitted)
    with pytest.raises(WouldBlock):
        remote.ledger.do_nowait(Admit(run(max_usd=1), "capped"))


def test_a_checkpoint_is_left_to_a_caller_that_can_wait(local):
    blocked = 0
    for number in range(600):
        for operation in (Admit(run(), f"call{number}"), Settle("run", f"call{number}", step(0.001))):
            try:
                local.ledger.do_nowait(operation)
            except WouldBlock:
                blocked += 1
                local.do(operation)
    assert 1 <= blocked < 10
    assert local.state().spent.nanos == usd(0.6)
