"""A job in a pool belongs to its submitter's run, whichever run started the worker."""

from typing import Any

from tailstop.integrations import around
from tailstop.sdk import context
from tailstop.sdk.jobs import Job


def hook(module: Any) -> None:
    executor = getattr(module, "ThreadPoolExecutor", None) or module.ProcessPoolExecutor

    @around(executor, "submit")
    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = Job(function)
        with context.inside(None):  # the workers that this starts outlive the run
            return original(pool, job, *args, **kwargs)
