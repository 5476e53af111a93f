"""One commit in the making, and the cache that its runs are taken from and put back into."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress

from tailstop.ledger import GetRuns
from tailstop_collector.ingest.ledger_backlog import LedgerBacklog
from tailstop_collector.ingest.write_queue import QueuedRequest
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assign import Reassignment
from tailstop_collector.runs.judging import Judging
from tailstop_collector.runs.state import FORMAT_VERSION, RunRow, Tracked
from tailstop_collector.runs.tally import Tally
from tailstop_collector.runs.trimmed import NeedsWholeRun
from tailstop_collector.store import Store
from tailstop_collector.store.base import SPANS_AT_ONCE, Commit, MovedSpans, StoredRun
from tailstop_collector.store.tables import frames_of

# In spans, of about a kilobyte each. A run costs RUN_WEIGHT more.
MAX_OPEN_WEIGHT = 120_000
MAX_ENDED_WEIGHT = 10_000
RUN_WEIGHT = 6
TRIMMED_PER_WEIGHT = 40  # spans of which only hashes are left


def _weight(run: Tracked) -> int:
    held = run.assembly.held_spans
    return RUN_WEIGHT + held + (run.spans - held) // TRIMMED_PER_WEIGHT


class _RunLru:
    """An exact LRU cache. `LruCache` drops half of its entries at once, and each would cost a query here.

    When it is full it trims the long runs, and only then lets whole runs go.
    """

    def __init__(self, capacity: int) -> None:
        self._runs: OrderedDict[str, Tracked] = OrderedDict()
        self._long: OrderedDict[str, Tracked] = OrderedDict()  # those of them that can be trimmed
        self._room = capacity

    def take(self, run_id: str) -> Tracked | None:
        if run := self._runs.pop(run_id, None):
            self._long.pop(run_id, None)
            self._room += _weight(run)
        return run

    def put(self, run: Tracked) -> None:
        """The newest stays even if it is too large by itself."""
        self._runs[run.id] = run
        self._room -= _weight(run)
        if run.revision and run.assembly.spare_nodes:
            self._long[run.id] = run
        while self._room < 0 and self._long:
            _, long = self._long.popitem(last=False)
            self._room += _weight(long)
            long.trim()
            self._room -= _weight(long)
        while self._room < 0 and len(self._runs) > 1:
            self.take(next(iter(self._runs)))


class RunCache:
    """A run that is taken and never put back, because its commit failed, is read from the store the next time."""

    def __init__(self, store: Store, ledger: LedgerBacklog) -> None:
        self._store, self._ledger = store, ledger
        self._open, self._ended = _RunLru(MAX_OPEN_WEIGHT), _RunLru(MAX_ENDED_WEIGHT)

    def take(self, ids: Collection[str]) -> dict[str, Tracked]:
        """A run that is not stored comes back empty."""
        runs = {id: run for id in ids if (run := self._open.take(id) or self._ended.take(id))}
        if loaded := self._store.load(ids, runs):
            runs |= {id: _restored(id, stored) for id, stored in loaded.items()}
            for id, state in self._ledger.do(GetRuns(list(loaded))).items():
                runs[id].heed(state)
        return runs

    def confirm_guards(self, runs: Iterable[Tracked]) -> None:
        """Asks the ledger about the personal tokens' runs whose spans claim a guard."""
        if claiming := {run.id: run for run in runs if run.summary.guarded and not run.guarded}:
            for id, state in self._ledger.do(GetRuns(list(claiming))).items():
                claiming[id].heed(state)

    def put(self, runs: Iterable[Tracked]) -> None:
        for run in runs:
            if run.records:
                (self._ended if run.summary.ended else self._open).put(run)

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._open.take(id)
            self._ended.take(id)


def _restored(run_id: str, stored: StoredRun) -> Tracked:
    run = Tracked(run_id, stored.first_seq, stored.revision, stored.heard_ns, stored.memo)
    if stored.records:
        run.restore(stored.records)
        run.tallied = run.figures()
    if stored.row_is_stale:
        run.forget_fold()
    return run


def _portions(runs: list[Tracked]) -> Iterator[list[str]]:
    """Their ids, as many at a time as may be read at once."""
    ids, spans = [], 0
    for run in runs:
        ids.append(run.id)
        spans += run.spans
        if spans >= SPANS_AT_ONCE or run is runs[-1]:
            yield ids
            ids, spans = [], 0


class Changeset:
    def __init__(self, store: Store, cache: RunCache, judging: Judging, tally: Tally, *, decisive: bool) -> None:
        self._store, self._cache, self.judging, self._tally = store, cache, judging, tally
        self.taken: dict[str, Tracked] = {}
        self._changed: dict[str, Tracked] = {}
        self._arriving: dict[str, str] = {}  # the owner of the spans that are about to be added to each run
        self._now_ns = time.time_ns()
        self.commit = Commit(first_seq=store.next_seq, recounted_from_seq=store.next_seq, decisive=decisive)

    def stored(self, ids: Collection[str]) -> list[Tracked]:
        """Those of the runs that exist."""
        ids = [id for id in ids if self._store.may_hold(id)]
        self._take_whole(ids)
        return [run for id in ids if (run := self.taken[id]).records]

    def owners(self, ids: Collection[str]) -> dict[str, str]:
        """Of those of the runs that exist. Unlike `stored`, it leaves a trimmed run as it is."""
        ids = [id for id in ids if self._store.may_hold(id)]
        self._take(ids)
        return {id: run.owner for id in ids if (run := self.taken[id]).records}

    def touch(self, run: Tracked) -> None:
        self._changed[run.id] = run

    def add(self, group: list[QueuedRequest], moves: list[Reassignment], repeats: set[int]) -> None:
        """Makes the moves, and adds the requests' spans to their runs, but for those whose `id` is in `repeats`."""
        moves = self._take_with(moves, [record.run_id for request in group for record in request.records])
        if moves:
            self._arriving = {record.run_id: record.owner for request in group for record in request.records}
        for move in moves:
            self._move(move)
        fresh: dict[str, list[Record]] = defaultdict(list)
        seen: set[tuple[str, str]] = set()
        live_ids: set[str] = set()
        for request in group:
            records = self._accept(request, seen, repeats)
            for record in records:
                fresh[record.run_id].append(record)
            if request.live:
                live_ids.update([record.run_id for record in records])
        self._store.take_seqs(len(self.commit.records))
        too_short = []
        for id, records in fresh.items():
            try:
                self._add_to(id, records, id in live_ids)
            except NeedsWholeRun:
                too_short.append(self.taken[id])
        for ids in _portions(too_short):
            self._take_whole(ids)
            for id in ids:
                self._add_to(id, fresh[id], id in live_ids)
            self._cache.confirm_guards(runs := [self.taken[id] for id in ids])
            for run in runs:
                self.judging.catch_up(run)
                run.trim()  # or one request could fill the memory with the long runs that it ends

    def redo(self, ids: list[str], moves: list[Reassignment], live_ids: set[str]) -> None:
        """Writes these runs again from all of their stored spans, and makes the moves."""
        moves = self._take_with(moves, ids)
        self._take_whole(ids)
        for id in ids:
            run = self._changed[id] = self.taken[id]
            self._recount(run, run.records)
            self._hear(run, id in live_ids)
        for move in moves:
            self._move(move)

    def rebuild(self, ids: list[str]) -> None:
        self._cache.forget(ids)
        self._take(ids)
        for id in ids:
            self._refold(self.taken[id])

    def replace_records(self, run: Tracked, repriced: list[Record]) -> None:
        """Puts these in the place of the run's records of the same spans."""
        new = {(record.trace_id, record.span_id): record for record in repriced}
        run.add([new.get((record.trace_id, record.span_id), record) for record in run.remove("")])
        self.commit.repriced += repriced
        self._recount(run, run.records)
        self._refold(run)

    def upgrade(self, ids: list[str]) -> None:
        """Writes these runs' outdated rows again. Their verdicts stand, and they are not charged again."""
        rows = self._store.rows_of(ids, "id, format, status").to_pylist()
        statuses = {row["id"]: row["status"] for row in rows if row["format"] < FORMAT_VERSION}
        for run in self.stored(statuses):
            if run.revision and run.summary.is_run:
                self.judging.catch_up(run)
                last_seq, row = run.revision, self._add_row(run)
                row.bookkeeping.last_seq = last_seq
                if not (run.summary.ended or run.memo.kill or run.memo.was_killed):  # only upkeep ends a silent run
                    row.run.status = statuses[run.id]

    def finish(self) -> None:
        commit, runs = self.commit, self._changed.values()
        self._cache.confirm_guards(runs)
        for run in runs:
            self.judging.catch_up(run)
        self.judging.charge(run for run in runs if run.summary.is_run or run.revision)
        self.judging.count_failures(run for run in runs if run.heard_ns >= self._now_ns)
        for run in runs:
            if run.summary.is_run:
                self._add_row(run)
            elif run.revision:
                commit.dropped.append(run.id)
                run.revision = 0
        if runs or commit.runs or commit.ledger_cursor is not None:
            self._store.commit(commit)
        for run in runs:
            before, run.tallied = run.tallied, run.figures()
            if not commit.repriced:  # that money was not spent just now
                self._tally.replace(before, run.tallied)
        self._cache.put(self.taken.values())

    def _refold(self, run: Tracked) -> None:
        """Today's rules may flag a run for what it did long ago, but they do not kill it for that."""
        live, run.memo.live = run.memo.live, False
        run.forget_fold()
        self.judging.catch_up(run)
        run.memo.live = live
        if not (run.summary.ended or run.memo.kill):
            run.memo.fold.restart()
        run.heard_ns = run.heard_ns or min(run.summary.end_ns, self._now_ns)
        self.touch(run)

    def _add_row(self, run: Tracked) -> RunRow:
        if run.revision:
            self.commit.replaced.append(run.revision)
        run.revision = self._store.take_seqs()
        self.commit.runs.append(row := run.row(self.judging.config, self._now_ns))
        return row

    def _take(self, ids: Iterable[str]) -> None:
        if new := [id for id in dict.fromkeys(ids) if id not in self.taken]:
            self.taken |= self._cache.take(new)

    def _take_whole(self, ids: Collection[str]) -> None:
        """Reads the trimmed ones again, so it must come before any change to them."""
        self._take(ids)
        if trimmed := [id for id in ids if self.taken[id].assembly.trimmed]:
            self.taken |= self._cache.take(trimmed)

    def _add_to(self, id: str, records: list[Record], live: bool) -> None:
        run = self._changed[id] = self.taken[id]
        self._recount(run, run.add(records))
        self._hear(run, live)

    def _take_with(self, moves: list[Reassignment], ids: list[str]) -> list[Reassignment]:
        """Takes these runs and those of the moves in one load. Returns the moves that may have spans to move."""
        possible, targets = [], set()
        for move in moves:
            if move.source in targets or self._store.may_hold(move.source):
                possible.append(move)
                targets.add(move.target)
        self._take([*ids, *(move.source for move in possible), *targets])
        moving: set[str] = set()
        for move in possible:
            if move.source in moving or self.taken[move.source].records:
                moving |= {move.source, move.target}
        self._take_whole(moving)
        return possible

    def _accept(self, request: QueuedRequest, seen: set[tuple[str, str]], repeats: set[int]) -> list[Record]:
        """Leaves out the spans that are stored already, or that came earlier in this group."""
        records, rows, frames, runs = request.records, request.rows, request.frames, self.taken
        new = []
        for record in records:
            key = record.trace_id, record.span_id
            run = runs[record.run_id]
            new.append(key not in seen and id(record) not in repeats and not (run.records and key in run.assembly))
            seen.add(key)
        if not all(new):
            records, rows = list(compress(records, new)), rows.filter(new)
            details = chain.from_iterable(frame.details() for frame in frames) if records else ()
            frames = frames_of(list(compress(details, new)))
        self.commit.records += records
        self.commit.rows.append(rows)
        self.commit.frames += frames
        return records

    def _move(self, move: Reassignment) -> None:
        source, target = self.taken[move.source], self.taken[move.target]
        if source.owner != (target.owner if target.records else self._arriving.get(target.id, source.owner)):
            return
        if not (removed := source.remove(move.span_id)):
            return
        moving, copies = list[Record](), list[Record]()
        for record in removed:
            record.run_id = target.id
            (copies if (record.trace_id, record.span_id) in target.assembly else moving).append(record)
        self.commit.moves.append(MovedSpans(move, source.first_seq, copies))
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
