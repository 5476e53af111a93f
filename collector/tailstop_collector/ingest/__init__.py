"""From decoded spans to stored and judged runs."""

from tailstop.config.file import ConfigFile
from tailstop.ledger import Ledger
from tailstop_collector.ingest.ingest import Ingest
from tailstop_collector.store import Store
from tailstop_collector.store.duck import DuckDB
from tailstop_collector.store.faults import Overloaded

__all__ = ["Ingest", "Overloaded", "open_ingest"]


def open_ingest(store: Store, ledger: Ledger, config_file: ConfigFile) -> Ingest:
    if isinstance(store.database, DuckDB):
        return Ingest(store, ledger, config_file)
    from tailstop_collector.ingest.shared import SharedIngest

    return SharedIngest(store, ledger, config_file)
