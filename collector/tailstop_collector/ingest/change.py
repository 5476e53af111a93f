"""One transaction in the making: the runs that it touches, and what will be written."""

import time
from collections import defaultdict
from collections.abc import Collection
from itertools import chain, compress
from typing import TYPE_CHECKING

from tailstop_collector.ingest.cache import Cache
from tailstop_collector.ingest.writer import Delivery
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assign import Move
from tailstop_collector.runs.judging import Judging
from tailstop_collector.runs.state import Tracked
from tailstop_collector.store.details import frames_of
from tailstop_collector.store.edits import Commit, Edits, Rehoming

if TYPE_CHECKING:
    from tailstop_collector.store.clickhouse_edits import ClickHouseEdits


class Change:
    def __init__(self, cache: Cache, edits: "Edits | ClickHouseEdits", judging: Judging) -> None:
        self._cache, self._edits, self.judging = cache, edits, judging
        self.taken: dict[str, Tracked] = {}
        self._changed: dict[str, Tracked] = {}
        self._now_ns = time.time_ns()
        self.commit = Commit(first_seq=edits.next_seq, recounted_from_seq=edits.next_seq)

    def stored(self, ids: Collection[str]) -> list[Tracked]:
        """Those of the runs that exist."""
        ids = [id for id in ids if self._cache.may_hold(id)]
        self.take(ids)
        return [run for id in ids if (run := self.taken[id]).records]

    def touch(self, run: Tracked) -> None:
        self._changed[run.id] = run

    def move(self, moves: list[Move]) -> None:
        for move in moves:
            if move.source in self.taken or self._cache.may_hold(move.source):
                self.take([move.source, move.target])
                self._move(move, self.taken[move.source], self.taken[move.target])

    def add(self, group: list[Delivery]) -> None:
        self.take({record.run_id: None for delivery in group for record in delivery.records})
        fresh: dict[str, list[Record]] = defaultdict(list)
        seen: set[tuple[str, str]] = set()
        live_ids: set[str] = set()
        for delivery in group:
            records = self._accept(delivery, seen)
            for record in records:
                fresh[record.run_id].append(record)
            if delivery.live:
                live_ids.update([record.run_id for record in records])
        self._edits.take(len(self.commit.records))
        for id, records in fresh.items():
            run = self._changed[id] = self.taken[id]
            self._recount(run, run.add(records))
            self._hear(run, id in live_ids)

    def redo(self, ids: list[str], live_ids: set[str]) -> None:
        """Writes these runs again from all of their stored spans."""
        self.take(ids)
        for id in ids:
            run = self._changed[id] = self.taken[id]
            self._recount(run, run.records)
            self._hear(run, id in live_ids)

    def rebuild(self, ids: list[str]) -> None:
        """Today's rules may flag a run for what it did long ago, but they do not kill it for that."""
        self._cache.forget(ids)
        self.take(ids)
        for run in map(self.taken.__getitem__, ids):
            live, run.memo.live = run.memo.live, False
            run.forget_fold()
            self.judging.catch_up(run)
            run.memo.live = live
            if not (run.summary.ended or run.memo.kill):
                run.memo.fold.restart()
            run.heard_ns = run.heard_ns or min(run.summary.end_ns, self._now_ns)
            self.touch(run)

    def finish(self) -> None:
        commit, runs = self.commit, self._changed.values()
        for run in runs:
            self.judging.catch_up(run)
        self.judging.charge(run for run in runs if run.summary.is_run or run.revision)
        for run in runs:
            if run.summary.is_run:
                if run.revision:
                    commit.replaced.append(run.revision)
                run.revision = self._edits.take()
                commit.runs.append(run.row(self.judging.config, self._now_ns))
            elif run.revision:
                commit.dropped.append(run.id)
                run.revision = 0
        if runs or commit.ledger_cursor is not None:
            self._edits.commit(commit)
        self._cache.put(self.taken.values())

    def take(self, ids: Collection[str]) -> None:
        self.taken |= self._cache.take([id for id in ids if id not in self.taken], self.commit.first_seq)

    def _accept(self, delivery: Delivery, seen: set[tuple[str, str]]) -> list[Record]:
        """Leaves out the spans that are stored already, or that came earlier in this group."""
        records, rows, frames, runs = delivery.records, delivery.rows, delivery.frames, self.taken
        new = []
        for record in records:
            key = record.trace_id, record.span_id
            run = runs[record.run_id]
            new.append(key not in seen and not (run.records and key in run.assembly))
            seen.add(key)
        if not all(new):
            records, rows = list(compress(records, new)), rows.filter(new)
            details = chain.from_iterable(frame.details() for frame in frames) if records else ()
            frames = frames_of(list(compress(details, new)))
        self.commit.records += records
        self.commit.rows.append(rows)
        self.commit.frames += frames
        return records

    def _move(self, move: Move, source: Tracked, target: Tracked) -> None:
        if not (removed := source.remove(move.span_id)):
            return
        moving, copies = list[Record](), list[Record]()
        for record in removed:
            record.run_id = target.id
            (copies if (record.trace_id, record.span_id) in target.assembly else moving).append(record)
        self.commit.moves.append(Rehoming(move, source.first_seq, copies))
        target.first_seq = min(target.first_seq, source.first_seq)
        target.heard_ns = max(target.heard_ns, source.heard_ns)
        target.memo.live |= source.memo.live
        self._recount(source, source.records)
        self._recount(target, target.add(moving) + moving)
        self.touch(source)
        self.touch(target)

    def _hear(self, run: Tracked, live: bool) -> None:
        run.memo.live |= live
        run.heard_ns = self._now_ns if live else max(run.heard_ns, min(run.summary.end_ns, self._now_ns))

    def _recount(self, run: Tracked, records: list[Record]) -> None:
        if records:
            self.commit.recounted += records
            self.commit.recounted_from_seq = min(self.commit.recounted_from_seq, run.first_seq)
