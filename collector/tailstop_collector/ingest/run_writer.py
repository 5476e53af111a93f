"""Every change to stored runs. They are all made on one thread, in the same way for every store.

A group of requests is assigned to runs, those runs are taken from the cache or the store, the new spans are added and
judged, and all is committed at once. If another collector wrote the same runs meanwhile, they are written again.
Kills, resumes and flags are the ledger's records. The writer only copies them into the runs' rows.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeVar

from tailstop.config.file import ConfigFile
from tailstop.core.identity import OWNER_LABEL
from tailstop.core.runs import Outcome
from tailstop.core.verdicts import Baselines
from tailstop.ledger import Changes, GetRuns, Ledger, LedgerUnreachable, RunState
from tailstop_collector.ingest.changeset import Changeset, RunCache
from tailstop_collector.ingest.ledger_backlog import LedgerBacklog
from tailstop_collector.ingest.owners import Owners
from tailstop_collector.ingest.write_queue import QueuedRequest, WriteQueue
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assign import Reassignment, Router
from tailstop_collector.runs.judging import Judging
from tailstop_collector.runs.tally import Tally
from tailstop_collector.store import Overloaded, Store
from tailstop_collector.store.base import Conflicts
from tailstop_collector.store.tables import span_rows

Result = TypeVar("Result")

MAX_REWRITES = 12


class RunWriter:
    """Its public methods may be called from any thread but its own."""

    def __init__(self, store: Store, ledger: Ledger, config_file: ConfigFile) -> None:
        self._store, self._ledger, self._config_file = store, ledger, config_file
        self.baselines: Baselines = {}
        self.stored_spans = self.resent_spans = 0
        self.tally = Tally()
        self._backlog = LedgerBacklog(ledger, store.folder)
        self._judging = Judging(config_file.current(), self.baselines, self._backlog)
        self._cache = RunCache(store, self._backlog)
        self._router: Router | None = None
        self._owners = Owners(self._backlog)
        self._ledger_cursor = store.value("SELECT ledger_cursor FROM meta")
        self.queue = WriteQueue(self._write, store.recover, store.gather_seconds)

    def close(self) -> None:
        self.queue.close()

    def judging(self) -> Judging:
        """With the present configuration and baselines."""
        config, judging = self._config_file.current(), self._judging
        if judging.config is not config or judging.baselines is not self.baselines:
            self._judging = judging = Judging(config, self.baselines, self._backlog)
        return judging

    def edit(self, work: Callable[[Changeset], Result]) -> Result:
        """Calls `work` on the writer's thread, and commits the runs that it touched."""
        return self.queue.call(partial(self._edit, work))

    def sync_ledger(self) -> None:
        """Kills, resumes and flags show in `runs` when this returns, unless the store or the ledger is away."""
        with suppress(LedgerUnreachable, Overloaded):
            while self.queue.healthy and (self._ledger.do(Changes(self._ledger_cursor)).runs or self._backlog.pending):
                self.queue.call(self._catch_up_with_ledger)

    def set_outcome(self, run_id: str, outcome: Outcome | None) -> None:
        def work(change: Changeset) -> None:
            for run in change.stored([run_id]):
                run.memo.outcome = outcome
                change.touch(run)

        self.edit(work)

    def rebuild(self) -> int:
        """Works out each run's row again from its spans, and returns the number of runs. It kills nothing."""
        for ids in self._store.stored_ids():
            self.edit(partial(Changeset.rebuild, ids=ids))
        return self._store.count()

    def upgrade(self, ids: list[str]) -> None:
        """It yields to whatever another collector writes of these runs meanwhile."""
        self.queue.call(partial(self._edit, partial(Changeset.upgrade, ids=ids), decisive=False))

    def erase(self, ids: list[str], first_seq: int, *, forget_routing: bool) -> int:
        """Returns the number of spans. The router remembers sessions, and costs a long read to make again."""

        def work() -> int:
            self._cache.forget(ids)
            if forget_routing:
                self._router = None
            return self._store.erase(ids, first_seq)

        return self.queue.call(work)

    def resolve(self, conflicts: Conflicts) -> None:
        """For spans that were put into the store from outside."""
        self.queue.call(partial(self._rewrite, conflicts, set()))

    # The rest runs on the writer's thread.

    def _write(self, group: list[QueuedRequest]) -> None:
        self._store.check_room()
        records = [record for request in group for record in request.records]
        try:
            repeats = self._imported_before(records)
            change = self._changeset(decisive=False)
            owned = [record for record in records if OWNER_LABEL in record.labels]
            if self._owners.keep_apart(change, owned, ("run_id", "trace_id", "session", "spawned")):
                for request in group:
                    request.rows = span_rows(request.records, 0)
            moves = self._route([one for one in records if id(one) not in repeats] if repeats else records)
            self._owners.keep_apart(change, owned, ("run_id",))  # the router may have made up a name, or found one
            change.add(group, moves, repeats)
            change.finish()
        except Exception:
            self._router = None  # it has seen spans that were not stored
            raise
        self.stored_spans += len(change.commit.records)
        self.resent_spans += len(records) - len(change.commit.records)
        if conflicts := self._store.conflicts(change.taken, records):
            self._rewrite(conflicts, {record.run_id for request in group if request.live for record in request.records})

    def _imported_before(self, records: list[Record]) -> set[int]:
        """The `id` of each call from a session log that some run has already. A fork's log repeats its parent's."""
        calls = [record for record in records if record.naming == "session" and record.from_session_log]
        known = self._store.stored_span_ids([call.span_id for call in calls]) if calls else set()
        repeats = set()
        for call in calls:
            if call.span_id in known:
                repeats.add(id(call))
            known.add(call.span_id)
        return repeats

    def _route(self, records: list[Record]) -> list[Reassignment]:
        if self._router is None:
            self._router = Router(lambda session: [run[1:] for run in self._store.runs_of_session(session)])
            self._router.remember(self._store.recent_records())
        if imported := [one for one in records if one.naming == "session" and one.from_session_log and one.metered]:
            self._router.remember(self._store.guarded_steps_like(imported))
        traces, session_runs = self._store.routed_elsewhere(records)
        self._router.learn_traces(traces)
        for session_run in session_runs:
            self._router.learn_stretch(*session_run)
        return self._router.route(records)

    def _rewrite(self, conflicts: Conflicts, live_ids: set[str]) -> None:
        for _ in range(MAX_REWRITES):
            if not conflicts:
                return
            change = self._changeset(decisive=False)
            change.redo(conflicts.stale_runs, conflicts.moves, live_ids)
            change.finish()
            conflicts = self._store.conflicts(change.taken, ())
        raise Overloaded("other collectors keep changing the same runs")

    def _edit(self, work: Callable[[Changeset], Result], decisive: bool = True) -> Result:
        change = self._changeset(decisive=decisive)
        result = work(change)
        change.finish()
        self._rewrite(self._store.conflicts(change.taken, ()), set())
        return result

    def _changeset(self, *, decisive: bool) -> Changeset:
        return Changeset(self._store, self._cache, self.judging(), self.tally, decisive=decisive)

    def _catch_up_with_ledger(self) -> None:
        if self._backlog.pending:
            self._backlog.replay_some(self._refresh)
        changed = self._ledger.do(Changes(self._ledger_cursor))
        if states := {state.id: state for state in changed.runs}:
            self._copy_states(states, states, changed.cursor)
            self._ledger_cursor = changed.cursor

    def _refresh(self, ids: list[str]) -> None:
        """Committing a run also charges its shared budgets."""
        self._copy_states(ids, self._ledger.do(GetRuns(ids)), None)

    def _copy_states(self, ids: Collection[str], states: Mapping[str, RunState], cursor: int | None) -> None:
        def work(change: Changeset) -> None:
            for run in change.stored(ids):
                if run.id in states:
                    run.heed(states[run.id])
                change.touch(run)
            change.commit.ledger_cursor = cursor

        self._edit(work)
