"""The columns of `spans` and `runs`, and the conversions between their rows and structs.

To add a column, add its field. A store that lacks it gains it when it is opened, empty in the rows that are there.
`ingest/upgrade.py` then works out again, from their spans, the rows of `runs` that an earlier format wrote.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa
import xxhash
from msgspec import Struct, structs

from tailstop.core.facts import PEAK_COLUMNS
from tailstop.core.profile import ModelSpend
from tailstop.core.runs import Flag, KillRecord, RunSummary
from tailstop.errors import TailstopError
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.state import FORMAT_VERSION, Bookkeeping, RunRow

Parameters = Mapping[str, Any] | None

_ARROW_TYPES = {
    int: pa.int64(),
    float: pa.float64(),
    int | None: pa.int64(),
    float | None: pa.float64(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    datetime: pa.timestamp("us", "UTC"),
    list[str]: pa.list_(pa.string()),
    tuple[str, ...]: pa.list_(pa.string()),
    dict[str, str]: pa.map_(pa.string(), pa.string()),
}


def check_format(found: int, place: object) -> None:
    if found > FORMAT_VERSION:
        raise TailstopError(f"{place} has format {found}, and this Tailstop reads up to {FORMAT_VERSION}; upgrade it")


class Rows(Struct):
    spans: pa.RecordBatch
    runs: pa.RecordBatch
    replaced: list[int]  # the revisions of the stored rows that `runs` succeed


def _columns(shape: type[Struct], names: Sequence[str]) -> list[tuple[str, pa.DataType]]:
    types = {field.name: field.type for field in structs.fields(shape)}
    return [(name, _ARROW_TYPES.get(types[name], pa.string())) for name in names]


# What SQL can see of a span. The whole Record is in the column `record`, and its text is outside the table.
_RECORD_FIELDS = [
    *("run_id", "trace_id", "span_id", "parent_id", "name", "kind", "counted", "start_ns", "end_ns", "failed"),
    *("agent", "worker", "depth", "state", "model", "tool", "mark", "mark_name", "guard", "actions"),
    *("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "context_tokens"),
    *("cost_nanos", "estimated", "arguments", "result", "reply"),
]
_RECORD = pa.struct(_columns(Record, _RECORD_FIELDS))
_record_values = attrgetter(*_RECORD_FIELDS)
_pack_record = msgspec.msgpack.Encoder().encode
_unpack_record = msgspec.msgpack.Decoder(Record).decode

# `seq` grows with every span stored, so a bound on it lets a query skip most of the table.
SPANS = pa.schema([*_RECORD, ("seq", pa.int64()), ("record", pa.binary())])


def span_rows(records: Sequence[Record], first_seq: int) -> pa.RecordBatch:
    columns = pa.array(list(map(_record_values, records)), _RECORD).flatten()
    seqs = pa.arange(first_seq, first_seq + len(records))
    return pa.record_batch([*columns, seqs, pa.array(list(map(_pack_record, records)), pa.binary())], schema=SPANS)


def placed(rows: list[pa.RecordBatch], records: Sequence[Record], first_seq: int) -> pa.RecordBatch:
    """Fills in the run, `counted` and `seq` of rows that were built before the writer decided those."""
    settled = {
        "run_id": pa.array([record.run_id for record in records], pa.string()),
        "counted": pa.array([record.counted for record in records], pa.bool_()),
        "seq": pa.arange(first_seq, first_seq + len(records)),
    }
    made = pa.concat_batches(rows or [span_rows([], 0)])
    return pa.record_batch([settled[name] if name in settled else made[name] for name in SPANS.names], schema=SPANS)


def records_in(rows: pa.Table | pa.RecordBatch) -> list[Record]:
    records = list(map(_unpack_record, rows["record"].to_pylist()))
    for record, run_id in zip(records, rows["run_id"].to_pylist(), strict=True):
        record.run_id = run_id  # the span may have moved since it was packed
    return records


# For each model or tool, a row has its name and then these figures.
_MODEL_USE = ["steps", "errors", "input_tokens", "output_tokens", "cost_nanos", "busy_ns"]
_TOOL_USE = ["uses", "errors", "busy_ns"]

_PLAIN_FIELDS = [name for name in RunSummary.__struct_fields__ if name not in ("kill", "flags", "ended", *PEAK_COLUMNS)]
_plain_values = attrgetter(*_PLAIN_FIELDS)
_NO_KILL = (None,) * len(KillRecord.__struct_fields__)
_unpack_flags = msgspec.json.Decoder(list[Flag]).decode


def _use(figures: Sequence[str], names: Sequence[str] = ("name",)) -> pa.DataType:
    texts = ((name, pa.string()) for name in names)
    return pa.list_(pa.struct([*texts, *((figure, pa.int64()) for figure in figures)]))


RUNS = pa.schema(
    [
        *_columns(RunSummary, _PLAIN_FIELDS),
        *((f"kill_{name}", kind) for name, kind in _columns(KillRecord, KillRecord.__struct_fields__)),
        ("flags", pa.string()),
        ("flagged_rules", pa.list_(pa.string())),
        *((name, pa.int64()) for name in PEAK_COLUMNS),
        ("id_key", pa.int64()),
        ("model_use", _use(_MODEL_USE)),
        ("tool_use", _use(_TOOL_USE)),
        *_columns(Bookkeeping, Bookkeeping.__struct_fields__),
        ("parts", _use(["added_tokens", "carried_tokens", "nanos"], ["kind", "tool"])),
        ("waste", _use(["steps", "nanos"], ["kind", "subject"])),
        ("waste_kinds", pa.list_(pa.string())),
        ("model_spend", _use(ModelSpend.__struct_fields__)),
    ]
)
NULLABLE = {
    *(field.name for field in structs.fields(RunSummary) if field.default is None),
    *(name for name in RUNS.names if name.startswith("kill_")),
}
_RUN_ROW = pa.struct(RUNS)
RUN_COLUMNS = ", ".join(
    f'"{name}"' for name in RUNS.names if name in RunSummary.__struct_fields__ or name.startswith("kill_")
)


def key_of(run_id: str) -> int:
    """Among half a million runs, a number is found ten times as fast as a text."""
    return xxhash.xxh3_64_intdigest(run_id.encode(errors="replace")) >> 1


def _run_values(row: RunRow) -> tuple[Any, ...]:
    run = row.run
    return (
        *_plain_values(run),
        *(structs.astuple(run.kill) if run.kill else _NO_KILL),
        msgspec.json.encode(run.flags),
        [flag.rule for flag in run.flags],
        *row.peaks,
        key_of(run.id),
        row.models,
        row.tools,
        *structs.astuple(row.bookkeeping),
        *structs.astuple(row.spending),
    )


def run_rows(rows: list[RunRow]) -> pa.RecordBatch:
    return pa.RecordBatch.from_struct_array(pa.array(list(map(_run_values, rows)), _RUN_ROW))


def runs_in(rows: pa.Table | pa.RecordBatch) -> list[RunSummary]:
    """`rows` has at least RUN_COLUMNS."""
    return [_run(row) for row in rows.to_pylist()]


def _run(row: dict[str, Any]) -> RunSummary:
    row["labels"] = dict(row["labels"])
    row["flags"] = _unpack_flags(row["flags"])
    if row["kill_rule"] is not None:
        row["kill"] = KillRecord(*(row[f"kill_{name}"] for name in KillRecord.__struct_fields__))
    return msgspec.convert(row, RunSummary)


FRAME_BYTES = 1 << 20  # unpacked; reading one span costs a whole frame
_codec = pa.Codec("zstd", 1)
_parse = msgspec.msgpack.Decoder(list[bytes]).decode


class DetailFrame(Struct, gc=False):
    """The attributes of consecutive spans, compressed together."""

    spans: int
    size: int  # unpacked
    data: bytes

    @classmethod
    def of(cls, details: Sequence[bytes]) -> "DetailFrame":
        plain = msgspec.msgpack.encode(details)
        return cls(len(details), len(plain), _codec.compress(plain, asbytes=True))

    def details(self) -> list[bytes]:
        return _parse(_codec.decompress(self.data, self.size))


def frames_of(details: Sequence[bytes]) -> list[DetailFrame]:
    frames, first, size = [], 0, 0
    for end, length in enumerate(map(len, details), 1):
        size += length
        if size >= FRAME_BYTES or end == len(details):
            frames.append(DetailFrame.of(details[first:end]))
            first, size = end, 0
    return frames
