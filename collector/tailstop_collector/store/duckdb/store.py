"""The store in three files: DuckDB's tables, the write-ahead log in front of them, and spans' attributes in SQLite.

A commit writes the attributes first, so a stored span always has them. One collector owns the files, so what it has
cached is never out of date and its commits never conflict.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.state import Tracked
from tailstop_collector.store.base import (
    COST_COLUMNS,
    LAST_SEQ,
    OF_RUNS,
    Commit,
    Conflicts,
    MovedSpans,
    SessionRun,
    Store,
    StoredRun,
)
from tailstop_collector.store.duckdb import details, schema, wal
from tailstop_collector.store.duckdb.database import DuckDB
from tailstop_collector.store.duckdb.details import Details
from tailstop_collector.store.errors import Overloaded
from tailstop_collector.store.tables import Parameters, Rows, placed, records_in, run_rows, span_rows

RESERVE_BYTES = 64 << 20  # of disk, left for checkpoints, the ledger's kills and `delete`
RECENT_SPANS = 50_000  # replayed to a new router, which links spans that arrive apart
BLOOM_BITS = 27
SPAN_IN = "trace_id || span_id IN (SELECT unnest($spans))"


class BloomFilter:
    """A set in fixed memory. It can report a name that was never added, but never misses one that was."""

    def __init__(self) -> None:
        self._bytes = bytearray(1 << BLOOM_BITS - 3)

    def add(self, name: str) -> None:
        index, bits = self._place(name)
        self._bytes[index] |= bits

    def __contains__(self, name: str) -> bool:
        index, bits = self._place(name)
        return self._bytes[index] & bits == bits

    def _place(self, name: str) -> tuple[int, int]:
        code = hash(name)
        return (code >> 9) % len(self._bytes), 1 << (code & 7) | 1 << (code >> 3 & 7) | 1 << (code >> 6 & 7)


class DuckDBStore(Store):
    database: DuckDB

    def _open(self, opened: ExitStack) -> None:
        self.database = opened.enter_context(closing(DuckDB(self.folder, self.scratch, self.reserve.make_room)))
        self.details = opened.enter_context(closing(Details(self.folder)))
        self._drop_stray_details()
        # From the clock, so that numbers that were deleted are not given out again.
        self.next_seq = max(time.time_ns(), self.value("SELECT max(revision) FROM runs") + 1, self._last_stored() + 1)
        # The ids of stored runs and their sessions. With it a new run, the usual case, costs no query.
        self._names = BloomFilter()
        for sql in ("SELECT DISTINCT run_id FROM spans", "SELECT DISTINCT session FROM runs WHERE by_session"):
            with self.stream(sql) as batches:
                for batch in batches:
                    for name in batch[0].to_pylist():
                        self._names.add(name)

    def _lasting_files(self) -> list[Path]:
        return [*super()._lasting_files(), self.folder / details.FILE, self.folder / wal.FILE]

    def check_room(self) -> None:
        super().check_room()
        if not (path := self.folder / schema.FILE).exists():
            raise Overloaded(f"{path} was removed; restart the collector")
        if self.reserve.free_bytes() <= RESERVE_BYTES:
            raise Overloaded(f"the disk that holds {self.folder} is full")

    def may_hold(self, run_id: str) -> bool:
        return run_id in self._names

    def load(self, ids: Collection[str], cached: Mapping[str, Tracked]) -> dict[str, StoredRun]:
        missing = [id for id in ids if id not in cached]
        found = self._read_runs([id for id in missing if id in self._names])
        return {id: found.get(id) or StoredRun(self.next_seq) for id in missing}

    def conflicts(self, written: Mapping[str, Tracked], records: Sequence[Record]) -> Conflicts:
        return Conflicts()

    def routed_elsewhere(self, records: Sequence[Record]) -> tuple[dict[str, str], list[SessionRun]]:
        return {}, []

    def recent_records(self) -> list[Record]:
        newest = f"SELECT seq FROM spans ORDER BY seq DESC LIMIT {RECENT_SPANS}"
        first_seq = self.value(f"SELECT min(seq) FROM ({newest}) AS newest")
        return records_in(
            self.query("SELECT run_id, record FROM spans WHERE seq >= $seq ORDER BY seq", {"seq": first_seq})
        )

    def runs_of_session(self, session: str) -> list[SessionRun]:
        return self._session_runs([session]) if session in self._names else []

    def commit(self, commit: Commit) -> None:
        for name in _names_in(commit):  # first, since a commit that fails may be on disk after all
            self._names.add(name)
        if commit.frames:
            self.details.append(commit.first_seq, commit.frames)
        rows = Rows(placed(commit.rows, commit.records, commit.first_seq), run_rows(commit.runs), commit.replaced)
        changes_spans = commit.moves or commit.recounted or commit.repriced
        if not (changes_spans or commit.dropped or commit.ledger_cursor is not None):
            self.database.append(rows)
            return
        with self.database.transaction():
            for moved in commit.moves:
                self._move(moved)
            self._recount(commit.recounted, commit.recounted_from_seq)
            if commit.repriced:
                self._reprice(commit.repriced, commit.recounted_from_seq)
            if commit.dropped:
                self._drop_runs(commit.dropped)
            self.database.append(rows)
            if commit.ledger_cursor is not None:
                self.database.execute("UPDATE meta SET ledger_cursor = $cursor", {"cursor": commit.ledger_cursor})

    def set_status(self, status: str, where: str, params: Parameters) -> None:
        with self.database.transaction():
            self.database.execute(
                f"UPDATE runs SET status = $status WHERE {where}", {**(params or {}), "status": status}
            )

    def erase(self, ids: Sequence[str], first_seq: int) -> int:
        with self.database.transaction():
            self._drop_runs(ids)
            return self._erase_spans(OF_RUNS, {"ids": ids, "first_seq": first_seq, "last_seq": self.next_seq})

    def recover(self) -> None:
        self.database.recover()
        self._drop_stray_details()
        self.details.try_writing()
        with self.database.transaction():
            self.database.execute("UPDATE meta SET recoveries = recoveries + 1")

    def purge(self) -> None:
        self.details.purge()
        self.database.purge()

    def copy_to(self, folder: Path) -> None:
        self.database.copy_to(folder)
        self.details.copy_to(folder)

    def attributes_of(self, run_id: str, seqs: Sequence[int]) -> dict[int, bytes]:
        return dict(zip(seqs, self.details.get_all(seqs), strict=True))

    def _read_runs(self, ids: list[str]) -> dict[str, StoredRun]:
        if not ids:
            return {}
        rows = self.rows_of(ids, "id, first_seq, revision, heard_ns, memo").to_pylist()
        runs = {row.pop("id"): StoredRun(**row) for row in rows}
        rowless = self.first_seqs([id for id in ids if id not in runs])
        runs |= {id: StoredRun(first_seq) for id, first_seq in rowless.items()}
        if runs:
            first_seq = min(run.first_seq for run in runs.values())
            last_seq = max(run.revision or LAST_SEQ for run in runs.values())
            for id, records in self.records(list(runs), first_seq, last_seq).items():
                runs[id].records = records
        return runs

    def _last_stored(self) -> int:
        return self.value("SELECT max(seq) FROM spans")

    def _drop_stray_details(self) -> None:
        self.details.drop_after(self._last_stored())

    def _drop_runs(self, ids: Sequence[str]) -> None:
        self.database.execute("DELETE FROM runs WHERE id IN (SELECT unnest($ids))", {"ids": ids})

    def _erase_spans(self, where: str, params: Parameters) -> int:
        """The text goes first: if this is cut short, the rows that lead to it are still there for another try."""
        seqs = self.query(f"SELECT seq FROM spans WHERE {where} ORDER BY seq", params)["seq"].to_pylist()
        self.details.erase(seqs)
        self.database.execute(f"DELETE FROM spans WHERE {where}", params)
        return len(seqs)

    def _move(self, moved: MovedSpans) -> None:
        move, where = moved.move, "run_id = $source AND seq >= $first_seq"
        params = {"source": move.source, "first_seq": moved.first_seq}
        if moved.copies:
            self._erase_spans(f"{where} AND {SPAN_IN}", {**params, "spans": _keys(moved.copies)})
        self.database.execute(
            f"UPDATE spans SET run_id = $target WHERE {where} AND ($span_id = '' OR span_id = $span_id)",
            {**params, "target": move.target, "span_id": move.span_id},
        )

    def _reprice(self, records: list[Record], first_seq: int) -> None:
        columns = span_rows(records, 0).select(["run_id", "trace_id", "span_id", *COST_COLUMNS]).to_pydict()
        self.database.execute(
            f"""UPDATE spans SET {", ".join(f"{name} = new.{name}" for name in COST_COLUMNS)}
            FROM (SELECT {", ".join(f"unnest(${name}) AS {name}" for name in columns)}) AS new
            WHERE spans.seq >= $first_seq AND spans.run_id = new.run_id
                AND spans.trace_id = new.trace_id AND spans.span_id = new.span_id""",
            {**columns, "first_seq": first_seq},
        )

    def _recount(self, records: list[Record], first_seq: int) -> None:
        for counted in (True, False):
            if some := [record for record in records if record.counted is counted]:
                self.database.execute(
                    f"UPDATE spans SET counted = $counted WHERE {OF_RUNS} AND {SPAN_IN}",
                    {
                        "counted": counted,
                        "ids": list({record.run_id for record in some}),
                        "first_seq": first_seq,
                        "last_seq": self.next_seq,
                        "spans": _keys(some),
                    },
                )


def _names_in(commit: Commit) -> set[str]:
    return {
        *(record.run_id for record in commit.records),
        *(moved.move.target for moved in commit.moves),
        *(row.run.session for row in commit.runs if row.bookkeeping.by_session and row.run.session),
    }


def _keys(records: list[Record]) -> list[str]:
    return [record.trace_id + record.span_id for record in records]
