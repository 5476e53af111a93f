"""A request's body, as spans."""

import zlib

from tailstop_collector.otlp import json, limits, protobuf
from tailstop_collector.otlp.spans import MAX_REQUEST_BYTES, BadRequest, Batch, Signal, TooLarge, Unsupported

PROTOBUF = "application/x-protobuf"
JSON = "application/json"
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_MAX_GZIP_MEMBERS = 64


def media_type(content_type: str) -> str:
    name = content_type.partition(";")[0].strip().lower()
    if name == JSON:
        return JSON
    if name in (PROTOBUF, "application/protobuf"):
        return PROTOBUF
    raise Unsupported(f"the Content-Type must be {PROTOBUF} or {JSON}, not {name[:80]!r}")


def decode(body: bytes, content_type: str = PROTOBUF, signal: Signal = "traces") -> Batch:
    """Raises BadRequest when the whole request is at fault. A bad span is only counted as rejected."""
    is_json = media_type(content_type) == JSON
    if not body:
        return Batch([], logs=signal == "logs")
    if is_json:
        limits.check_json(body)
    else:
        limits.check_protobuf(body, signal)
    batch: Batch = (json if is_json else protobuf).decode(body, signal)
    limits.check_batch(batch, body)
    return batch


def unpack(body: bytes, content_encoding: str) -> bytes:
    """Never holds more than the limit, however much the body would unpack to."""
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity", "none") or not body:
        return body
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise Unsupported(f"the Content-Encoding must be gzip or deflate, not {encoding[:80]!r}")
    headless = encoding == "deflate" and (body[0] & 0x0F != zlib.DEFLATED or int.from_bytes(body[:2]) % 31)
    unpacked = b""
    for _ in range(_MAX_GZIP_MEMBERS):
        inflater = zlib.decompressobj(-zlib.MAX_WBITS if headless else _GZIP_OR_ZLIB)
        try:
            unpacked += inflater.decompress(body, MAX_REQUEST_BYTES + 1 - len(unpacked))
        except zlib.error as error:
            raise BadRequest(f"the body is not valid {encoding}: {error}") from error
        if len(unpacked) > MAX_REQUEST_BYTES:
            raise TooLarge
        if not inflater.eof:
            raise BadRequest(f"the body's {encoding} stream is cut short")
        if not (body := inflater.unused_data):
            return unpacked
    raise TooLarge(f"{_MAX_GZIP_MEMBERS} gzip members")
