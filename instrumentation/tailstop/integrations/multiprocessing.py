"""A process stays in the run that started it, and a pool's job in its submitter's, by any start method."""

import sys
from typing import Any

from tailstop.integrations import around
from tailstop.sdk.errors import KILLED_EXIT_STATUS, KillSignal, RunKilled
from tailstop.sdk.jobs import Job


def hook(module: Any) -> None:
    if module.__name__ == "multiprocessing.process":
        around(module.BaseProcess, "start")(_start)
    else:
        for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
            around(module.Pool, method)(_submit)


class ProcessJob(Job):
    def stopped(self, stop: KillSignal) -> None:
        sys.exit(KILLED_EXIT_STATUS)


class PoolJob(Job):
    def stopped(self, stop: KillSignal) -> None:
        raise RunKilled(stop.refusal) from None  # a BaseException would end the worker and hang the pool


def _start(original: Any, process: Any) -> None:
    process.run = ProcessJob(process.run)
    try:
        original(process)
    finally:
        del process.run


def _submit(original: Any, pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    return original(pool, PoolJob(func), *args, **kwargs)
