"""A thread stays in the run that started it."""

from contextlib import suppress
from typing import Any

from tailstop.integrations import around
from tailstop.sdk import context
from tailstop.sdk.errors import KillSignal


def hook(threading: Any) -> None:
    @around(threading.Thread, "start")
    def start(original: Any, thread: Any) -> None:
        if frame := context.entered():
            work = thread.run

            def run_in_frame() -> None:
                del thread.run
                context.enter(frame)
                with suppress(KillSignal):  # the run's block learns of the kill from the ledger
                    work()

            thread.run = run_in_frame
        original(thread)
