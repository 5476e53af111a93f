"""The store as its readers see it. Any thread may read; only ingest's writer changes it, through `Edits`."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa

from tailstop.core.runs import Entry, Run, SpanDetail
from tailstop.errors import TailstopError
from tailstop_collector.normalize.reading import texts
from tailstop_collector.normalize.record import Record
from tailstop_collector.otlp.spans import EVENTS, STATUS_MESSAGE
from tailstop_collector.store import trajectory
from tailstop_collector.store.details import Details
from tailstop_collector.store.duck import DuckDB
from tailstop_collector.store.owner import claim
from tailstop_collector.store.tables import RUN_COLUMNS, Parameters, key_of, records_in, runs_in

if TYPE_CHECKING:
    from tailstop_collector.store.clickhouse import ClickHouse

FOLDER = "store"
LAST_SEQ = 2**63 - 1
SPANS_AT_ONCE = 30_000  # when many runs are read in turn
OF_RUN = "run_id = $run_id AND seq BETWEEN $first_seq AND $revision"
OF_RUNS = "run_id IN (SELECT unnest($ids)) AND seq BETWEEN $first_seq AND $last_seq"


class Store:
    database: "DuckDB | ClickHouse"
    details: Details  # beside DuckDB; ClickHouse keeps a span's text in its row

    def __init__(self, home: Path, address: str | None = None) -> None:
        """In ClickHouse at `address`, which is TAILSTOP_STORE unless given. If that is empty, in the home's files."""
        address = os.environ.get("TAILSTOP_STORE", "").strip() if address is None else address
        self.folder = home / FOLDER
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as opened:
            opened.callback(claim(self.folder).release)
            self.scratch = self.folder / "scratch"  # on the store's disk, and emptied at each start
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir()
            if address:
                self.database = opened.enter_context(closing(open_clickhouse(address)))
            else:
                self.database = opened.enter_context(closing(DuckDB(self.folder, self.scratch)))
                self.details = opened.enter_context(closing(Details(self.folder)))
            self.close = opened.pop_all().close

    def copy_to(self, folder: Path) -> None:
        if not isinstance(self.database, DuckDB):
            raise TailstopError("the store is in ClickHouse; back it up with ClickHouse's own BACKUP statement")
        self.database.copy_to(folder)
        self.details.copy_to(folder)

    def purge(self) -> None:
        """Leaves no trace in the files of what was erased, and gives its space back."""
        if isinstance(self.database, DuckDB):
            self.details.purge()
        self.database.purge()

    def query(self, sql: str, params: Parameters = None) -> pa.Table:
        return self.database.query(sql, params)

    def value(self, sql: str, params: Parameters = None) -> int:
        """The one number that a query gives; 0 for NULL."""
        return int(self.query(sql, params)[0][0].as_py() or 0)

    def count(self, where: str = "true", params: Parameters = None) -> int:
        return self.value(f"SELECT count(*) FROM runs WHERE {where}", params)

    def runs(
        self,
        where: str = "true",
        params: Parameters = None,
        order: str = "started_at DESC",
        limit: int = 100,
        offset: int = 0,
    ) -> list[Run]:
        sql = f"SELECT {RUN_COLUMNS} FROM runs WHERE {where} ORDER BY {order}, id_key LIMIT {limit:d} OFFSET {offset:d}"
        return runs_in(self.query(sql, params))

    def run(self, run_id: str) -> Run | None:
        found = runs_in(self.rows_of([run_id], RUN_COLUMNS))
        return found[0] if found else None

    def rows_of(self, ids: Sequence[str], columns: str) -> pa.Table:
        """These runs' rows. `columns` includes `id`."""
        keys = list(map(key_of, ids))
        # By way of `revision`, in whose order the rows lie, so that only a few of them are unpacked.
        many = "revision IN (SELECT revision FROM runs WHERE id_key IN (SELECT unnest($key)))"
        where, key = ("id_key = $key", keys[0]) if len(keys) == 1 else (many, keys)
        rows = self.query(f"SELECT {columns} FROM runs WHERE {where}", {"key": key})
        wanted = set(ids)  # two ids can share a key
        return rows.filter(pa.array([id in wanted for id in rows["id"].to_pylist()], pa.bool_()))

    def trajectory(self, run_id: str, limit: int = 100, offset: int = 0) -> list[Entry]:
        spans = f"SELECT * FROM spans WHERE {OF_RUN} ORDER BY {trajectory.ORDER} LIMIT {offset + limit:d}"
        sql = f"SELECT * FROM ({trajectory.entries(spans)}) AS entries WHERE position >= {offset:d} ORDER BY position"
        return msgspec.convert(self.query(sql, self._place(run_id)).to_pylist(), list[Entry])

    def query_run(self, run_id: str, sql: str, params: Parameters = None) -> pa.Table:
        """`sql` reads the run's entries from the table `trajectory`."""
        entries = trajectory.entries(f"SELECT * FROM spans WHERE {OF_RUN}")
        return self.query(f"WITH trajectory AS ({entries}) {sql}", {**(params or {}), **self._place(run_id)})

    def span(self, run_id: str, span_id: str) -> SpanDetail | None:
        sql = f"SELECT run_id, seq, record FROM spans WHERE {OF_RUN} AND span_id = $span_id LIMIT 1"
        rows = self.query(sql, {**self._place(run_id), "span_id": span_id})
        if not rows:
            return None
        [record] = records_in(rows)
        seq = rows["seq"][0].as_py()
        detail = self.details.get(seq) if isinstance(self.database, DuckDB) else self.database.detail(run_id, seq)
        attributes = msgspec.json.decode(detail or b"{}")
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

    def portions(self, where: str, params: Parameters = None) -> Iterator[tuple[list[str], int, int]]:
        """The runs' ids a few at a time, with the range of `seq` in which their spans lie."""
        rows = self.query(f"SELECT id, spans, first_seq, revision FROM runs WHERE {where} ORDER BY first_seq", params)
        for part in _parts(rows):
            yield part["id"].to_pylist(), part["first_seq"][0].as_py(), max(part["revision"].to_pylist())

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

    def _place(self, run_id: str) -> dict[str, object]:
        """The parameters of OF_RUN."""
        rows = self.rows_of([run_id], "id, first_seq, revision").drop_columns("id").to_pylist()
        return {"run_id": run_id, **(rows[0] if rows else {"first_seq": 0, "revision": 0})}


def open_clickhouse(address: str) -> "ClickHouse":
    try:
        from tailstop_collector.store.clickhouse import ClickHouse
    except ImportError as error:
        raise TailstopError("a ClickHouse store needs Tailstop's `fleet` extra: pip install '.[fleet]'") from error
    return ClickHouse(address)


def _parts(runs: pa.Table) -> Iterator[pa.Table]:
    first, spans = 0, 0
    for end, count in enumerate(runs["spans"].to_pylist(), 1):
        spans += count
        if spans >= SPANS_AT_ONCE or end == len(runs):
            yield runs[first:end]
            first, spans = end, 0
