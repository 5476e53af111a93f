"""Erasing runs, for `delete` and for retention."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from tailstop.ledger import Erase, Ledger
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.normalize.record import Record
from tailstop_collector.store import Store
from tailstop_collector.store.errors import STORE_FAULTS, Overloaded
from tailstop_collector.store.tables import records_in

TRACES_AT_ONCE = 2000


class Erased(Struct):
    runs: int = 0
    spans: int = 0


class Erasure(Struct, kw_only=True):
    """The runs that meet all of the conditions given."""

    ids: list[str] = []
    session: str | None = None
    labels: dict[str, str] = {}
    before_ns: int | None = None  # nothing has happened in them since
    spare_running: bool = False

    def where(self) -> tuple[str, dict[str, Any]]:
        conditions: dict[str, tuple[str, Any]] = {
            "ids": ("id IN (SELECT unnest($ids))", self.ids or None),
            "session": ("session = $session", self.session),
            "before": ("least(end_ns, heard_ns) < $before", self.before_ns),
        }
        clauses = [clause for clause, value in conditions.values() if value is not None]
        params = {name: value for name, (_, value) in conditions.items() if value is not None}
        for index, (name, value) in enumerate(self.labels.items()):
            clauses.append(f"labels[$name_{index}] = $value_{index}")
            params |= {f"name_{index}": name, f"value_{index}": value}
        return " AND ".join(clauses + ["status != 'running'"] * self.spare_running) or "false", params

    def in_ledger(self) -> Erase:
        """For runs that sent no spans, and shared accounts. The ledger joins conditions with "or", so it gets one."""
        if sum(map(bool, (self.ids, self.session, self.labels, self.before_ns))) != 1:
            return Erase()
        sessions = [self.session] if self.session else []
        return Erase(run_ids=self.ids, sessions=sessions, labels=self.labels, before_ns=self.before_ns)

    def extent(self, store: Store) -> Erased:
        where, params = self.where()
        return Erased(store.count(where, params), store.value(f"SELECT sum(spans) FROM runs WHERE {where}", params))

    def portions(self, store: Store) -> Iterator[tuple[list[str], int, bool]]:
        """Ids, the `seq` from which their spans lie, and whether they are runs or traces that never became one."""
        for ids, first_seq, _ in store.portions(*self.where()):
            yield ids, first_seq, True
        traces = self._traces(store)
        ids = list(traces)
        for first in range(0, len(ids), TRACES_AT_ONCE):
            part = ids[first : first + TRACES_AT_ONCE]
            yield part, min(traces[id] for id in part), False

    def _traces(self, store: Store) -> dict[str, int]:
        """The traces that are no runs, each with its first `seq`."""
        where, params = "run_id NOT IN (SELECT id FROM runs)", dict[str, Any]()
        if self.before_ns is not None:
            where += " AND end_ns < $before"
            params["before"] = self.before_ns
        if self.ids:
            where += " AND run_id IN (SELECT unnest($ids))"
            params["ids"] = self.ids
        found: set[str] = set()
        with store.stream(f"SELECT run_id, record FROM spans WHERE {where}", params) as batches:
            for batch in batches:
                found.update(record.run_id for record in records_in(batch) if self._names(record))
        return store.first_seqs(list(found))

    def _names(self, record: Record) -> bool:
        return self.session in (None, record.session) and self.labels.items() <= record.labels.items()


class Eraser:
    def __init__(
        self, store: Store, ledger: Ledger, writer: RunWriter, erase_snapshots: Callable[[list[str]], None]
    ) -> None:
        self._store, self._ledger, self._writer, self._erase_snapshots = store, ledger, writer, erase_snapshots

    def erase(self, erasure: Erasure, purge: bool = True) -> Erased:
        """A part at a time, so that spans go on being stored. `purge` also clears the space that the rows took up."""
        erased = Erased()
        if purge:
            self._store.reserve.make_room()
        for ids, first_seq, are_runs in erasure.portions(self._store):
            if are_runs:
                self._ledger.do(Erase(run_ids=ids))
                self._erase_snapshots(ids)
                erased.runs += len(ids)
            erased.spans += self._writer.erase(ids, first_seq, forget_routing=purge)
        if purge:
            self._ledger.do(erasure.in_ledger())
            try:
                self._store.purge()
            except STORE_FAULTS as error:
                raise Overloaded(
                    f"the runs and their text are gone, but their names may remain in unused parts of a file ({error});"
                    " delete again to clear those"
                ) from error
        return erased
