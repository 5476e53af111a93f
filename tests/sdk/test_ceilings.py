"""64 workers in 4 processes on one $1 run. Each reply uses its whole output limit, and the provider keeps the bill."""

import os
import random
import subprocess
import sys

import pytest

from tests.sdk.harness import ROOT
from tests.support.collector import Collector
from tests.support.provider import Reply
from tests.support.waiting import eventually


@pytest.fixture
def crowd(provider, home):
    provider.script = lambda request: Reply(f"Answer {request.number}.", fill=True, delay=0.05)
    started = []

    def start(forks=0, **env):
        command = [sys.executable, "-m", "tests.sdk.crowd", str(forks)]
        started.append(subprocess.Popen(command, cwd=ROOT, env={**os.environ, **env}))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def remote(collector, tmp_path):
    return {"TAILSTOP_URL": collector.url, "TAILSTOP_HOME": str(tmp_path / "another machine")}


def test_processes_that_share_the_file(crowd, provider, home):
    assert [process.wait() for process in [crowd() for _ in range(4)]] == [0] * 4
    assert 0.90 <= provider.bill_usd <= 1.00
    assert provider.most_in_flight > 1
    with Collector(home) as later:
        run = eventually(lambda: (run := later.get("runs/crowd")) and run["steps"] == provider.calls and run)
    assert (run["status"], run["cost_usd"]) == ("killed", pytest.approx(provider.bill_usd))


def test_forked_processes(crowd, provider):
    assert crowd(forks=3).wait() == 0
    assert 0.90 <= provider.bill_usd <= 1.00


def test_a_remote_ledger(crowd, provider, remote, collector):
    assert crowd(forks=3, **remote).wait() == 0
    assert 0.90 <= provider.bill_usd <= 1.00
    eventually(lambda: (collector.get("runs/crowd") or {}).get("steps") == provider.calls)


@pytest.mark.parametrize("ledger", ["file", "remote"])
def test_workers_and_the_collector_are_killed_at_random(ledger, crowd, provider, remote, collector):
    chance, env = random.Random(5), remote if ledger == "remote" else {}
    processes = [crowd(**env) for _ in range(4)]
    for victim, spent in zip(
        chance.sample([0, 1, None], 3), sorted(chance.uniform(0.05, 0.6) for _ in range(3)), strict=True
    ):
        eventually(lambda spent=spent: provider.bill_usd > spent, seconds=90)
        if victim is None:
            collector.kill()
            collector.start()
        else:
            processes[victim].kill()
            processes[victim] = crowd(**env)
    assert [process.wait() for process in processes] == [0] * 4
    calls = provider.calls
    assert crowd(**env).wait() == 0
    assert provider.calls == calls
    assert 0.6 <= provider.bill_usd <= 1.00
