"""One process owns a home's store."""

import os
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from tailstop.errors import TailstopError
from tailstop.home import local_address


class Owned(TailstopError):
    pass


def claim(folder: Path) -> BaseFileLock:
    """The operating system lifts the lock when its holder dies."""
    lock = FileLock(folder / "owner.lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise Owned(
            f"another collector ({_owner(folder)}) already owns {folder.parent}; "
            "use that one, stop it, or set another TAILSTOP_HOME"
        ) from None
    (folder / "owner.pid").write_text(str(os.getpid()))
    return lock


def _owner(folder: Path) -> str:
    pid_file = folder / "owner.pid"
    pid = pid_file.read_text() if pid_file.exists() else "unknown"
    address = local_address()
    return f"pid {pid}, at {address.url}" if address and str(address.pid) == pid else f"pid {pid}"
