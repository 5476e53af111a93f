"""Runs, steps and the answers to a user's SQL, written as Parquet, CSV or JSON a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa

from tailstop.core.facts import PEAK_COLUMNS
from tailstop.core.runs import RunSummary, TrajectoryEntry
from tailstop.errors import TailstopError
from tailstop_collector.store import trajectory
from tailstop_collector.store.base import OF_RUNS, Store
from tailstop_collector.store.tables import RUN_COLUMNS, Parameters

Format = Literal["parquet", "csv", "json"]

MEDIA_TYPES = {"parquet": "application/vnd.apache.parquet", "csv": "text/csv", "json": "application/json"}
# What a spreadsheet would run, the full-width forms included.
FORMULA = r"^([\t\r\n]|[\s\pZ\pC]*[-+=@\x{FF0B}\x{FF0D}\x{FF1D}\x{FF20}])"

_json = msgspec.json.Encoder(decimal_format="number").encode

QUESTION_SECONDS = 30
MAX_ANSWER_BYTES = 1 << 30
SLICE_BYTES = 4 << 20  # written at a time, since JSON and CSV take many times their rows' memory


def export_runs(store: Store, where: str, params: Parameters, path: Path, format: Format) -> None:
    peaks = ", ".join(name for name in PEAK_COLUMNS if name not in RunSummary.__struct_fields__)
    sql = f"SELECT {RUN_COLUMNS}, {peaks} FROM runs WHERE {where} ORDER BY started_at, id"
    with store.stream(sql, params) as batches:
        _write(path, format, batches.schema, batches)


def export_steps(store: Store, where: str, params: Parameters, path: Path, format: Format) -> None:
    """A row for each entry of each run's trajectory."""
    entries = trajectory.entries(f"SELECT * FROM spans WHERE {OF_RUNS}")
    columns = ", ".join(f'entries."{name}"' for name in TrajectoryEntry.__struct_fields__)
    sql = f"""
        SELECT run_id, task, {columns} FROM ({entries}) AS entries
        JOIN (SELECT id, task FROM runs WHERE revision >= $first_seq) AS named ON id = run_id
        ORDER BY run_id, position"""

    def rows(ids: list[str], first_seq: int, last_seq: int) -> pa.Table:
        return store.query(sql, {"ids": ids, "first_seq": first_seq, "last_seq": last_seq})

    batches = (batch for portion in store.portions(where, params) for batch in rows(*portion).to_batches())
    _write(path, format, rows([""], 0, 0).schema, batches)


def export_table(table: pa.Table, path: Path, format: Format) -> None:
    _write(path, format, table.schema, table.to_batches())


def answer_question(store: Store, sql: str, path: Path, format: Format) -> None:
    with store.ask(sql, QUESTION_SECONDS) as batches:
        _write(path, format, batches.schema, _bounded(batches))


def _bounded(batches: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    size = 0
    for batch in batches:
        size += batch.nbytes
        if size > MAX_ANSWER_BYTES:
            raise TailstopError(f"the answer is larger than {MAX_ANSWER_BYTES >> 30} GiB; narrow it, or use export")
        rows = max(1, len(batch) * SLICE_BYTES // max(batch.nbytes, 1))
        yield from (batch.slice(first, rows) for first in range(0, len(batch), rows))


def _write(path: Path, format: Format, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    {"parquet": _parquet, "csv": _csv, "json": _rows_as_json}[format](path, schema, batches)


def _parquet(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(path, schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)


def _csv(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    from pyarrow import csv

    names = _cells(pa.array(schema.names)).to_pylist()
    types = [_cells(pa.array([], kind)).type for kind in schema.types]
    with csv.CSVWriter(path, pa.schema(zip(names, types, strict=True))) as writer:
        for batch in batches:
            writer.write_batch(pa.record_batch([_cells(column) for column in batch.columns], names))


def _cells(column: pa.Array) -> pa.Array:
    """Numbers and times stay as they are. The rest is text, with an apostrophe before what looks like a formula."""
    from pyarrow import compute

    if pa.types.is_decimal(column.type) or (
        pa.types.is_primitive(column.type) and not pa.types.is_interval(column.type)
    ):
        return column
    if not pa.types.is_string(column.type):
        column = pa.array(map(_text, column.to_pylist(maps_as_pydicts="lossy")), pa.string())
    return compute.replace_substring_regex(column, FORMULA, r"'\1", max_replacements=1)


def _text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else _json(value).decode()


def _rows_as_json(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with path.open("wb") as file:
        file.write(b'{"columns":' + _json(schema.names) + b',"rows":[')
        comma = b""
        for batch in filter(len, batches):
            columns = [column.to_pylist(maps_as_pydicts="lossy") for column in batch.columns]
            file.write(comma + _json(list(zip(*columns, strict=True)))[1:-1])
            comma = b","
        file.write(b"]}")
