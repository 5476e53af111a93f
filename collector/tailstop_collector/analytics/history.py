"""Stored runs, put together again for a replay."""

from collections.abc import Iterator

from tailstop.core.events import Event
from tailstop.core.runs import RunSummary
from tailstop_collector.runs.assemble import Assembly
from tailstop_collector.store import Store
from tailstop_collector.store.tables import RUN_COLUMNS, Parameters, runs_in


def stored_events(
    store: Store, where: str = "true", params: Parameters = None
) -> Iterator[tuple[RunSummary, list[Event]]]:
    """Each run with its events, in the order in which ingest shows them to the meter."""
    for ids, first_seq, last_seq in store.portions(where, params):
        records = store.records(ids, first_seq, last_seq)
        for run in runs_in(store.rows_of(ids, RUN_COLUMNS)):
            assembly = Assembly()
            assembly.add(records.pop(run.id, []))
            yield run, assembly.events
