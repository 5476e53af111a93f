"""Disk that is kept back, so that queries and `delete` have room when something else fills it."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

HELD_BYTES = 32 << 20
WORKING_BYTES = 16 << 20  # enough to apply the write-ahead log, or to erase runs


class DiskReserve:
    """A file with no name, which goes with the process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (it is held until `close`)
        self._held = 0
        self.refill()

    def free_bytes(self) -> int:
        """The reserve included."""
        with self._lock:
            return shutil.disk_usage(self._folder).free + self._held

    def refill(self) -> None:
        if self._held == HELD_BYTES or self.free_bytes() < HELD_BYTES + WORKING_BYTES:
            return
        with self._lock, suppress(OSError):
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, HELD_BYTES)
            else:
                os.pwrite(self._file.fileno(), bytes(HELD_BYTES), 0)
            self._held = HELD_BYTES

    def make_room(self) -> None:
        """Gives up only what is lacking, since whatever filled the disk may take that too."""
        with self._lock, suppress(OSError):
            if (lacking := WORKING_BYTES - shutil.disk_usage(self._folder).free) > 0:
                self._held = self._file.truncate(max(0, self._held - lacking))

    def close(self) -> None:
        self._file.close()
