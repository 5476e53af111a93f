"""What happens to stored runs as time passes: time limits trip, silent runs end, and old runs are erased."""

import time
from collections import defaultdict
from functools import partial

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND
from tailstop_collector.ingest.changeset import Changeset
from tailstop_collector.ingest.erase import Eraser, Erasure
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.runs.state import silence_limit_ns, status_after_silence, unpack_memo
from tailstop_collector.runs.tally import RunFigures
from tailstop_collector.store import Overloaded, Store

RETENTION_EVERY_NS = 60 * NS_PER_SECOND
NS_PER_DAY = 86_400 * NS_PER_SECOND
LONGEST_REST_NS = 10 * NS_PER_SECOND


class Upkeep:
    def __init__(self, store: Store, writer: RunWriter, eraser: Eraser, config_file: ConfigFile) -> None:
        self._store, self._writer, self._eraser, self._config_file = store, writer, eraser, config_file
        self._clocks_due = 0.0
        self._resting = range(0)  # the times at which no scan is due
        self._retained: tuple[float | None, int] = None, 0  # the setting that was last applied, and when

    def tick(self, now_ns: int) -> None:
        queue = self._writer.queue
        if not queue.healthy:
            queue.call(queue.recover)
        try:
            self._writer.sync_ledger()
            if now_ns not in self._resting:
                self._scan(now_ns)
        except Overloaded:
            queue.call(queue.recover)  # so that a failure shows in `healthy` although no span arrives
            raise

    def _scan(self, now_ns: int) -> None:
        config, began = self._config_file.current(), time.monotonic_ns()
        self._watch_clocks(now_ns)
        self._end_silent_runs(config, now_ns)
        self._retain(config.retention_days, now_ns)
        rest_ns = self._store.scan_rest * (time.monotonic_ns() - began)
        self._resting = range(now_ns, now_ns + min(rest_ns, LONGEST_REST_NS))

    def _end_silent_runs(self, config: Config, now_ns: int) -> None:
        for unnamed in (True, False):
            where = "status = 'running' AND unnamed = $unnamed AND heard_ns <= $latest"
            params = {"unnamed": unnamed, "latest": max(0, now_ns - silence_limit_ns(unnamed, config))}
            if not self._store.count(where, params):  # far cheaper than asking for `memo`
                continue
            by_status, live = defaultdict(list), []
            sql = f"SELECT id, memo, task, steps, cost_nanos FROM runs WHERE {where}"
            with self._store.stream(sql, params) as batches:
                for batch in batches:
                    for row in batch.to_pylist():
                        memo = unpack_memo(row["memo"])
                        by_status[status_after_silence(unnamed, memo)].append(row["id"])
                        if memo.live:
                            live.append(RunFigures(row["task"], True, row["steps"], row["cost_nanos"]))
            for status, ids in by_status.items():
                # The condition is tested again, since a span may have arrived meanwhile.
                still_silent = f"{where} AND id IN (SELECT unnest($ids))"
                self._writer.queue.call(partial(self._store.set_status, status, still_silent, {**params, "ids": ids}))
            for figures in live:
                self._writer.tally.replace(None, figures)

    def _watch_clocks(self, now_ns: int) -> None:
        """Tests time limits on copies of the stored facts, and hands the writer only the runs that pass one."""
        if time.monotonic() < self._clocks_due:
            return
        judging, watched = self._writer.judging(), "FROM runs WHERE status = 'running' AND NOT guarded"
        tasks = self._store.query(f"SELECT DISTINCT task {watched}")["task"].to_pylist()
        if not (tasks := list(filter(judging.watches_clock, tasks))):
            return
        sql = (
            f"SELECT id, task, labels, end_ns - heard_ns AS lead_ns, memo {watched} AND task IN (SELECT unnest($tasks))"
        )
        began = time.thread_time()
        with self._store.stream(sql, {"tasks": tasks}) as batches:
            due = [
                row["id"]
                for batch in batches
                for row in batch.to_pylist()
                if judging.by_clock(unpack_memo(row["memo"]), row["task"], dict(row["labels"]), now_ns + row["lead_ns"])
            ]
        if (spent := time.thread_time() - began) > 0.1:  # so many runs are open that this could starve ingest
            self._clocks_due = time.monotonic() + 10 * spent
        for first in range(0, len(due), 500):
            self._writer.edit(partial(_judge_by_clock, due[first : first + 500], now_ns))

    def _retain(self, days: float | None, now_ns: int) -> None:
        if days and (days != self._retained[0] or now_ns - self._retained[1] >= RETENTION_EVERY_NS):
            self._retained = days, now_ns
            too_old = Erasure(before_ns=max(0, now_ns - int(days * NS_PER_DAY)), spare_running=True)
            self._eraser.erase(too_old, purge=False)


def _judge_by_clock(ids: list[str], now_ns: int, change: Changeset) -> None:
    for run in change.stored(ids):
        summary, run_now_ns = run.summary, now_ns + run.summary.end_ns - run.heard_ns
        for verdict in change.judging.by_clock(run.memo, summary.task, summary.labels, run_now_ns):
            run.memo.fold.note(verdict)
            change.judging.act(run, verdict)
            change.touch(run)
