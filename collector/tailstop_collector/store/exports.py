"""Runs, steps and the answers to a user's SQL, as files."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tailstop.core.facts import PEAK_COLUMNS
from tailstop.core.runs import Entry, Run
from tailstop.errors import TailstopError
from tailstop_collector.store import files, trajectory
from tailstop_collector.store.store import OF_RUNS, Store
from tailstop_collector.store.tables import RUN_COLUMNS, Parameters

QUESTION_SECONDS = 30
MAX_ANSWER_BYTES = 1 << 30


def export_runs(store: Store, where: str, params: Parameters, path: Path, format: files.Format) -> None:
    peaks = ", ".join(name for name in PEAK_COLUMNS if name not in Run.__struct_fields__)
    sql = f"SELECT {RUN_COLUMNS}, {peaks} FROM runs WHERE {where} ORDER BY started_at, id"
    with store.database.stream(sql, params) as batches:
        files.write(path, format, batches.schema, batches)


def export_steps(store: Store, where: str, params: Parameters, path: Path, format: files.Format) -> None:
    """A row for each entry of each run's trajectory."""
    entries = trajectory.entries(f"SELECT * FROM spans WHERE {OF_RUNS}")
    columns = ", ".join(f'entries."{name}"' for name in Entry.__struct_fields__)
    sql = f"""
        SELECT run_id, task, {columns} FROM ({entries}) AS entries
        JOIN (SELECT id, task FROM runs WHERE revision >= $first_seq) AS named ON id = run_id
        ORDER BY run_id, position"""

    def rows(ids: list[str], first_seq: int, last_seq: int) -> pa.Table:
        return store.query(sql, {"ids": ids, "first_seq": first_seq, "last_seq": last_seq})

    batches = (batch for portion in store.portions(where, params) for batch in rows(*portion).to_batches())
    files.write(path, format, rows([""], 0, 0).schema, batches)


def answer_question(store: Store, sql: str, path: Path, format: files.Format) -> None:
    with store.database.ask(sql, QUESTION_SECONDS) as batches:
        files.write(path, format, batches.schema, _bounded(batches))


def _bounded(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    size = 0
    for batch in batches:
        size += batch.nbytes
        if size > MAX_ANSWER_BYTES:
            raise TailstopError(f"the answer is larger than {MAX_ANSWER_BYTES >> 30} GiB; narrow it, or use export")
        yield batch
