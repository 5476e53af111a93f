"""The one interface to a store. DuckDB and ClickHouse are behind it, and no caller knows which.

Any thread may read, in DuckDB's SQL with `$name` parameters. In each collector only the writer thread changes the
store: it calls `load`, works out a `Commit`, calls `commit`, and then asks for `conflicts` with other collectors.
Each span and each version of a run's row has a number from one growing counter, called `seq` and `revision`.
"""

import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
import pyarrow as pa
from msgspec import Struct

from tailstop.core.runs import RunSummary, SpanDetail, TrajectoryEntry
from tailstop_collector.normalize.reading import texts
from tailstop_collector.normalize.record import Record
from tailstop_collector.otlp.spans import EVENTS, STATUS_MESSAGE
from tailstop_collector.runs.assign import Reassignment
from tailstop_collector.runs.state import RunRow, Tracked
from tailstop_collector.store import trajectory
from tailstop_collector.store.errors import Overloaded
from tailstop_collector.store.owner import claim
from tailstop_collector.store.reserve import DiskReserve
from tailstop_collector.store.tables import RUN_COLUMNS, DetailFrame, Parameters, key_of, records_in, runs_in

FOLDER = "store"
LAST_SEQ = 2**63 - 1
SPANS_AT_ONCE = 30_000  # when many runs are read in turn
OF_RUN = "run_id = $run_id AND seq BETWEEN $first_seq AND $last_seq"
OF_RUNS = "run_id IN (SELECT unnest($ids)) AND seq BETWEEN $first_seq AND $last_seq"
COST_COLUMNS = ("cost_nanos", "estimated", "record")  # those of a span that a new price changes
_SEQ_RANGE = "first_seq, CASE WHEN last_seq > 0 THEN last_seq ELSE revision END AS last_seq"


class MovedSpans(Struct):
    move: Reassignment
    first_seq: int
    copies: list[Record]  # spans that the target holds already


class Commit(Struct):
    """What one transaction writes."""

    first_seq: int = 0  # of `records`
    records: list[Record] = []
    rows: list[pa.RecordBatch] = []
    frames: list[DetailFrame] = []
    moves: list[MovedSpans] = []
    recounted: list[Record] = []  # stored spans whose `counted` may have changed
    recounted_from_seq: int = 0
    repriced: list[Record] = []  # stored spans whose cost has changed, also from `recounted_from_seq` on
    runs: list[RunRow] = []
    replaced: list[int] = []  # the revisions that `runs` succeed
    dropped: list[str] = []  # runs whose spans have all moved away
    ledger_cursor: int | None = None
    decisive: bool = False  # it must prevail over what another collector writes meanwhile


class StoredRun(Struct):
    """What the store has under one id. `revision` is 0 when that has no row."""

    first_seq: int
    revision: int = 0
    heard_ns: int = 0
    memo: bytes = b""
    records: list[Record] = []
    row_is_stale: bool = False  # the row was worked out from other spans than these


class SessionRun(NamedTuple):
    session: str
    id: str
    start_ns: int
    end_ns: int


class Conflicts(Struct):
    """What must be written again because another collector wrote at the same time."""

    moves: list[Reassignment] = []
    stale_runs: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.moves or self.stale_runs)


class SqlReader(Protocol):
    def query(self, sql: str, parameters: Parameters = None) -> pa.Table: ...
    def stream(self, sql: str, parameters: Parameters = None) -> AbstractContextManager[pa.RecordBatchReader]: ...
    def ask(self, sql: str, seconds: float) -> AbstractContextManager[pa.RecordBatchReader]: ...


class Store(ABC):
    database: SqlReader
    next_seq: int
    scan_rest = 0  # a periodic scan of all runs pauses this many times as long as it took

    def __init__(self, home: Path) -> None:
        self.folder = home / FOLDER
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as opened:
            opened.callback(claim(self.folder).release)
            self.scratch = self.folder / "scratch"  # on the store's disk, and emptied at each start
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            self.reserve = opened.enter_context(closing(DiskReserve(self.scratch)))
            self._open(opened)
            self._files = {path: path.stat().st_ino for path in self._lasting_files()}
            self.close = opened.pop_all().close

    @abstractmethod
    def _open(self, opened: ExitStack) -> None:
        """Sets `database` and `next_seq`."""

    def _lasting_files(self) -> list[Path]:
        """Those that are never replaced while the store is open."""
        return [self.folder / "owner.lock"]

    # For the writer thread.

    def take_seqs(self, count: int = 1) -> int:
        """Reserves so many numbers, and returns the first."""
        self.next_seq += count
        return self.next_seq - count

    def gather_seconds(self) -> float:
        """The least time from one commit of spans to the next."""
        return 0

    @abstractmethod
    def may_hold(self, run_id: str) -> bool:
        """False only if it surely has no span under this id. It costs no query."""

    @abstractmethod
    def load(self, ids: Collection[str], cached: Mapping[str, Tracked]) -> dict[str, StoredRun]:
        """An entry for each id, except where `cached` is up to date. The next commit builds on these."""

    @abstractmethod
    def commit(self, commit: Commit) -> None:
        """On disk, and seen by queries, when it returns."""

    @abstractmethod
    def conflicts(self, written: Mapping[str, Tracked], records: Sequence[Record]) -> Conflicts:
        """Asked after each commit, with its runs and the spans that arrived."""

    @abstractmethod
    def routed_elsewhere(self, records: Sequence[Record]) -> tuple[dict[str, str], list[SessionRun]]:
        """The runs that other collectors may have given these spans' traces, and their sessions."""

    @abstractmethod
    def recent_records(self) -> list[Record]:
        """What a new router must be told, beyond `routed_elsewhere`. Oldest first."""

    @abstractmethod
    def runs_of_session(self, session: str) -> list[SessionRun]:
        """For a session that the router has not heard of, neither in a span nor by `routed_elsewhere`."""

    @abstractmethod
    def set_status(self, status: str, where: str, params: Parameters) -> None: ...

    @abstractmethod
    def erase(self, ids: Sequence[str], first_seq: int) -> int:
        """Removes these runs, or traces that are no runs, and returns the number of spans."""

    @abstractmethod
    def recover(self) -> None:
        """After one of STORE_FAULTS. Raises while the store still cannot be written."""

    # For any thread.

    def check_room(self) -> None:
        """Raises Overloaded when no more spans should be stored. What is written to a removed file would be lost."""
        for path, inode in self._files.items():
            if not path.exists() or path.stat().st_ino != inode:
                raise Overloaded(f"{path} was removed or replaced; restart the collector")
        self.reserve.refill()

    @abstractmethod
    def purge(self) -> None:
        """Leaves no trace in the files of what was erased, and gives its space back."""

    @abstractmethod
    def copy_to(self, folder: Path) -> None:
        """A consistent copy, made while writing goes on."""

    @abstractmethod
    def attributes_of(self, run_id: str, seqs: Sequence[int]) -> dict[int, bytes]:
        """As JSON, by `seq`, which is sorted. Those that have been erased are empty or missing."""

    def stream(self, sql: str, params: Parameters = None) -> AbstractContextManager[pa.RecordBatchReader]:
        return self.database.stream(sql, params)

    def ask(self, sql: str, seconds: float) -> AbstractContextManager[pa.RecordBatchReader]:
        """`stream` for a user's SQL, which may read the tables and nothing else."""
        return self.database.ask(sql, seconds)

    def query(self, sql: str, params: Parameters = None) -> pa.Table:
        return self.database.query(sql, params)

    def value(self, sql: str, params: Parameters = None) -> int:
        """The one number that a query gives; 0 for NULL."""
        return int(self.query(sql, params)[0][0].as_py() or 0)

    def stored_span_ids(self, ids: Sequence[str]) -> set[str]:
        """Those of the ids that a span in any trace has. This reads the whole column."""
        found = self.query("SELECT span_id FROM spans WHERE span_id IN (SELECT unnest($ids))", {"ids": list(ids)})
        return set(found["span_id"].to_pylist())

    def guarded_steps_like(self, steps: Sequence[Record]) -> list[Record]:
        """The guards' steps that may be the same calls as these, however long ago they were stored."""
        sql = """SELECT run_id, record FROM spans WHERE guard <> '' AND kind = 'step'
            AND end_ns >= $first_ns AND start_ns <= $last_ns AND input_tokens IN (SELECT unnest($counts))"""
        times = {"first_ns": min(step.start_ns for step in steps), "last_ns": max(step.end_ns for step in steps)}
        return records_in(self.query(sql, times | {"counts": [step.input_tokens for step in steps]}))

    def count(self, where: str = "true", params: Parameters = None) -> int:
        return self.value(f"SELECT count(*) FROM runs WHERE {where}", params)

    def runs(
        self,
        where: str = "true",
        params: Parameters = None,
        order: str = "started_at DESC",
        limit: int = 100,
        offset: int = 0,
    ) -> list[RunSummary]:
        sql = f"SELECT {RUN_COLUMNS} FROM runs WHERE {where} ORDER BY {order}, id_key LIMIT {limit:d} OFFSET {offset:d}"
        return runs_in(self.query(sql, params))

    def run(self, run_id: str) -> RunSummary | None:
        found = runs_in(self.rows_of([run_id], RUN_COLUMNS))
        return found[0] if found else None

    def runs_of_trace(self, trace_id: str) -> list[str]:
        """The ids of the runs that have a span of this trace, earliest first. This reads the whole column."""
        sql = "SELECT run_id FROM spans WHERE trace_id = $trace_id GROUP BY run_id ORDER BY min(start_ns) LIMIT 100"
        ids: list[str] = self.query(sql, {"trace_id": trace_id})["run_id"].to_pylist()
        return ids

    def rows_of(self, ids: Sequence[str], columns: str) -> pa.Table:
        """These runs' rows. `columns` includes `id`."""
        keys = list(map(key_of, ids))
        # By way of `revision`, in whose order the rows lie, so that only a few of them are unpacked.
        many = "revision IN (SELECT revision FROM runs WHERE id_key IN (SELECT unnest($key)))"
        where, key = ("id_key = $key", keys[0]) if len(keys) == 1 else (many, keys)
        rows = self.query(f"SELECT {columns} FROM runs WHERE {where}", {"key": key})
        wanted = set(ids)  # two ids can share a key
        return rows.filter(pa.array([id in wanted for id in rows["id"].to_pylist()], pa.bool_()))

    def trajectory(self, run_id: str, limit: int = 100, offset: int = 0) -> list[TrajectoryEntry]:
        spans = f"SELECT * FROM spans WHERE {OF_RUN} ORDER BY {trajectory.ORDER} LIMIT {offset + limit:d}"
        sql = f"SELECT * FROM ({trajectory.entries(spans)}) AS entries WHERE position >= {offset:d} ORDER BY position"
        return msgspec.convert(self.query(sql, self.place(run_id)).to_pylist(), list[TrajectoryEntry])

    def spans_at(self, place: Parameters) -> pa.Table:
        """The `run_id`, `seq` and `record` of one run's spans."""
        return self.query(f"SELECT run_id, seq, record FROM spans WHERE {OF_RUN}", place)

    def span(self, run_id: str, span_id: str) -> SpanDetail | None:
        sql = f"SELECT run_id, seq, record FROM spans WHERE {OF_RUN} AND span_id = $span_id LIMIT 1"
        rows = self.query(sql, {**self.place(run_id), "span_id": span_id})
        if not rows:
            return None
        [record] = records_in(rows)
        seq = rows["seq"][0].as_py()
        attributes = msgspec.json.decode(self.attributes_of(run_id, [seq]).get(seq) or b"{}")
        given, got = texts(attributes)
        return SpanDetail(
            span_id=span_id,
            name=record.name,
            input=given,
            output=got,
            events=attributes.pop(EVENTS, []),
            status_message=attributes.pop(STATUS_MESSAGE, ""),
            attributes=attributes,
            resource=msgspec.json.decode(record.resource or "{}"),
        )

    def portions(
        self, where: str, params: Parameters = None, spans: int = SPANS_AT_ONCE
    ) -> Iterator[tuple[list[str], int, int]]:
        """The runs' ids a few at a time, with the range of `seq` in which their spans lie."""
        rows = self.query(f"SELECT id, spans, {_SEQ_RANGE} FROM runs WHERE {where} ORDER BY first_seq", params)
        for part in _parts(rows, spans):
            yield part["id"].to_pylist(), part["first_seq"][0].as_py(), max(part["last_seq"].to_pylist())

    def records(self, ids: Sequence[str], first_seq: int, last_seq: int) -> dict[str, list[Record]]:
        rows = self.query(
            f"SELECT run_id, record FROM spans WHERE seq IN (SELECT seq FROM spans WHERE {OF_RUNS})",
            {"ids": ids, "first_seq": first_seq, "last_seq": last_seq},
        )
        by_run = defaultdict(list)
        for record in records_in(rows):
            by_run[record.run_id].append(record)
        return by_run

    def first_seqs(self, ids: Sequence[str]) -> dict[str, int]:
        """Where the spans of these runs begin. It looks through all spans, so it is for traces that have no row."""
        sql = "SELECT run_id, min(seq) AS seq FROM spans WHERE run_id IN (SELECT unnest($ids)) GROUP BY run_id"
        return {row["run_id"]: row["seq"] for row in self.query(sql, {"ids": ids}).to_pylist()} if ids else {}

    def stored_ids(self) -> Iterator[list[str]]:
        """The ids of all runs and traces that have spans, a few at a time."""
        rows = self.query("SELECT run_id AS id, count(*) AS spans FROM spans GROUP BY run_id ORDER BY min(seq)")
        return (part["id"].to_pylist() for part in _parts(rows))

    def _session_runs(self, sessions: Collection[str]) -> list[SessionRun]:
        """The runs that were inferred from these sessions, each session's in the order of their starts."""
        if not sessions:
            return []
        sql = """SELECT session, id, start_ns, end_ns FROM runs WHERE by_session AND session IN (SELECT unnest($all))
            ORDER BY session, start_ns, id"""
        return [SessionRun(**row) for row in self.query(sql, {"all": list(sessions)}).to_pylist()]

    def place(self, run_id: str) -> dict[str, object]:
        """The parameters of OF_RUN."""
        rows = self.rows_of([run_id], f"id, {_SEQ_RANGE}").drop_columns("id").to_pylist()
        return {"run_id": run_id, **(rows[0] if rows else {"first_seq": 0, "last_seq": 0})}


def _parts(runs: pa.Table, most_spans: int = SPANS_AT_ONCE) -> Iterator[pa.Table]:
    first, spans = 0, 0
    for end, count in enumerate(runs["spans"].to_pylist(), 1):
        spans += count
        if spans >= most_spans or end == len(runs):
            yield runs[first:end]
            first, spans = end, 0
