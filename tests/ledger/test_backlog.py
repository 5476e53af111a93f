"""What a guard did during an outage reaches the ledger afterwards: all of it, once, and in order."""

import os
import signal

import pytest

from tailstop.ledger import Admit, BudgetUse, Check, End, Start, WouldBlock, serve
from tests.ledger import world as worlds
from tests.ledger.world import run, usd


def files(world):
    return list(world.folder.glob("backlog/*/*"))


def job(world, ledger, calls, run_id="run"):
    ledger.do(Start(run(run_id), "block"))
    for _ in range(calls):
        world.call(run(run_id), 0.001, ledger=ledger)
    ledger.do(End(run_id, "block"))


def test_a_long_outage_loses_nothing(remote):
    remote.configure("budgets: [{name: watch, per: all, max_usd: 3000, then: alert}]")
    remote.server.down = True
    for number in range(21):
        job(remote, remote.ledger, 480, f"run{number}")
    remote.server.down = False
    remote.ledger.flush(120)
    assert [use.steps for use in remote.do(BudgetUse())] == [10_080]
    assert files(remote) == []


def test_a_later_process_sends_what_a_killed_one_left_before_its_own_first_call(remote):
    remote.server.down = True
    if not (child := os.fork()):
        try:
            job(remote, remote.ledger, 5)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    [left] = files(remote)
    assert left.stat().st_mode & 0o777 == 0o600
    with left.open("ab") as file:
        file.write(b"\xff\0\0\0\0\0\0\0half a record")
    remote.server.down = False

    later = remote.process()
    with pytest.raises(WouldBlock):
        later.do_nowait(Check("run"))
    assert later.do(Admit(run(max_steps=5), "sixth")).refusal.ceiling
    assert remote.state().spent.nanos == usd(0.005)
    assert files(remote) == []


def test_an_outage_in_the_middle_of_the_sending_repeats_and_reorders_nothing(remote, monkeypatch):
    remote.server.down = True
    first = remote.process()
    job(remote, first, 80)
    first.close()
    served = []

    def fail_after_sixty(*request):
        served.append(request)
        remote.server.down = len(served) == 60
        return serve(*request)

    monkeypatch.setattr(worlds, "serve", fail_after_sixty)
    for _ in range(2):
        remote.server.down = False
        remote.process().do(Check("run"))
    assert remote.state().spent.steps == 80
    seconds = remote.state().seconds
    remote.pass_time(10)
    assert remote.state().seconds == seconds  # its End came after its Start


def test_records_are_applied_under_the_limits_of_the_process_that_made_them(remote):
    remote.server.down = True
    first = remote.process("budgets: [{name: mine, per: run, max_steps: 2, then: alert}]")
    job(remote, first, 4)
    first.close()
    remote.server.down = False
    remote.process("budgets: [{name: theirs, per: run, max_usd: 0.002}]").do(Check("other"))
    state = remote.state()
    assert ([flag.rule for flag in state.flags], state.kill) == (["mine"], None)


def test_the_file_of_a_living_process_is_left_to_it(remote):
    remote.server.down = True
    job(remote, remote.ledger, 3)
    remote.server.down = False
    remote.process().do(Check("run"))
    job(remote, remote.ledger, 3)
    remote.ledger.flush()
    assert remote.state().spent.steps == 6


def test_records_wait_in_memory_when_the_home_refuses_them(remote):
    (remote.folder / "backlog").write_text("not a folder")
    remote.server.down = True
    job(remote, remote.ledger, 3)
    remote.server.down = False
    remote.ledger.flush()
    assert remote.state().spent.steps == 3
