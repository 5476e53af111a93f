"""The runs heard from lately. Any other is read back from the store when a span of it arrives."""

from collections import OrderedDict
from collections.abc import Collection, Iterable

from tailstop.ledger import GetRuns
from tailstop_collector.ingest.ledger_backlog import LedgerBacklog
from tailstop_collector.runs.state import Tracked
from tailstop_collector.store import Store
from tailstop_collector.store.base import StoredRun

# In spans, of about a kilobyte each. A run costs RUN_WEIGHT more.
MAX_OPEN_WEIGHT = 120_000
MAX_ENDED_WEIGHT = 10_000
RUN_WEIGHT = 6


class _RunLru:
    """An exact LRU cache. `LruCache` drops half of its entries at once, and each would cost a query here."""

    def __init__(self, capacity: int) -> None:
        self._runs: OrderedDict[str, Tracked] = OrderedDict()
        self._room = capacity

    def take(self, run_id: str) -> Tracked | None:
        if run := self._runs.pop(run_id, None):
            self._room += len(run.records) + RUN_WEIGHT
        return run

    def put(self, run: Tracked) -> None:
        """The newest stays even if it is too large by itself."""
        self._runs[run.id] = run
        self._room -= len(run.records) + RUN_WEIGHT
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
                runs[id].memo.heed(state)
        return runs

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
    if stored.row_is_stale:
        run.forget_fold()
    return run
