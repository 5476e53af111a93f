"""A write-ahead log of rows that are not yet in DuckDB, where a commit costs as much as a thousand rows.

They wait in a log until enough have gathered, or until anyone reads or changes the tables.
"""

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tailstop_collector.store.tables import Rows

FILE = "staged.log"
MAX_ROWS = 8192  # a reader may have to wait for so many
MAX_ENTRIES = 256

_HEADER = struct.Struct("<5Q")  # checksum, number, and the sizes of the three parts


class WriteAheadLog:
    """Entries are numbered, and DuckDB records the last that it holds, so that none is applied twice."""

    def __init__(self, folder: Path, applied: int, tables: Mapping[str, pa.Schema]) -> None:
        self._file = os.fdopen(os.open(folder / FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
        self._entries: list[Rows] = []
        self._rows = self._end = 0
        self.number = applied
        for number, parts, end in _entries_in(self._file.readall()):
            self._end = end
            if number > applied:
                self._keep(number, _rows_in(*parts, tables))
        if not self._entries:
            self.clear()

    def __bool__(self) -> bool:
        return bool(self._entries)

    @property
    def full(self) -> bool:
        return self._rows >= MAX_ROWS or len(self._entries) >= MAX_ENTRIES

    def add(self, rows: Rows) -> None:
        parts = rows.spans.serialize(), rows.runs.serialize(), struct.pack(f"<{len(rows.replaced)}q", *rows.replaced)
        body = b"".join(parts)
        entry = _HEADER.pack(xxhash.xxh3_64_intdigest(body), self.number + 1, *map(len, parts)) + body
        try:
            self._file.seek(self._end)
            unwritten = memoryview(entry)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            os.fsync(self._file.fileno())
        except OSError:
            self._file.truncate(self._end)
            raise
        self._end += len(entry)
        self._keep(self.number + 1, rows)

    def gathered(self) -> Rows:
        """All entries as one, less the rows of `runs` that a later entry replaces."""
        runs = pa.concat_batches([entry.runs for entry in self._entries])
        replaced = [revision for entry in self._entries for revision in entry.replaced]
        earlier = set(replaced).difference(runs["revision"].to_pylist())
        if len(earlier) < len(replaced):
            runs = runs.filter(pc.invert(pc.is_in(runs["revision"], pa.array(replaced, pa.int64()))))
        return Rows(pa.concat_batches([entry.spans for entry in self._entries]), runs, list(earlier))

    def clear(self) -> None:
        self._entries, self._rows, self._end = [], 0, 0
        self._file.truncate(0)

    def close(self) -> None:
        self._file.close()

    def _keep(self, number: int, rows: Rows) -> None:
        self._entries.append(rows)
        self._rows += len(rows.spans) + len(rows.runs)
        self.number = number


def _entries_in(log: bytes) -> Iterator[tuple[int, tuple[bytes, bytes, bytes], int]]:
    """Each with its number and the place where it ends. One that a crash cut short was never acknowledged."""
    end = 0
    while end + _HEADER.size <= len(log):
        checksum, number, spans, runs, replaced = _HEADER.unpack_from(log, end)
        body = log[end + _HEADER.size : end + _HEADER.size + spans + runs + replaced]
        if xxhash.xxh3_64_intdigest(body) != checksum:
            return
        end += _HEADER.size + len(body)
        yield number, (body[:spans], body[spans : spans + runs], body[spans + runs :]), end


def _rows_in(spans: bytes, runs: bytes, replaced: bytes, tables: Mapping[str, pa.Schema]) -> Rows:
    batches = pa.ipc.read_record_batch(spans, tables["spans"]), pa.ipc.read_record_batch(runs, tables["runs"])
    return Rows(*batches, list(struct.unpack(f"<{len(replaced) // 8}q", replaced)))
