"""Copying a machine's store and ledger to a fleet's. Doing it again adds only what the machine has gained since."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import pyarrow as pa
from msgspec import Struct

from tailstop.config.file import ConfigFile
from tailstop.errors import TailstopError
from tailstop.home import home
from tailstop.ledger import Ledger, copy, open_ledger
from tailstop.ledger.client import FILE_NAME as LEDGER_FILE
from tailstop.ledger.client import open_database
from tailstop.ledger.engine import Engine
from tailstop_collector.ingest.shared import SharedIngest
from tailstop_collector.store import Store
from tailstop_collector.store.clickhouse import ClickHouse
from tailstop_collector.store.clickhouse_edits import ClickHouseEdits, stored_runs, stored_spans
from tailstop_collector.store.owner import Owned
from tailstop_collector.store.tables import RUNS, SPANS, records_in


class Progress(Struct):
    what: str
    done: int
    total: int | None = None


def move() -> Iterator[Progress]:
    """The store goes first, so that the fleet's collectors find the runs that the ledger then tells them of."""
    store_address, ledger_address = (os.environ.get(f"TAILSTOP_{name}", "").strip() for name in ("STORE", "LEDGER"))
    if not (store_address or ledger_address):
        raise TailstopError("say where to: set TAILSTOP_STORE, TAILSTOP_LEDGER or both, as for the fleet's collectors")
    if not (home() / LEDGER_FILE).exists():
        raise TailstopError(f"{home()} holds nothing to move; set TAILSTOP_HOME to the machine's home")
    with ExitStack() as opened:
        try:
            source = opened.enter_context(closing(Store(home(), "")))
        except Owned:
            raise TailstopError(f"a collector is running on {home()}; stop it, and move again") from None
        config_file = ConfigFile()
        ledger = opened.enter_context(closing(open_ledger(config_file, collector=True)))
        if store_address:
            scratch = Path(opened.enter_context(tempfile.TemporaryDirectory()))
            target = opened.enter_context(closing(Store(scratch, store_address)))
            ingest = opened.enter_context(closing(SharedIngest(target, ledger, config_file)))
            assert isinstance(target.database, ClickHouse)
            yield from _copy_store(source, target.database, ingest)
        if ledger_address:
            own = opened.enter_context(closing(Ledger(Engine(open_database()))))
            yield from (Progress(f"ledger: {table}", done) for table, done in copy(own, ledger))


def _copy_store(source: Store, target: ClickHouse, ingest: SharedIngest) -> Iterator[Progress]:
    edits = ClickHouseEdits(target)
    spans, runs = Progress("spans", 0, source.value("SELECT count(*) FROM spans")), Progress("runs", 0, source.count())
    for ids in source.stored_ids():
        standings = edits.standings(ids)
        spans.done += _copy_spans(source, target, ids, edits.take())
        rows = source.rows_of(ids, ", ".join(f'"{name}"' for name in RUNS.names)).cast(RUNS)
        known = [standings[id] for id in rows["id"].to_pylist()]
        newer = [revision > one.revision for revision, one in zip(rows["revision"].to_pylist(), known, strict=True)]
        if any(newer):
            target.insert("run_rows", stored_runs(rows, [one.version + 1 for one in known]).filter(newer))
        ingest.adopt(ids)
        runs.done += len(rows)
        yield from (runs, spans)


def _copy_spans(source: Store, target: ClickHouse, ids: list[str], version: int) -> int:
    """Returns how many these runs have, with those that the target held already."""
    of_runs, params = "FROM spans WHERE run_id IN (SELECT unnest($ids))", {"ids": ids}
    key = "run_id || trace_id || span_id AS key"
    held = set(target.query(f"SELECT {key} {of_runs}", params)["key"].to_pylist())
    count = 0
    with source.database.stream(f"SELECT *, {key} {of_runs} ORDER BY seq", params) as batches:
        for batch in batches:
            count += len(batch)
            missing = pa.array([key not in held for key in batch["key"].to_pylist()], pa.bool_())
            if rows := batch.filter(missing).select(SPANS.names).cast(SPANS):
                details = list(source.details.get_all(rows["seq"].to_pylist()))
                target.insert("span_rows", stored_spans(rows, records_in(rows), details, version))
    return count
