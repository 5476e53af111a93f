"""Every change to a store in ClickHouse, which has no transactions and which other collectors change too.

A commit stores its spans, and then its runs' rows. `standings` shows whether the two agree.
"""

import random
import time
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from tailstop_collector.normalize.record import Record
from tailstop_collector.store.clickhouse import ClickHouse
from tailstop_collector.store.clickhouse_tables import RUN_ROWS, SPAN_ROWS
from tailstop_collector.store.edits import Commit
from tailstop_collector.store.tables import FORMAT_VERSION, Parameters, key_of, placed, run_rows

# Of two rows that are written from the same one, that with a kill or a person's word wins. The other is redone.
USUAL_STEP, DECISIVE_STEP = 2, 1000
SEQ_SPREAD = 1 << 24  # keeps apart the numbers of collectors that go on from the same one

Row = dict[str, Any]

_JOINS = """SELECT trace_id AS id, argMin(run_id, (run_id != trace_id, seq)) AS joined
    FROM trace_runs FINAL WHERE trace_id IN $ids GROUP BY trace_id"""
_STANDINGS = f"""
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


class Standing(Struct):
    """What is stored under one id."""

    spans: int = 0
    last_seq: int = 0
    span_version: int = 0
    row_spans: int = 0  # those that its row was worked out from; this and `revision` are 0 when it has no row
    revision: int = 0
    version: int = 0
    joined: str = ""  # the run that a trace with this id belongs to


class ClickHouseEdits:
    def __init__(self, database: ClickHouse) -> None:
        self._database = database
        self._versions: dict[str, int] = {}  # of the rows that the next commit replaces
        self.next_seq = time.time_ns()

    def take(self, count: int = 1) -> int:
        self.next_seq += count
        return self.next_seq - count

    def has_room(self) -> bool:
        """The server refuses by itself."""
        return True

    def standings(self, ids: Collection[str]) -> dict[str, Standing]:
        """Numbers taken afterwards are higher than any in these runs, whatever the other collectors' clocks say."""
        rows = self._database.read(_STANDINGS, {"ids": list(ids), "keys": list(map(key_of, ids))}).to_pylist()
        found = {row["id"]: msgspec.convert(row, Standing) for row in rows}
        seen = (max(one.last_seq, one.span_version, one.revision) for one in found.values())
        self.next_seq = max(self.next_seq, time.time_ns(), *seen) + random.randrange(1, SEQ_SPREAD)
        return {id: found.get(id) or Standing() for id in ids}

    def build_on(self, standings: dict[str, Standing]) -> None:
        self._versions |= {id: standing.version for id, standing in standings.items()}

    def joins(self, traces: Collection[str]) -> dict[str, str]:
        return {row["id"]: row["joined"] for row in self._database.read(_JOINS, {"ids": list(traces)}).to_pylist()}

    def commit(self, commit: Commit) -> None:
        versions, self._versions = self._versions, {}
        details = [detail for frame in commit.frames for detail in frame.details()]
        new = placed(commit.rows, commit.records, commit.first_seq)
        spans = pa.concat_tables([self._rewritten(commit), stored_spans(new, commit.records, details, self.take())])
        if spans:
            self._database.insert("span_rows", spans)
        runs, step = run_rows(commit.runs), DECISIVE_STEP if commit.decisive else USUAL_STEP
        dropped = [{"id": id, "id_key": key_of(id), "version": versions[id] + step} for id in commit.dropped]
        kept = stored_runs(runs, [versions[id] + step for id in runs["id"].to_pylist()])
        if rows := pa.concat_tables([kept, _tombstones(dropped, RUN_ROWS)]):
            self._database.insert("run_rows", rows)
        if commit.ledger_cursor is not None:
            self._database.execute(f"INSERT INTO meta_rows VALUES ({FORMAT_VERSION}, {commit.ledger_cursor:d})")

    def set_status(self, status: str, where: str, params: Parameters) -> None:
        """It loses to any commit that was made meanwhile."""
        sql = f"""INSERT INTO run_rows SELECT * REPLACE ($status AS status, version + 1 AS version)
            FROM (SELECT * FROM run_rows FINAL WHERE NOT deleted AND {where})"""
        self._database.execute(sql, {**(params or {}), "status": status})

    def erase(self, ids: Sequence[str], first_seq: int, last_seq: int) -> int:
        """The runs' rows go last: if this is cut short, they lead to what is left."""
        sql = """SELECT count() AS spans, groupUniqArray(trace_id) AS traces, groupUniqArrayArray(former) AS sources,
            groupArrayIf(trace_id || span_id, notEmpty(former)) AS moved
            FROM span_rows FINAL WHERE run_id IN $ids AND NOT deleted"""
        [found] = self._database.read(sql, {"ids": ids}).to_pylist()
        emptied = [id for id, standing in self.standings(found["sources"]).items() if not standing.spans]
        params = found | {"ids": [*ids, *emptied], "keys": list(map(key_of, [*ids, *emptied]))}
        for statement in (
            "DELETE FROM trace_runs WHERE trace_id IN $traces AND run_id IN $ids",
            "DELETE FROM span_rows WHERE run_id IN $ids OR (run_id IN $sources AND trace_id || span_id IN $moved)",
            "DELETE FROM run_rows WHERE id_key IN $keys AND id IN $ids",
        ):
            self._database.execute(statement, params)
        return int(found["spans"])

    def recover(self) -> None:
        """Raises while the server does not answer."""
        self._database.read("SELECT format FROM meta")

    def _rewritten(self, commit: Commit) -> pa.Table:
        """New versions of the stored spans that move, or whose `counted` changes."""
        if not (commit.moves or commit.recounted):
            return SPAN_ROWS.empty_table()
        counted = {(record.run_id, record.trace_id + record.span_id): record.counted for record in commit.recounted}
        rows, left, version = self._touched(commit, counted), [], self.take()
        by_run: dict[str, list[Row]] = {}
        for row in rows:
            by_run.setdefault(row["run_id"], []).append(row)
        for rehoming in commit.moves:
            move, copies = rehoming.move, {(record.trace_id, record.span_id) for record in rehoming.copies}
            for row in by_run.pop(move.source, []):
                if move.span_id in ("", row["span_id"]):
                    left.append({name: row[name] for name in ("run_id", "trace_id", "span_id")} | {"version": version})
                    if (row["trace_id"], row["span_id"]) in copies:
                        continue
                    row.update(run_id=move.target, former=[*row["former"], move.source])
                by_run.setdefault(row["run_id"], []).append(row)
        rows, version = [row for rows in by_run.values() for row in rows], self.take()
        for row in rows:
            key = row["run_id"], row["trace_id"] + row["span_id"]
            row.update(counted=counted.get(key, row["counted"]), version=version)
        return pa.concat_tables([_tombstones(left, SPAN_ROWS), pa.Table.from_pylist(rows, SPAN_ROWS)])

    def _touched(self, commit: Commit, counted: dict[tuple[str, str], bool]) -> list[Row]:
        sql = """SELECT * FROM span_rows FINAL WHERE run_id IN $ids AND NOT deleted AND (run_id IN $sources
            OR trace_id || span_id IN $uncounted AND counted OR trace_id || span_id IN $counted AND NOT counted)"""
        sources = {rehoming.move.source for rehoming in commit.moves}
        params = {
            "sources": sources,
            "ids": sources | {run_id for run_id, _ in counted},
            "counted": [key for (_, key), value in counted.items() if value],
            "uncounted": [key for (_, key), value in counted.items() if not value],
        }
        rows: list[Row] = self._database.read(sql, params).cast(SPAN_ROWS).to_pylist()
        return rows


def stored_spans(rows: pa.RecordBatch, records: Sequence[Record], details: Sequence[bytes], version: int) -> pa.Table:
    named, count = [record.naming in ("named", "inferred") for record in records], len(records)
    more = [details, named, [[]] * count, pa.repeat(version, count), pa.repeat(False, count)]
    return pa.table([*rows.columns, *more], schema=SPAN_ROWS)


def stored_runs(rows: pa.RecordBatch | pa.Table, versions: Sequence[int]) -> pa.Table:
    return pa.table([*rows.columns, versions, pa.repeat(False, len(rows))], schema=RUN_ROWS)


def _tombstones(keys: list[Row], schema: pa.Schema) -> pa.Table:
    """ClickHouse fills the other columns with zeros."""
    return pa.Table.from_pylist([key | {"deleted": True} for key in keys], schema)
