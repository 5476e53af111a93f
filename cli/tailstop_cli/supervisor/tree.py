"""Finding and ending every process that a supervised program started."""

import contextlib
import time

import psutil

MARK_VARIABLE = "TAILSTOP_SUPERVISORS"
TERMINATE_SECONDS = 2.0


class ProcessTree:
    """A process belongs if it descends from the program, or inherited the mark, as one that has detached still has."""

    def __init__(self, mark: str) -> None:
        self.mark = mark
        self._known: set[psutil.Process] = set()

    def add(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._known.add(psutil.Process(pid))

    def follow(self) -> list[psutil.Process]:
        """The living members. Call it now and then: an orphan with an emptied environment is known only this way."""
        family: dict[int, list[psutil.Process]] = {}
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                family.setdefault(process.ppid(), []).append(process)
        members = [process for process in self._known if is_alive(process)]
        self._known = set(members)
        for member in members:
            children = [child for child in family.get(member.pid, []) if child not in self._known and is_alive(child)]
            self._known.update(children)
            members.extend(children)
        return members

    def end(self) -> None:
        self._signal("terminate")
        deadline = time.monotonic() + TERMINATE_SECONDS
        while self.follow() and time.monotonic() < deadline:
            time.sleep(0.03)
        while self._signal("kill") and time.monotonic() < deadline + TERMINATE_SECONDS:
            time.sleep(0.01)  # again, for those that were being forked

    def _signal(self, how: str) -> bool:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if self.mark in process.environ().get(MARK_VARIABLE, ""):
                    self._known.add(process)
        members = self.follow()
        for member in members:
            with contextlib.suppress(psutil.Error):
                getattr(member, how)()
        return bool(members)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
