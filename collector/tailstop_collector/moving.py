"""Copying a machine's store and ledger to a fleet's. Doing it again adds only what the machine has gained since."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec import Struct

from tailstop.config.file import ConfigFile
from tailstop.errors import TailstopError
from tailstop.home import home
from tailstop.ledger import Ledger, copy, open_ledger
from tailstop.ledger.client import FILE_NAME as LEDGER_FILE
from tailstop.ledger.client import open_database
from tailstop.ledger.engine import Engine
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.store.clickhouse.store import ClickHouseStore
from tailstop_collector.store.duckdb.store import DuckDBStore
from tailstop_collector.store.owner import Owned


class CopyProgress(Struct):
    what: str
    done: int
    total: int | None = None


def move() -> Iterator[CopyProgress]:
    """The store goes first, so that the fleet's collectors find the runs that the ledger then tells them of."""
    store_address, ledger_address = (os.environ.get(f"TAILSTOP_{name}", "").strip() for name in ("STORE", "LEDGER"))
    if not (store_address or ledger_address):
        raise TailstopError("say where to: set TAILSTOP_STORE, TAILSTOP_LEDGER or both, as for the fleet's collectors")
    if not (home() / LEDGER_FILE).exists():
        raise TailstopError(f"{home()} holds nothing to move; set TAILSTOP_HOME to the machine's home")
    with ExitStack() as opened:
        try:
            source = opened.enter_context(closing(DuckDBStore(home())))
        except Owned:
            raise TailstopError(f"a collector is running on {home()}; stop it, and move again") from None
        config_file = ConfigFile()
        ledger = opened.enter_context(closing(open_ledger(config_file, collector=True)))
        if store_address:
            yield from _copy_store(source, store_address, ledger, config_file)
        if ledger_address:
            own = opened.enter_context(closing(Ledger(Engine(open_database()))))
            yield from (CopyProgress(f"ledger: {table}", done) for table, done in copy(own, ledger))


def _copy_store(source: DuckDBStore, address: str, ledger: Ledger, config_file: ConfigFile) -> Iterator[CopyProgress]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as opened:
        target = opened.enter_context(closing(ClickHouseStore(Path(scratch), address)))
        writer = opened.enter_context(closing(RunWriter(target, ledger, config_file)))
        spans = CopyProgress("spans", 0, source.value("SELECT count(*) FROM spans"))
        runs = CopyProgress("runs", 0, source.count())
        for ids in source.stored_ids():
            writer.resolve(target.copy_from(source, ids))
            spans.done += source.value("SELECT count(*) FROM spans WHERE run_id IN (SELECT unnest($ids))", {"ids": ids})
            runs.done += len(source.rows_of(ids, "id"))
            yield from (runs, spans)
