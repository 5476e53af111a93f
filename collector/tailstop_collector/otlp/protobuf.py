"""OTLP requests in protobuf."""

from contextlib import suppress

from google.protobuf.message import DecodeError

from tailstop_collector.otlp import columns, messages, schema
from tailstop_collector.otlp.spans import BadRequest, Batch, Signal, Source

_COLUMNS_FROM = 32  # spans; Arrow's fixed cost is that of reading about so many one by one
_Request = schema.message("Request")


def decode(body: bytes, signal: Signal) -> Batch:
    batch = Batch([], logs=signal == "logs")
    try:
        items, sources = _unwrap(body, batch)
    except DecodeError as error:
        raise BadRequest("the body is not an OTLP protobuf message, or is cut short") from error
    if not batch.logs and len(items) >= _COLUMNS_FROM:
        with suppress(ValueError, DecodeError):  # the spans at fault are found below
            batch.add(columns.spans(items, sources))
            return batch
    read = messages.log if batch.logs else messages.span
    for item, source in zip(items, sources, strict=True):
        try:
            if found := read(item, source):
                batch.add([found])
        except DecodeError:
            batch.reject("an item is not valid protobuf")
    return batch


def _unwrap(body: bytes, batch: Batch) -> tuple[list[bytes], list[Source]]:
    items: list[bytes] = []
    sources: list[Source] = []
    for sent in _Request.FromString(body).resources:
        resource = messages.attributes(sent.resource.attributes)
        for scope in sent.scopes:
            batch.make_room(len(items) + len(scope.items))
            items += scope.items
            sources += [Source(resource, messages.text(scope.scope.name))] * len(scope.items)
    return items, sources
