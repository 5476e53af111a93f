"""Reads many protobuf spans at once: ptars turns them into Arrow columns, which become Python objects in bulk."""

from itertools import islice, repeat
from typing import Any

import numpy as np
import pyarrow as pa
from ptars import HandlerPool

from tailstop_collector.otlp import messages, schema
from tailstop_collector.otlp.spans import EVENTS, STATUS_ERROR, STATUS_MESSAGE, Attributes, Source, Span

_handler = HandlerPool([schema.FILE]).get_for_message(schema.FILE.message_types_by_name["Span"])


def spans(items: list[bytes], sources: list[Source]) -> list[Span]:
    """Raises ValueError or DecodeError when any of the spans is malformed or holds invalid UTF-8."""
    table = _handler.list_to_record_batch(items)
    found = _attributes(table["attributes"])
    if len(table["events"].values):
        for attributes, events in zip(found, table["events"].to_pylist(), strict=True):
            if events:
                attributes[EVENTS] = messages.events(events)
    status = table["status"]
    for attributes, message in zip(found, _texts(status.field("message")), strict=True):
        if message:
            attributes[STATUS_MESSAGE] = message
    return list(
        map(
            Span,
            *(map(bytes.hex, _objects(table[name])) for name in ("trace_id", "span_id", "parent_id")),
            _repeated_texts(table["name"]),
            table["start_ns"].to_numpy().tolist(),
            table["end_ns"].to_numpy().tolist(),
            (status.field("code").to_numpy(zero_copy_only=False) == STATUS_ERROR).tolist(),
            found,
            sources,
        )
    )


def _attributes(lists: pa.ListArray) -> list[Attributes]:
    pairs = lists.values
    remaining = zip(_repeated_texts(pairs.field("key")), _values(pairs.field("value")), strict=True)
    return list(map(dict, map(islice, repeat(remaining), np.diff(lists.offsets.to_numpy()).tolist())))


def _values(column: pa.StructArray) -> list[Any]:
    texts, *others = column.flatten()
    values = texts.cast(pa.string()).to_numpy(zero_copy_only=False)
    for field, other in zip(list(column.type)[1:], others, strict=True):
        if other.null_count == len(other):
            continue
        places, present = np.flatnonzero(other.is_valid().to_numpy(zero_copy_only=False)), other.drop_null()
        if field.type == pa.binary():
            for place, data in zip(places.tolist(), _objects(present), strict=True):
                values[place] = messages.nested(field.name, data)
        else:
            values[places] = present.to_numpy(zero_copy_only=False)
    return _listed(values)


def _repeated_texts(column: pa.BinaryArray) -> list[str]:
    """Equal texts become one object, which is made and hashed once."""
    encoded = column.dictionary_encode()
    distinct = encoded.dictionary.cast(pa.string()).to_numpy(zero_copy_only=False)
    return _listed(distinct[encoded.indices.to_numpy()])


def _texts(column: pa.BinaryArray) -> list[str | None]:
    return _objects(column.cast(pa.string()))


def _objects(column: pa.Array) -> list[Any]:
    return _listed(column.to_numpy(zero_copy_only=False))


def _listed(array: Any) -> list[Any]:
    items: list[Any] = array.tolist()
    return items
