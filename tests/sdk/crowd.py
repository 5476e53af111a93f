"""64 workers in 4 processes on one $1 run. Each reply uses its whole output limit, and the provider keeps the bill."""

import os
import random
import subprocess
import sys

from tests.sdk.harness import ROOT
from tests.support.provider import Reply
from tests.support.waiting import eventually

PROCESSES = 4


def spend(provider, collector, *, remote=False, fork=False, victims=(), seed=0):
    """Each victim, a process's number or "collector", is killed once and started again."""
    provider.reset(lambda request: Reply(f"Answer {request.number}.", fill=True, delay=0.05))
    place = {"TAILSTOP_URL": collector.url, "TAILSTOP_HOME": str(collector.home / "elsewhere")}
    env = {**os.environ, **provider.environment, **(place if remote else {"TAILSTOP_HOME": str(collector.home)})}

    def start(forks=0):
        return subprocess.Popen([sys.executable, "-m", "tests.sdk.crowd_worker", str(forks)], cwd=ROOT, env=env)

    chance = random.Random(seed)
    processes = [start(PROCESSES - 1)] if fork else [start() for _ in range(PROCESSES)]
    try:
        moments = sorted(chance.uniform(0.05, 0.6) for _ in victims)
        for victim, dollars in zip(chance.sample(victims, len(victims)), moments, strict=True):
            eventually(lambda dollars=dollars: provider.bill_usd > dollars, seconds=120)
            if victim == "collector":
                collector.kill()
                collector.start()
            else:
                processes[victim].kill()
                processes[victim].wait()
                processes[victim] = start()
        assert not any(process.wait() for process in processes)
        if victims:
            calls = provider.calls
            processes.append(start())
            assert (processes[-1].wait(), provider.calls) == (0, calls), "a restart revived the run"
    finally:
        for process in processes:
            process.kill()
            process.wait()
