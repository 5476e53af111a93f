"""Reads many protobuf spans at once: ptars turns them into Arrow columns, which become Python objects in bulk."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from ptars import HandlerPool

from tailstop_collector.otlp import messages, schema
from tailstop_collector.otlp.spans import EVENTS, STATUS_ERROR, STATUS_MESSAGE, Attributes, ReceivedSpan, Source

_handler = HandlerPool([schema.FILE]).get_for_message(schema.FILE.message_types_by_name["Span"])


def spans(items: list[bytes], sources: list[Source]) -> list[ReceivedSpan]:
    """Raises ValueError or DecodeError when any of the spans is malformed or holds invalid UTF-8."""
    table = _handler.list_to_record_batch(items)
    found = _attributes(table["attributes"])
    if len(table["events"].values):
        for attributes, events in zip(found, table["events"].to_pylist(), strict=True):
            if events:
                attributes[EVENTS] = messages.events(events)
    status = table["status"]
    for attributes, message in zip(found, status.field("message").cast(pa.string()).to_pylist(), strict=True):
        if message:
            attributes[STATUS_MESSAGE] = message
    return list(
        map(
            ReceivedSpan,
            _shared(table["trace_id"], bytes.hex),
            map(bytes.hex, table["span_id"].to_pylist()),
            _shared(table["parent_id"], bytes.hex),
            _shared(table["name"], bytes.decode),
            table["start_ns"].to_pylist(),
            table["end_ns"].to_pylist(),
            [code == STATUS_ERROR for code in status.field("code").to_pylist()],
            found,
            sources,
        )
    )


def _attributes(lists: pa.ListArray) -> list[Attributes]:
    pairs = lists.values
    remaining = zip(_shared(pairs.field("key"), bytes.decode), _values(pairs.field("value")), strict=True)
    return list(map(dict, map(islice, repeat(remaining), lists.value_lengths().to_pylist())))


def _values(column: pa.StructArray) -> list[Any]:
    """Most values are text, so the others are put in among those."""
    texts, *others = column.flatten()
    values: list[Any] = texts.cast(pa.string()).to_pylist()
    for field, other in zip(list(column.type)[1:], others, strict=True):
        if other.null_count < len(other):
            present = other.drop_null().to_pylist()
            if field.type == pa.binary():
                present = [messages.nested(field.name, data) for data in present]
            for place, value in zip(pc.indices_nonzero(other.is_valid()).to_pylist(), present, strict=True):
                values[place] = value
    return values


def _shared(column: pa.BinaryArray, as_text: Callable[[bytes], str]) -> Iterator[str]:
    """Equal texts become one object, which is made, hashed and kept once."""
    encoded = column.dictionary_encode()
    return map(list(map(as_text, encoded.dictionary.to_pylist())).__getitem__, encoded.indices.to_pylist())
