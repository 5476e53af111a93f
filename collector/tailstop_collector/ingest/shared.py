"""Ingest into a store that other collectors write too. It takes no lock, and no collector owns a run.

A collector reads a run again if the store has more of it. After it has written, it looks once more, and redoes each
run whose row does not cover all of the stored spans. So whoever writes last sees the whole run and judges it. If a
collector dies halfway, its request was not acknowledged, and the resend does the same on another.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tailstop.core.events import NS_PER_SECOND
from tailstop.ledger import Ledger
from tailstop_collector.ingest.cache import Cache
from tailstop_collector.ingest.change import Change
from tailstop_collector.ingest.ingest import Ingest
from tailstop_collector.ingest.writer import Delivery
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assign import SILENCE_NS, Move, Router
from tailstop_collector.runs.state import Tracked
from tailstop_collector.store import Store
from tailstop_collector.store.clickhouse import ClickHouse
from tailstop_collector.store.clickhouse_edits import ClickHouseEdits, Standing
from tailstop_collector.store.faults import Overloaded
from tailstop_collector.store.store import LAST_SEQ

MOST_ROUNDS = 12
# A tick reads through all runs, so it rests this many times as long as it took.
TICK_REST, LONGEST_REST_NS = 20, 10 * NS_PER_SECOND


class Stretch(NamedTuple):
    session: str
    id: str
    start_ns: int
    end_ns: int


class SharedCache(Cache):
    """Spans are found by their run and not by `seq`, so a run's `first_seq` is 0."""

    def __init__(self, store: Store, ledger: Ledger, edits: ClickHouseEdits) -> None:
        super().__init__(store, ledger)
        self._edits = edits
        self._standings: dict[str, Standing] = {}

    def may_hold(self, name: str) -> bool:
        return True

    def take(self, ids: Collection[str], next_seq: int) -> dict[str, Tracked]:
        if not ids:
            return {}
        self._standings = self._edits.standings(ids)
        self._edits.build_on(self._standings)
        for id, standing in self._standings.items():
            run = self._open.take(id) or self._ended.take(id)
            if run and (run.revision, len(run.records)) == (standing.revision, standing.spans):
                self._open.put(run)
        return super().take(ids, 0)

    def _load(self, ids: list[str]) -> dict[str, Tracked]:
        if not (ids := [id for id in ids if self._standings[id].spans or self._standings[id].revision]):
            return {}
        rows = {row["id"]: row for row in self._store.rows_of(ids, "id, revision, heard_ns, memo, spans").to_pylist()}
        runs, stored = {}, self._store.records(ids, 0, LAST_SEQ)
        for id in ids:
            row, records = rows.get(id), stored.get(id, [])
            run = runs[id] = Tracked(id, 0, row["revision"], row["heard_ns"], row["memo"]) if row else Tracked(id, 0)
            run.restore(records)
            if row and row["spans"] != len(records):
                run.forget_fold()
        return runs


class SharedIngest(Ingest):
    _edits: ClickHouseEdits
    _resting = range(0)

    def tick(self, now_ns: int) -> None:
        if self.healthy and now_ns in self._resting:
            self.sync_ledger()
            return
        began = time.monotonic_ns()
        super().tick(now_ns)
        self._resting = range(now_ns, now_ns + min(TICK_REST * (time.monotonic_ns() - began), LONGEST_REST_NS))

    def adopt(self, ids: list[str]) -> None:
        """Brings up to date the rows of runs whose spans were put into the store from outside."""

        def work() -> None:
            standings = self._edits.standings(ids)
            behind = [id for id, one in standings.items() if one.revision and not _is_covered(one)]
            self._redo(_claims(standings), behind, set())

        self._writer.call(work)

    def _open(self) -> tuple[ClickHouseEdits, Cache]:
        assert isinstance(self._store.database, ClickHouse)
        edits = ClickHouseEdits(self._store.database)
        return edits, SharedCache(self._store, self._ledger, edits)

    @contextmanager
    def _change(self) -> Iterator[Change]:
        with super()._change() as change:
            change.commit.decisive = True
            yield change
        self._redo(*self._left_behind(change.taken, ()), set())

    def _write(self, group: list[Delivery]) -> None:
        records = [record for delivery in group for record in delivery.records]
        traces = {record.trace_id for record in records}
        moves = self._route(records, traces)
        with super()._change() as change:
            change.take({record.run_id for record in records}.union(*((move.source, move.target) for move in moves)))
            change.move(moves)
            change.add(group)
        self.counts.spans += len(change.commit.records)
        self.counts.resent += len(records) - len(change.commit.records)
        live = {record.run_id for delivery in group if delivery.live for record in delivery.records}
        self._redo(*self._left_behind(change.taken, traces), live)

    def _route(self, records: list[Record], traces: set[str]) -> list[Move]:
        self._router = self._router or Router(lambda session: [])
        self._router.learn_traces(self._edits.joins(traces))
        for stretch in self._stretches({record.session for record in records if record.naming == "session"}):
            self._router.learn_stretch(*stretch)
        return self._router.route(records)

    def _stretches(self, sessions: set[str]) -> list[Stretch]:
        """The runs that were inferred from these sessions, each session's in the order of their starts."""
        if not sessions:
            return []
        sql = """SELECT session, id, start_ns, end_ns FROM runs WHERE by_session AND session IN (SELECT unnest($all))
            ORDER BY session, start_ns, id"""
        return [Stretch(**row) for row in self._store.query(sql, {"all": list(sessions)}).to_pylist()]

    def _left_behind(self, runs: dict[str, Tracked], traces: Collection[str]) -> tuple[list[Move], list[str]]:
        """What has turned out to belong to another run, and the runs that were written from a part of their spans."""
        standings = self._edits.standings({*runs, *traces}) if runs or traces else {}
        stretches = self._stretches({run.summary.session for run in runs.values() if run.summary.by_session})
        behind = [id for id, run in runs.items() if not _is_whole(run, standings[id])]
        return _claims(standings) + _bridges(stretches), behind

    def _redo(self, moves: list[Move], ids: list[str], live: set[str]) -> None:
        for _ in range(MOST_ROUNDS):
            if not (moves or ids):
                return
            with super()._change() as change:
                change.take(set(ids).union(*((move.source, move.target) for move in moves)))
                change.redo(ids, live)
                change.move(moves)
            moves, ids = self._left_behind(change.taken, ())
        raise Overloaded("other collectors keep changing the same runs")


def _claims(standings: dict[str, Standing]) -> list[Move]:
    return [Move(id, one.joined) for id, one in standings.items() if one.spans and one.joined not in ("", id)]


def _bridges(stretches: list[Stretch]) -> list[Move]:
    """Joins a session's runs that two collectors began at once, with no silence between them."""
    groups: list[list[Stretch]] = []
    for one in stretches:
        if groups and any(one.session == it.session and one.start_ns <= it.end_ns + SILENCE_NS for it in groups[-1]):
            groups[-1].append(one)
        else:
            groups.append([one])
    ranked = (sorted(group, key=lambda one: one.id != one.session) for group in groups)
    return [Move(other.id, kept.id) for kept, *others in ranked for other in others]


def _is_whole(run: Tracked, stored: Standing) -> bool:
    return stored.spans == len(run.records) and (_is_covered(stored) if run.summary.is_run else not stored.revision)


def _is_covered(stored: Standing) -> bool:
    return stored.row_spans == stored.spans and stored.revision >= stored.last_seq
