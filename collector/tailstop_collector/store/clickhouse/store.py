"""The store in ClickHouse, which has no transactions and which other collectors change too.

It takes no lock, and no collector owns a run. `load` reads a run again if the store has more of it than the cache. A
commit stores its spans, and then its runs' rows. `conflicts` then names each run whose row does not cover all of its
stored spans, and ingest writes that run again. So whoever writes last sees the whole run and judges it. If a collector
dies halfway, its request was not acknowledged, and the resend does the same on another.
"""

import random
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from tailstop.core.identity import SILENCE_NS
from tailstop.errors import TailstopError
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assign import Reassignment
from tailstop_collector.runs.state import FORMAT_VERSION, Tracked
from tailstop_collector.store.base import COST_COLUMNS, LAST_SEQ, Commit, Conflicts, SessionRun, Store, StoredRun
from tailstop_collector.store.clickhouse.database import ClickHouse
from tailstop_collector.store.clickhouse.schema import RUN_ROWS, SPAN_ROWS
from tailstop_collector.store.clickhouse.sql import translate
from tailstop_collector.store.duckdb.store import DuckDBStore
from tailstop_collector.store.tables import (
    RUNS,
    SPANS,
    Parameters,
    key_of,
    placed,
    records_in,
    run_rows,
    span_rows,
)

# A commit raises a row's version by one of these. So when two collectors change the same row at once, the decisive
# change, such as a kill, wins. The other is then written again.
USUAL_STEP, DECISIVE_STEP = 2, 1000
SEQ_SPREAD = 1 << 24  # keeps apart the numbers of collectors that go on from the same one
MANY_PARTS = 100  # in one table. By default the server slows inserts at 1,000
COUNT_PARTS_EVERY_SECONDS = 5
GATHER_SECONDS = 1

Row = dict[str, Any]

_JOINS = """SELECT trace_id AS id, argMin(run_id, (run_id != trace_id, seq)) AS joined
    FROM trace_runs FINAL WHERE trace_id IN $ids GROUP BY trace_id"""
_STATES = f"""
    SELECT id, max(n) AS spans, max(s) AS last_seq, max(w) AS span_version, max(m) AS row_spans, max(r) AS revision,
        max(v) AS version, max(j) AS joined
    FROM (
        SELECT run_id AS id, toInt64(countIf(NOT deleted)) AS n, maxIf(seq, NOT deleted) AS s, max(version) AS w,
            0 AS m, 0 AS r, 0 AS v, '' AS j
        FROM span_rows FINAL WHERE run_id IN $ids GROUP BY run_id
        UNION ALL SELECT id, 0, 0, 0, spans, revision, version, '' FROM run_rows FINAL
        WHERE id_key IN $keys AND id IN $ids
        UNION ALL SELECT id, 0, 0, 0, 0, 0, 0, joined FROM ({_JOINS})
    ) GROUP BY id"""


class StoredVersions(Struct):
    """What is stored under one id."""

    spans: int = 0
    last_seq: int = 0
    span_version: int = 0
    row_spans: int = 0  # those that its row was worked out from; this and `revision` are 0 when it has no row
    revision: int = 0
    version: int = 0
    joined: str = ""  # the run that a trace with this id belongs to

    @property
    def row_covers_spans(self) -> bool:
        return self.row_spans == self.spans and self.revision >= self.last_seq


class ClickHouseStore(Store):
    """Spans are found by their run and not by `seq`, so a run's `first_seq` is 0."""

    database: ClickHouse
    scan_rest = 20

    def __init__(self, home: Path, address: str) -> None:
        self._address = address
        self._versions: dict[str, int] = {}  # of the rows that the next commit replaces
        self._parts, self._parts_due = 0, 0.0
        super().__init__(home)

    def _open(self, opened: ExitStack) -> None:
        self.database = opened.enter_context(closing(ClickHouse(self._address)))
        self.next_seq = time.time_ns()

    def gather_seconds(self) -> float:
        """Each commit makes parts, and the server refuses inserts when its merges fall too far behind."""
        if time.monotonic() >= self._parts_due:
            self._parts_due = time.monotonic() + COUNT_PARTS_EVERY_SECONDS
            sql = "SELECT max(active_parts) FROM system.tables WHERE database = currentDatabase()"
            self._parts = self.database.read(sql)[0][0].as_py() or 0
        return GATHER_SECONDS if self._parts > MANY_PARTS else 0

    def may_hold(self, run_id: str) -> bool:
        return True

    def load(self, ids: Collection[str], cached: Mapping[str, Tracked]) -> dict[str, StoredRun]:
        states = self._states(ids)
        self._versions |= {id: state.version for id, state in states.items()}
        current = {
            id for id, run in cached.items() if (run.revision, run.spans) == (states[id].revision, states[id].spans)
        }
        runs = {id: StoredRun(first_seq=0) for id in ids if id not in current}
        if stored := [id for id in runs if states[id].spans or states[id].revision]:
            rows = self.rows_of(stored, "id, revision, heard_ns, memo, spans").to_pylist()
            for id, records in self.records(stored, 0, LAST_SEQ).items():
                runs[id].records = records
            for row in rows:
                run = runs[row["id"]]
                run.revision, run.heard_ns, run.memo = row["revision"], row["heard_ns"], row["memo"]
                run.row_is_stale = row["spans"] != len(run.records)
        return runs

    def conflicts(self, written: Mapping[str, Tracked], records: Sequence[Record]) -> Conflicts:
        states = self._states({*written, *(record.trace_id for record in records)})
        sessions = {run.summary.session for run in written.values() if run.summary.by_session}
        stale = [id for id, run in written.items() if not _is_whole(run, states[id])]
        return Conflicts(_joined_traces(states) + _overlapping(self._session_runs(sessions)), stale)

    def routed_elsewhere(self, records: Sequence[Record]) -> tuple[dict[str, str], list[SessionRun]]:
        joins = self.database.read(_JOINS, {"ids": {record.trace_id for record in records}}).to_pylist()
        sessions = {record.session for record in records if record.naming == "session"}
        return {row["id"]: row["joined"] for row in joins}, self._session_runs(sessions)

    def recent_records(self) -> list[Record]:
        return []

    def runs_of_session(self, session: str) -> list[SessionRun]:
        return []

    def commit(self, commit: Commit) -> None:
        versions, self._versions = self._versions, {}
        details = [detail for frame in commit.frames for detail in frame.details()]
        new = placed(commit.rows, commit.records, commit.first_seq)
        spans = pa.concat_tables([self._rewritten(commit), _span_rows(new, commit.records, details, self.take_seqs())])
        if spans:
            self.database.insert("span_rows", spans)
        runs, step = run_rows(commit.runs), DECISIVE_STEP if commit.decisive else USUAL_STEP
        dropped = [{"id": id, "id_key": key_of(id), "version": versions[id] + step} for id in commit.dropped]
        kept = _run_rows(runs, [versions[id] + step for id in runs["id"].to_pylist()])
        if rows := pa.concat_tables([kept, _tombstones(dropped, RUN_ROWS)]):
            self.database.insert("run_rows", rows)
        if commit.ledger_cursor is not None:
            self.database.execute(f"INSERT INTO meta_rows VALUES ({FORMAT_VERSION}, {commit.ledger_cursor:d})")

    def set_status(self, status: str, where: str, params: Parameters) -> None:
        """It loses to any commit that was made meanwhile."""
        sql = f"""INSERT INTO run_rows SELECT * REPLACE ($status AS status, version + 1 AS version)
            FROM (SELECT * FROM run_rows FINAL WHERE NOT deleted AND {translate(where)})"""
        self.database.execute(sql, {**(params or {}), "status": status})

    def erase(self, ids: Sequence[str], first_seq: int) -> int:
        """The runs' rows go last: if this is cut short, they lead to what is left."""
        sql = """SELECT count() AS spans, groupUniqArray(trace_id) AS traces, groupUniqArrayArray(former) AS sources,
            groupArrayIf(trace_id || span_id, notEmpty(former)) AS moved
            FROM span_rows FINAL WHERE run_id IN $ids AND NOT deleted"""
        [found] = self.database.read(sql, {"ids": ids}).to_pylist()
        emptied = [id for id, state in self._states(found["sources"]).items() if not state.spans]
        params = found | {"ids": [*ids, *emptied], "keys": list(map(key_of, [*ids, *emptied]))}
        for statement in (
            "DELETE FROM trace_runs WHERE trace_id IN $traces AND run_id IN $ids",
            "DELETE FROM span_rows WHERE run_id IN $ids OR (run_id IN $sources AND trace_id || span_id IN $moved)",
            "DELETE FROM run_rows WHERE id_key IN $keys AND id IN $ids",
        ):
            self.database.execute(statement, params)
        return int(found["spans"])

    def recover(self) -> None:
        self.database.read("SELECT format FROM meta")

    def purge(self) -> None:
        for table in ("span_rows", "run_rows", "trace_runs"):
            self.database.execute(f"ALTER TABLE {table} APPLY DELETED MASK")

    def copy_to(self, folder: Path) -> None:
        raise TailstopError("the store is in ClickHouse; back it up with ClickHouse's own BACKUP statement")

    def copy_from(self, source: DuckDBStore, ids: list[str]) -> Conflicts:
        """Adds what this store lacks of these runs. Returns what ingest must then write again."""
        before = self._states(ids)
        self._copy_spans(source, ids)
        rows = source.rows_of(ids, ", ".join(f'"{name}"' for name in RUNS.names)).cast(RUNS)
        known = [before[id] for id in rows["id"].to_pylist()]
        newer = [revision > one.revision for revision, one in zip(rows["revision"].to_pylist(), known, strict=True)]
        if any(newer):
            self.database.insert("run_rows", _run_rows(rows, [one.version + 1 for one in known]).filter(newer))
        after = self._states(ids)
        return Conflicts(
            _joined_traces(after), [id for id, one in after.items() if one.revision and not one.row_covers_spans]
        )

    def _copy_spans(self, source: DuckDBStore, ids: list[str]) -> None:
        of_runs, params = "FROM spans WHERE run_id IN (SELECT unnest($ids))", {"ids": ids}
        key, version = "run_id || trace_id || span_id AS key", self.take_seqs()
        held = set(self.query(f"SELECT {key} {of_runs}", params)["key"].to_pylist())
        with source.stream(f"SELECT *, {key} {of_runs} ORDER BY seq", params) as batches:
            for batch in batches:
                missing = pa.array([key not in held for key in batch["key"].to_pylist()], pa.bool_())
                if rows := batch.filter(missing).select(SPANS.names).cast(SPANS):
                    details = list(source.details.get_all(rows["seq"].to_pylist()))
                    self.database.insert("span_rows", _span_rows(rows, records_in(rows), details, version))

    def attributes_of(self, run_id: str, seqs: Sequence[int]) -> dict[int, bytes]:
        if not seqs:
            return {}
        sql = "SELECT seq, detail FROM span_rows FINAL WHERE run_id = $run_id AND has($seqs, seq) AND NOT deleted"
        found = self.database.read(sql, {"run_id": run_id, "seqs": list(seqs)})
        return dict(zip(found["seq"].to_pylist(), found["detail"].cast(pa.binary()).to_pylist(), strict=True))

    def _states(self, ids: Collection[str]) -> dict[str, StoredVersions]:
        """Numbers taken afterwards are higher than any in these runs, whatever the other collectors' clocks say."""
        if not ids:
            return {}
        rows = self.database.read(_STATES, {"ids": list(ids), "keys": list(map(key_of, ids))}).to_pylist()
        found = {row["id"]: msgspec.convert(row, StoredVersions) for row in rows}
        seen = (max(one.last_seq, one.span_version, one.revision) for one in found.values())
        self.next_seq = max(self.next_seq, time.time_ns(), *seen) + random.randrange(1, SEQ_SPREAD)
        return {id: found.get(id) or StoredVersions() for id in ids}

    def _rewritten(self, commit: Commit) -> pa.Table:
        """New versions of the stored spans that move, or whose `counted` or cost changes."""
        if not (commit.moves or commit.recounted or commit.repriced):
            return SPAN_ROWS.empty_table()
        counted = {(record.run_id, record.trace_id + record.span_id): record.counted for record in commit.recounted}
        rows, left, version = self._touched(commit, counted), [], self.take_seqs()
        by_run: dict[str, list[Row]] = {}
        for row in rows:
            by_run.setdefault(row["run_id"], []).append(row)
        for moved in commit.moves:
            move, copies = moved.move, {(record.trace_id, record.span_id) for record in moved.copies}
            for row in by_run.pop(move.source, []):
                if move.span_id in ("", row["span_id"]):
                    left.append({name: row[name] for name in ("run_id", "trace_id", "span_id")} | {"version": version})
                    if (row["trace_id"], row["span_id"]) in copies:
                        continue
                    row.update(run_id=move.target, former=[*row["former"], move.source])
                by_run.setdefault(row["run_id"], []).append(row)
        rows, version = [row for rows in by_run.values() for row in rows], self.take_seqs()
        priced = span_rows(commit.repriced, 0).to_pylist()
        costs = {(row["run_id"], row["trace_id"] + row["span_id"]): row for row in priced}
        for row in rows:
            key = row["run_id"], row["trace_id"] + row["span_id"]
            if key in costs:
                row.update({name: costs[key][name] for name in COST_COLUMNS})
            row.update(counted=counted.get(key, row["counted"]), version=version)
        return pa.concat_tables([_tombstones(left, SPAN_ROWS), pa.Table.from_pylist(rows, SPAN_ROWS)])

    def _touched(self, commit: Commit, counted: dict[tuple[str, str], bool]) -> list[Row]:
        sql = """SELECT * FROM span_rows FINAL WHERE run_id IN $ids AND NOT deleted AND (run_id IN $sources
            OR trace_id || span_id IN $uncounted AND counted OR trace_id || span_id IN $counted AND NOT counted)"""
        sources = {moved.move.source for moved in commit.moves} | {record.run_id for record in commit.repriced}
        params = {
            "sources": sources,
            "ids": sources | {run_id for run_id, _ in counted},
            "counted": [key for (_, key), value in counted.items() if value],
            "uncounted": [key for (_, key), value in counted.items() if not value],
        }
        rows: list[Row] = self.database.read(sql, params).cast(SPAN_ROWS).to_pylist()
        return rows


def _joined_traces(states: dict[str, StoredVersions]) -> list[Reassignment]:
    """Spans that lie under their trace's id, although that trace has joined a run."""
    return [Reassignment(id, one.joined) for id, one in states.items() if one.spans and one.joined not in ("", id)]


def _overlapping(runs: list[SessionRun]) -> list[Reassignment]:
    """Joins a session's runs that two collectors began at once, with no silence between them."""
    groups: list[list[SessionRun]] = []
    for one in runs:
        if groups and any(one.session == it.session and one.start_ns <= it.end_ns + SILENCE_NS for it in groups[-1]):
            groups[-1].append(one)
        else:
            groups.append([one])
    ranked = (sorted(group, key=lambda one: one.id != one.session) for group in groups)
    return [Reassignment(other.id, kept.id) for kept, *others in ranked for other in others]


def _is_whole(run: Tracked, stored: StoredVersions) -> bool:
    if stored.spans != run.spans:
        return False
    return stored.row_covers_spans if run.summary.is_run else not stored.revision


def _span_rows(rows: pa.RecordBatch, records: Sequence[Record], details: Sequence[bytes], version: int) -> pa.Table:
    named, count = [record.naming in ("named", "inferred") for record in records], len(records)
    more = [details, named, [[]] * count, pa.repeat(version, count), pa.repeat(False, count)]
    return pa.table([*rows.columns, *more], schema=SPAN_ROWS)


def _run_rows(rows: pa.RecordBatch | pa.Table, versions: Sequence[int]) -> pa.Table:
    return pa.table([*rows.columns, versions, pa.repeat(False, len(rows))], schema=RUN_ROWS)


def _tombstones(keys: list[Row], schema: pa.Schema) -> pa.Table:
    """ClickHouse fills the other columns with zeros."""
    return pa.Table.from_pylist([key | {"deleted": True} for key in keys], schema)
