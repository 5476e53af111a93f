"""Spans' attributes, which can be long, kept outside the tables: compressed together in frames, in a SQLite file.

A frame is filed under the `seq` of its first span. SQLite overwrites what is erased and reuses the space.
"""

import sqlite3
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from tailstop.errors import TailstopError
from tailstop_collector.store.tables import DetailFrame

FILE = "details.sqlite"
FRAMES_AT_ONCE = 32

_SET_UP = """
    PRAGMA page_size = 16384; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA secure_delete = ON;
    PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 33554432;
    CREATE TABLE IF NOT EXISTS frames (seq INTEGER PRIMARY KEY, spans INTEGER, size INTEGER, data BLOB);
"""


class Details:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._lock = threading.Lock()
        try:
            self._connection = sqlite3.connect(self._path, check_same_thread=False)
            self._connection.executescript(_SET_UP)
        except sqlite3.Error as error:
            raise TailstopError(f"cannot open {self._path}: {error}") from error

    def append(self, first_seq: int, frames: Sequence[DetailFrame]) -> None:
        with self._transaction():
            for frame in frames:
                self._put(first_seq, frame)
                first_seq += frame.spans

    def get_all(self, seqs: Sequence[int]) -> Iterator[bytes]:
        """`seqs` is sorted, so that each frame is unpacked once."""
        first, details = 0, list[bytes]()
        for seq in seqs:
            if seq >= first + len(details):
                with self._lock:
                    found = self._frame_holding(seq)
                first, details = (found[0], found[1].details()) if found else (seq, [b""])
            yield details[seq - first]

    def erase(self, seqs: Sequence[int]) -> None:
        """`seqs` is sorted. Small transactions keep the log small, since the disk may be nearly full."""
        done = 0
        while done < len(seqs):
            with self._transaction():
                for _ in range(FRAMES_AT_ONCE):
                    if done < len(seqs):
                        done = self._erase_in_frame(seqs, done)

    def drop_after(self, seq: int) -> None:
        """Frames are written before their spans, so a commit that failed leaves some behind."""
        with self._transaction():
            self._connection.execute("DELETE FROM frames WHERE seq > ?", [seq])

    def try_writing(self) -> None:
        with self._lock:
            self._connection.execute("PRAGMA user_version = 0")

    def purge(self) -> None:
        """Gives free pages back, a few at a time, and empties the log, which still holds what was erased."""
        free = True
        while free:
            with self._lock:
                self._connection.executescript("PRAGMA incremental_vacuum(1000); PRAGMA wal_checkpoint(TRUNCATE)")
                free = self._connection.execute("PRAGMA freelist_count").fetchone()[0]
            time.sleep(0.001)  # lets the writer have the lock

    def copy_to(self, folder: Path) -> None:
        with closing(sqlite3.connect(self._path)) as source:
            source.execute("VACUUM INTO ?", [str(folder / FILE)])

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._connection:
            yield

    def _erase_in_frame(self, seqs: Sequence[int], start: int) -> int:
        """Returns the place of the first of `seqs` beyond that frame."""
        if not (found := self._frame_holding(seqs[start])):
            return start + 1
        first, frame = found
        end = bisect_left(seqs, first + frame.spans, start)
        self._connection.execute("DELETE FROM frames WHERE seq = ?", [first])
        if end - start < frame.spans:
            details = frame.details()
            for seq in seqs[start:end]:
                details[seq - first] = b""
            if any(details):
                self._put(first, DetailFrame.of(details))
        return end

    def _put(self, seq: int, frame: DetailFrame) -> None:
        self._connection.execute("INSERT INTO frames VALUES (?, ?, ?, ?)", (seq, frame.spans, frame.size, frame.data))

    def _frame_holding(self, seq: int) -> tuple[int, DetailFrame] | None:
        sql = "SELECT seq, spans, size, data FROM frames WHERE seq <= ? ORDER BY seq DESC LIMIT 1"
        row = self._connection.execute(sql, [seq]).fetchone()
        return (row[0], DetailFrame(*row[1:])) if row and seq < row[0] + row[1] else None
