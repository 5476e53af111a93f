"""The runs heard from lately. Any other is read back from the store when a span of it arrives."""

from collections import OrderedDict
from collections.abc import Collection, Iterable

from tailstop.ledger import GetRuns, Ledger
from tailstop_collector.runs.state import Tracked
from tailstop_collector.store import Store
from tailstop_collector.store.store import LAST_SEQ

# In spans, of about a kilobyte each. A run costs RUN_WEIGHT more.
MAX_OPEN_WEIGHT = 120_000
MAX_ENDED_WEIGHT = 10_000
RUN_WEIGHT = 6
_SIEVE_BITS = 27


class Sieve:
    """A Bloom filter: it may say that it holds what it does not, never the reverse."""

    def __init__(self) -> None:
        self._bytes = bytearray(1 << _SIEVE_BITS - 3)

    def add(self, name: str) -> None:
        index, bits = self._place(name)
        self._bytes[index] |= bits

    def __contains__(self, name: str) -> bool:
        index, bits = self._place(name)
        return self._bytes[index] & bits == bits

    def _place(self, name: str) -> tuple[int, int]:
        code = hash(name)
        return (code >> 9) % len(self._bytes), 1 << (code & 7) | 1 << (code >> 3 & 7) | 1 << (code >> 6 & 7)


class Shelf:
    """Runs in the order of their last use."""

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


class Cache:
    """A run that is taken and never put back, because its commit failed, is read from the store the next time."""

    def __init__(self, store: Store, ledger: Ledger) -> None:
        self._store, self._ledger = store, ledger
        self._open, self._ended = Shelf(MAX_OPEN_WEIGHT), Shelf(MAX_ENDED_WEIGHT)
        # The ids of stored runs and their sessions. With it a new run, the usual case, costs no query.
        self._stored = Sieve()

    def learn_ids(self) -> None:
        for sql in ("SELECT DISTINCT run_id FROM spans", "SELECT DISTINCT session FROM runs WHERE by_session"):
            with self._store.database.stream(sql) as batches:
                for batch in batches:
                    for name in batch[0].to_pylist():
                        self._stored.add(name)

    def may_hold(self, name: str) -> bool:
        return name in self._stored

    def take(self, ids: Collection[str], next_seq: int) -> dict[str, Tracked]:
        """A run that is not stored comes back empty."""
        runs = {id: run for id in ids if (run := self._open.take(id) or self._ended.take(id))}
        if missing := [id for id in ids if id not in runs]:
            stored = self._load([id for id in missing if self.may_hold(id)])
            runs |= {id: stored.get(id) or Tracked(id, next_seq) for id in missing}
            for id, state in self._ledger.do(GetRuns(missing)).items():
                runs[id].memo.heed(state)
        return runs

    def put(self, runs: Iterable[Tracked]) -> None:
        for run in runs:
            if run.records:
                self._stored.add(run.id)
                if run.summary.by_session:
                    self._stored.add(run.summary.session)
                (self._ended if run.summary.ended else self._open).put(run)

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._open.take(id)
            self._ended.take(id)

    def _load(self, ids: list[str]) -> dict[str, Tracked]:
        if not ids:
            return {}
        rows = self._store.rows_of(ids, "id, first_seq, revision, heard_ns, memo").to_pylist()
        runs = {row["id"]: Tracked(*row.values()) for row in rows}
        rowless = self._store.first_seqs([id for id in ids if id not in runs])
        runs |= {id: Tracked(id, first_seq) for id, first_seq in rowless.items()}
        if runs:
            first_seq = min(run.first_seq for run in runs.values())
            last_seq = max(run.revision or LAST_SEQ for run in runs.values())
            for id, records in self._store.records(list(runs), first_seq, last_seq).items():
                runs[id].restore(records)
        return runs
