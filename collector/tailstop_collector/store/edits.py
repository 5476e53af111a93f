"""Every change to the store. Only ingest's writer thread makes them."""

import shutil
import time
from collections.abc import Sequence

import pyarrow as pa
from msgspec import Struct

from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assign import Move
from tailstop_collector.store.details import Frame
from tailstop_collector.store.duck import DuckDB
from tailstop_collector.store.store import OF_RUNS, Store
from tailstop_collector.store.tables import Parameters, Rows, RunRow, placed, run_rows

RESERVE_BYTES = 64 << 20  # of disk, left for checkpoints, the ledger's kills and `delete`
SPAN_IN = "trace_id || span_id IN (SELECT unnest($spans))"


class Rehoming(Struct):
    move: Move
    first_seq: int
    copies: list[Record]  # spans that the target holds already


class Commit(Struct):
    """What one transaction writes."""

    first_seq: int = 0  # of `records`
    records: list[Record] = []
    rows: list[pa.RecordBatch] = []
    frames: list[Frame] = []
    moves: list[Rehoming] = []
    recounted: list[Record] = []  # stored spans whose `counted` may have changed
    recounted_from_seq: int = 0
    runs: list[RunRow] = []
    replaced: list[int] = []  # the revisions that `runs` succeed
    dropped: list[str] = []  # runs whose spans have all moved away
    ledger_cursor: int | None = None
    decisive: bool = False  # it must prevail over what another collector writes meanwhile


class Edits:
    def __init__(self, store: Store) -> None:
        assert isinstance(store.database, DuckDB)
        self._store, self._database = store, store.database
        self._drop_stray_details()
        # From the clock, so that numbers that were deleted are not given out again.
        self.next_seq = max(time.time_ns(), store.value("SELECT max(revision) FROM runs") + 1, self._last_stored() + 1)

    def take(self, count: int = 1) -> int:
        self.next_seq += count
        return self.next_seq - count

    def has_room(self) -> bool:
        return shutil.disk_usage(self._store.folder).free > RESERVE_BYTES

    def commit(self, commit: Commit) -> None:
        if commit.frames:
            self._store.details.append(commit.first_seq, commit.frames)
        rows = Rows(placed(commit.rows, commit.records, commit.first_seq), run_rows(commit.runs), commit.replaced)
        if not (commit.moves or commit.recounted or commit.dropped or commit.ledger_cursor is not None):
            self._database.append(rows)
            return
        with self._database.transaction():
            for rehoming in commit.moves:
                self._move(rehoming)
            self._recount(commit.recounted, commit.recounted_from_seq)
            if commit.dropped:
                self._drop_runs(commit.dropped)
            self._database.append(rows)
            if commit.ledger_cursor is not None:
                self._database.execute("UPDATE meta SET ledger_cursor = $cursor", {"cursor": commit.ledger_cursor})

    def set_status(self, status: str, where: str, params: Parameters) -> None:
        with self._database.transaction():
            self._database.execute(
                f"UPDATE runs SET status = $status WHERE {where}", {**(params or {}), "status": status}
            )

    def erase(self, ids: Sequence[str], first_seq: int, last_seq: int) -> int:
        """Removes these runs, or traces that are no runs, and returns the number of spans."""
        with self._database.transaction():
            self._drop_runs(ids)
            return self._erase_spans(OF_RUNS, {"ids": ids, "first_seq": first_seq, "last_seq": last_seq})

    def recover(self) -> None:
        """Raises while the store still cannot be written."""
        self._database.recover()
        self._drop_stray_details()
        self._store.details.try_writing()
        with self._database.transaction():
            self._database.execute("UPDATE meta SET recoveries = recoveries + 1")

    def _last_stored(self) -> int:
        return self._store.value("SELECT max(seq) FROM spans")

    def _drop_stray_details(self) -> None:
        self._store.details.drop_after(self._last_stored())

    def _drop_runs(self, ids: Sequence[str]) -> None:
        self._database.execute("DELETE FROM runs WHERE id IN (SELECT unnest($ids))", {"ids": ids})

    def _erase_spans(self, where: str, params: Parameters) -> int:
        """The text goes first: if this is cut short, the rows that lead to it are still there for another try."""
        seqs = self._store.query(f"SELECT seq FROM spans WHERE {where} ORDER BY seq", params)["seq"].to_pylist()
        self._store.details.erase(seqs)
        self._database.execute(f"DELETE FROM spans WHERE {where}", params)
        return len(seqs)

    def _move(self, rehoming: Rehoming) -> None:
        move, where = rehoming.move, "run_id = $source AND seq >= $first_seq"
        params = {"source": move.source, "first_seq": rehoming.first_seq}
        if rehoming.copies:
            self._erase_spans(f"{where} AND {SPAN_IN}", {**params, "spans": _keys(rehoming.copies)})
        self._database.execute(
            f"UPDATE spans SET run_id = $target WHERE {where} AND ($span_id = '' OR span_id = $span_id)",
            {**params, "target": move.target, "span_id": move.span_id},
        )

    def _recount(self, records: list[Record], first_seq: int) -> None:
        for counted in (True, False):
            if some := [record for record in records if record.counted is counted]:
                self._database.execute(
                    f"UPDATE spans SET counted = $counted WHERE {OF_RUNS} AND {SPAN_IN}",
                    {
                        "counted": counted,
                        "ids": list({record.run_id for record in some}),
                        "first_seq": first_seq,
                        "last_seq": self.next_seq,
                        "spans": _keys(some),
                    },
                )


def _keys(records: list[Record]) -> list[str]:
    return [record.trace_id + record.span_id for record in records]
