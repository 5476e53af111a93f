"""From decoded spans to stored and judged runs."""

from tailstop_collector.ingest.ingest import Ingest
from tailstop_collector.store.faults import Overloaded

__all__ = ["Ingest", "Overloaded"]
