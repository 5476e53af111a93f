"""A process that outlives the supervisor just long enough to end its program and settle its run."""

import contextlib
import subprocess
import sys
from collections.abc import Iterable

from tailstop_cli.supervisor.tree import ProcessTree


class Reaper:
    def __init__(self, mark: str, scope: bytes) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __spec__.name, mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # whatever is sent to the supervisor's group misses it
        )
        self._told: set[int] = set()
        self._write(scope)

    def watch(self, pids: Iterable[int]) -> None:
        living = set(pids)
        for pid in living - self._told:
            self._write(b"%d" % pid)
        self._told = living

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _write(self, line: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line + b"\n")


def _keep_watch(mark: str) -> None:
    tree, scope = ProcessTree(mark), sys.stdin.buffer.readline()
    for line in sys.stdin.buffer:  # the pipe closes only when the supervisor has died
        tree.add(int(line))
    tree.end()

    # These are slow to import, and most reapers are dismissed before they get here.
    import msgspec

    from tailstop.guard.scope import Scope
    from tailstop.sdk.runs import RunEntry
    from tailstop.sdk.runtime import Runtime

    runtime, watched = Runtime(None, None), msgspec.json.decode(scope, type=Scope)
    entry = RunEntry(runtime.guard, watched.run)
    entry.scope = watched
    runtime.guard.driver.run(entry.end("the supervisor was killed", abandon_holds=True))
    runtime.flush()


if __name__ == "__main__":
    _keep_watch(sys.argv[1])
