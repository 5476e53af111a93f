"""Where spans and runs are kept, and how they are read back."""

import os
from pathlib import Path

from tailstop.errors import TailstopError
from tailstop_collector.store.base import Store
from tailstop_collector.store.duckdb.store import DuckDBStore
from tailstop_collector.store.errors import Overloaded

__all__ = ["Overloaded", "Store", "open_store"]


def open_store(home: Path, address: str | None = None) -> Store:
    """In ClickHouse at `address`, which is TAILSTOP_STORE unless given. If that is empty, in the home's files."""
    address = os.environ.get("TAILSTOP_STORE", "").strip() if address is None else address
    if not address:
        return DuckDBStore(home)
    try:
        from tailstop_collector.store.clickhouse.store import ClickHouseStore
    except ImportError as error:
        raise TailstopError("a ClickHouse store needs Tailstop's `fleet` extra: pip install '.[fleet]'") from error
    return ClickHouseStore(home, address)
