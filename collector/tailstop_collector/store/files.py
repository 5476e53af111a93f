"""Rows written as Parquet, CSV or JSON, a batch at a time."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa

Format = Literal["parquet", "csv", "json"]

MEDIA_TYPES = {"parquet": "application/vnd.apache.parquet", "csv": "text/csv", "json": "application/json"}
# What a spreadsheet would run, the full-width forms included.
FORMULA = r"^([\t\r\n]|[\s\pZ\pC]*[-+=@\x{FF0B}\x{FF0D}\x{FF1D}\x{FF20}])"

_json = msgspec.json.Encoder(decimal_format="number").encode


def write(path: Path, format: Format, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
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
