"""Spans' attributes, which can be long, kept outside the tables: compressed together in frames, in a SQLite file.

A frame is filed under the `seq` of its first span. SQLite overwrites what is erased and reuses the space.
"""

import sqlite3
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import pyarrow as pa
from msgspec import Struct

FILE = "details.sqlite"
FRAME_BYTES = 1 << 20  # unpacked; reading one span costs a whole frame

_codec = pa.Codec("zstd", 1)
_parse = msgspec.msgpack.Decoder(list[bytes]).decode


class Frame(Struct, gc=False):
    spans: int
    size: int  # unpacked
    data: bytes

    @classmethod
    def of(cls, details: Sequence[bytes]) -> "Frame":
        plain = msgspec.msgpack.encode(details)
        return cls(len(details), len(plain), _codec.compress(plain, asbytes=True))

    def details(self) -> list[bytes]:
        return _parse(_codec.decompress(self.data, self.size))


def frames_of(details: Sequence[bytes]) -> list[Frame]:
    frames, first, size = [], 0, 0
    for end, length in enumerate(map(len, details), 1):
        size += length
        if size >= FRAME_BYTES or end == len(details):
            frames.append(Frame.of(details[first:end]))
            first, size = end, 0
    return frames


class Details:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(self._path, check_same_thread=False)
        self._connection.executescript("""
            PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;
            CREATE TABLE IF NOT EXISTS frames (seq INTEGER PRIMARY KEY, spans INTEGER, size INTEGER, data BLOB);
        """)

    def append(self, first_seq: int, frames: Sequence[Frame]) -> None:
        with self._transaction():
            for frame in frames:
                self._put(first_seq, frame)
                first_seq += frame.spans

    def get(self, seq: int) -> bytes:
        """Empty when it has been erased."""
        with self._lock:
            found = self._frame_holding(seq)
        return found[1].details()[seq - found[0]] if found else b""

    def erase(self, seqs: Sequence[int]) -> None:
        """`seqs` is sorted."""
        done = 0
        with self._transaction():
            while done < len(seqs):
                if not (found := self._frame_holding(seqs[done])):
                    done += 1
                    continue
                first, frame = found
                end = bisect_left(seqs, first + frame.spans, done)
                details = frame.details()
                for seq in seqs[done:end]:
                    details[seq - first] = b""
                self._connection.execute("DELETE FROM frames WHERE seq = ?", [first])
                if any(details):
                    self._put(first, Frame.of(details))
                done = end

    def drop_after(self, seq: int) -> None:
        """Frames are written before their spans, so a commit that failed leaves some behind."""
        with self._transaction():
            self._connection.execute("DELETE FROM frames WHERE seq > ?", [seq])

    def try_writing(self) -> None:
        with self._lock:
            self._connection.execute("PRAGMA user_version = 0")

    def purge(self) -> None:
        """The write-ahead log still holds what was erased."""
        with self._lock:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def copy_to(self, folder: Path) -> None:
        with closing(sqlite3.connect(self._path)) as source:
            source.execute("VACUUM INTO ?", [str(folder / FILE)])

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._connection:
            yield

    def _put(self, seq: int, frame: Frame) -> None:
        self._connection.execute("INSERT INTO frames VALUES (?, ?, ?, ?)", (seq, frame.spans, frame.size, frame.data))

    def _frame_holding(self, seq: int) -> tuple[int, Frame] | None:
        sql = "SELECT seq, spans, size, data FROM frames WHERE seq <= ? ORDER BY seq DESC LIMIT 1"
        row = self._connection.execute(sql, [seq]).fetchone()
        return (row[0], Frame(*row[1:])) if row and seq < row[0] + row[1] else None
