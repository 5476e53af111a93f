"""What the rest of the collector asks of ingest. Its methods may be called from any thread but the writer's."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.meter import Baselines
from tailstop.core.runs import Outcome
from tailstop.ledger import Changes, Erase, Kill, Ledger
from tailstop_collector.ingest.cache import Cache
from tailstop_collector.ingest.change import Change
from tailstop_collector.ingest.erasure import Erased, Erasure, forget_snapshots
from tailstop_collector.ingest.intake import Intake, Reader
from tailstop_collector.ingest.sidecar import Sidecar
from tailstop_collector.ingest.writer import Delivery, Writer, promise
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import Batch, Signal
from tailstop_collector.runs.assign import Router
from tailstop_collector.runs.judging import Judging
from tailstop_collector.runs.state import silent_ending, unpack_memo
from tailstop_collector.store import Store
from tailstop_collector.store.edits import Edits
from tailstop_collector.store.faults import Overloaded
from tailstop_collector.store.tables import records_in

if TYPE_CHECKING:
    from tailstop_collector.store.clickhouse_edits import ClickHouseEdits

ROUTER_MEMORY_SPANS = 50_000  # replayed to a new router, which links spans that arrive apart
RETENTION_EVERY_NS = 60 * NS_PER_SECOND
NS_PER_DAY = 86_400 * NS_PER_SECOND


@dataclass
class Counts:
    writer: Writer
    spans: int = 0
    resent: int = 0
    refused: int = 0  # requests

    @property
    def queued_spans(self) -> int:
        return self.writer.queued_spans


class Ingest:
    def __init__(self, store: Store, ledger: Ledger, config_file: ConfigFile) -> None:
        self._store, self._ledger, self._config_file = store, ledger, config_file
        self.baselines: Baselines = {}
        config = config_file.current()
        self._judging = Judging(config, self.baselines, ledger)
        self._reader, self._sidecar = Reader(config), Sidecar()
        threading.Thread(target=self._reader.prices.warm, daemon=True).start()  # or the first span would wait for it
        self._edits, self._cache = self._open()
        self._router: Router | None = None
        self._ledger_cursor = store.value("SELECT ledger_cursor FROM meta")
        self._clocks_due = 0.0
        self._retained: tuple[float | None, int] = None, 0  # the setting that was last applied, and when
        self._writer = Writer(self._write, self._recover)
        self.counts = Counts(self._writer)

    @property
    def healthy(self) -> bool:
        return self._writer.healthy

    def close(self) -> None:
        self._writer.close()
        self._sidecar.close()

    def submit(self, batch: Batch, live: bool = True) -> Future[None]:
        """Done when the spans are on disk and queries show them. Spans that are not `live` kill and charge nothing."""
        with self._counting_refusal():
            self._writer.check_room(len(batch.spans))
            return self._deliver(self._current_reader().read(batch), live)

    def receive(self, body: bytes, content_type: str, signal: Signal, live: bool = True) -> tuple[Future[None], Intake]:
        """`submit` for a request that is not decoded yet, which can be done on another core."""
        with self._counting_refusal():
            self._writer.check_room(1)
            reader = self._current_reader()
            intake = self._sidecar.read(reader.config, body, content_type, signal)
            intake = intake or reader.read(decode(body, content_type, signal))
            return self._deliver(intake, live), intake

    def tick(self, now_ns: int) -> None:
        config = self._config_file.current()
        if not self.healthy:
            self._writer.call(self._writer.mend)
        try:
            self.sync_ledger()
            self._watch_clocks(now_ns)
            self._end_silent_runs(config, now_ns)
            self._retain(config.retention_days, now_ns)
        except Overloaded:
            self._writer.call(self._writer.mend)  # so that a failure shows in `healthy` although no span arrives
            raise

    def sync_ledger(self) -> None:
        """Kills, resumes and flags show in `runs` when this returns. It waits for the writer only if there are any."""
        while self.healthy and self._ledger.do(Changes(self._ledger_cursor)).runs:
            self._writer.call(self._heed_ledger)

    def kill(self, run_id: str, by: str, reason: str) -> None:
        """A person's kill."""

        def work() -> None:
            with self._change() as change:
                kill = Kill(run_id, reason=reason, by=by)
                if not (stored := change.stored([run_id])):
                    self._ledger.do(kill)
                for run in stored:
                    change.judging.kill(run, kill)
                    change.touch(run)

        self._writer.call(work)

    def set_outcome(self, run_id: str, outcome: Outcome | None) -> None:
        def work() -> None:
            with self._change() as change:
                for run in change.stored([run_id]):
                    run.memo.outcome = outcome
                    change.touch(run)

        self._writer.call(work)

    def rebuild(self) -> int:
        """Works out each run's row again from its spans, and returns the number of runs. It kills nothing."""

        def work(ids: list[str]) -> None:
            with self._change() as change:
                change.rebuild(ids)

        for ids in self._store.stored_ids():
            self._writer.call(partial(work, ids))
        return self._store.count()

    def erase(self, erasure: Erasure, purge: bool = True) -> Erased:
        """A part at a time, so that spans go on being stored. `purge` also clears the space that the rows took up."""

        def work(ids: list[str], first_seq: int) -> int:
            self._cache.forget(ids)
            self._router = None if purge else self._router  # it remembers the runs' sessions
            return self._edits.erase(ids, first_seq, self._edits.next_seq)

        erased = Erased()
        for ids, first_seq, are_runs in erasure.portions(self._store):
            if are_runs:
                self._ledger.do(Erase(run_ids=ids))
                forget_snapshots(self._config_file.current(), ids)
            erased.spans += self._writer.call(partial(work, ids, first_seq))
            erased.runs += len(ids) if are_runs else 0
        if purge:
            self._ledger.do(erasure.in_ledger())
            try:
                self._store.purge()
            except (Overloaded, sqlite3.Error, OSError) as error:
                raise Overloaded(
                    f"the runs and their text are gone, but their names may remain in unused parts of a file ({error});"
                    " delete again to clear those"
                ) from error
        return erased

    def _open(self) -> tuple["Edits | ClickHouseEdits", Cache]:
        edits, cache = Edits(self._store), Cache(self._store, self._ledger)
        cache.learn_ids()
        return edits, cache

    def _current_reader(self) -> Reader:
        if self._reader.config is not (config := self._config_file.current()):
            self._reader = Reader(config)
        return self._reader

    def _deliver(self, intake: Intake, live: bool) -> Future[None]:
        done: Future[None] = promise()
        if intake.records:
            done.add_done_callback(self._count_refusal)
            self._writer.deliver(Delivery(intake.records, intake.rows, intake.frames, live, done))
        else:
            done.set_result(None)
        return done

    @contextmanager
    def _counting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Overloaded:
            self.counts.refused += 1
            raise

    def _count_refusal(self, done: Future[None]) -> None:
        self.counts.refused += done.exception() is not None

    def _end_silent_runs(self, config: Config, now_ns: int) -> None:
        for unnamed in (True, False):
            status, seconds = silent_ending(unnamed, config)
            where = "status = 'running' AND unnamed = $unnamed AND heard_ns <= $latest"
            params = {"unnamed": unnamed, "latest": max(0, now_ns - int(seconds * NS_PER_SECOND))}
            if self._store.count(where, params):
                self._writer.call(partial(self._edits.set_status, status, where, params))

    def _watch_clocks(self, now_ns: int) -> None:
        """Tries copies of the facts here, and troubles the writer only with the runs on which something trips."""
        if time.monotonic() < self._clocks_due:
            return
        judging, watched = self._current_judging(), "FROM runs WHERE status = 'running' AND NOT guarded"
        tasks = self._store.query(f"SELECT DISTINCT task {watched}")["task"].to_pylist()
        if not (tasks := list(filter(judging.watches_clock, tasks))):
            return
        sql = (
            f"SELECT id, task, labels, end_ns - heard_ns AS lead_ns, memo {watched} AND task IN (SELECT unnest($tasks))"
        )
        began = time.thread_time()
        with self._store.database.stream(sql, {"tasks": tasks}) as batches:
            due = [
                row["id"]
                for batch in batches
                for row in batch.to_pylist()
                if judging.by_clock(unpack_memo(row["memo"]), row["task"], dict(row["labels"]), now_ns + row["lead_ns"])
            ]
        if (spent := time.thread_time() - began) > 0.1:  # so many runs are open that this could starve ingest
            self._clocks_due = time.monotonic() + 10 * spent
        for first in range(0, len(due), 500):
            self._writer.call(partial(self._judge_by_clock, due[first : first + 500], now_ns))

    def _retain(self, days: float | None, now_ns: int) -> None:
        if days and (days != self._retained[0] or now_ns - self._retained[1] >= RETENTION_EVERY_NS):
            self._retained = days, now_ns
            self.erase(Erasure(before_ns=max(0, now_ns - int(days * NS_PER_DAY)), spare_running=True), purge=False)

    def _current_judging(self) -> Judging:
        config, judging = self._config_file.current(), self._judging
        if judging.config is not config or judging.baselines is not self.baselines:
            self._judging = judging = Judging(config, self.baselines, self._ledger)
        return judging

    # The rest runs on the writer's thread.

    @contextmanager
    def _change(self) -> Iterator[Change]:
        change = Change(self._cache, self._edits, self._current_judging())
        yield change
        change.finish()

    def _write(self, group: list[Delivery]) -> None:
        if not self._edits.has_room():
            raise Overloaded(f"the disk that holds {self._store.folder} is full")
        records = [record for delivery in group for record in delivery.records]
        self._router = self._router or self._new_router()
        with self._change() as change:
            change.move(self._router.route(records))
            change.add(group)
        self.counts.spans += len(change.commit.records)
        self.counts.resent += len(records) - len(change.commit.records)

    def _new_router(self) -> Router:
        router = Router(self._runs_of_session)
        newest = f"SELECT seq FROM spans ORDER BY seq DESC LIMIT {ROUTER_MEMORY_SPANS}"
        first_seq = self._store.value(f"SELECT min(seq) FROM ({newest}) AS newest")
        rows = self._store.query("SELECT run_id, record FROM spans WHERE seq >= $seq ORDER BY seq", {"seq": first_seq})
        router.remember(records_in(rows))
        return router

    def _runs_of_session(self, session: str) -> list[tuple[str, int, int]]:
        if not self._cache.may_hold(session):
            return []
        sql = "SELECT id, start_ns, end_ns FROM runs WHERE by_session AND session = $session"
        return [tuple(row.values()) for row in self._store.query(sql, {"session": session}).to_pylist()]

    def _heed_ledger(self) -> None:
        changed = self._ledger.do(Changes(self._ledger_cursor))
        states = {state.id: state for state in changed.runs}
        with self._change() as change:
            for run in change.stored(states):
                run.memo.heed(states[run.id])
                change.touch(run)
            change.commit.ledger_cursor = changed.cursor
        self._ledger_cursor = changed.cursor

    def _judge_by_clock(self, ids: list[str], now_ns: int) -> None:
        with self._change() as change:
            for run in change.stored(ids):
                summary, run_now_ns = run.summary, now_ns + run.summary.end_ns - run.heard_ns
                for verdict in change.judging.by_clock(run.memo, summary.task, summary.labels, run_now_ns):
                    run.memo.fold.note(verdict)
                    change.judging.act(run, verdict)
                    change.touch(run)

    def _recover(self) -> None:
        self._router = None  # it has seen spans that were not stored
        self._edits.recover()
