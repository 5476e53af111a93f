"""Text as 63-bit numbers that are equal when the text says the same. 0 means missing or redacted."""

import re
from contextlib import suppress

import msgspec
from xxhash import xxh3_64_intdigest

# The two highest bits of a result's fingerprint say what kind of result it is, since its text is not kept.
READS_AS_ERROR = 1 << 62
ACKNOWLEDGES = 1 << 61
_HASH_BITS = ACKNOWLEDGES - 1

_NOISE = re.compile(rb"\d[\d.]* ?(?:ms|s|seconds?)\b|\d\d:\d\d:\d[\d.]*|pid\W{0,3}\d+")
_canonical_json = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode


def of_text(text: str | None) -> int:
    """A user's message or a model's reply. Blank text is missing."""
    return _hash(_NOISE.sub(b"", _bytes(text.strip()))) if text and not text.isspace() and not _redacted(text) else 0


def of_arguments(arguments: object) -> int:
    """JSON text and the object that it stands for are equal, whatever the spacing and the order of keys."""
    if arguments is None or arguments == "":
        return 0
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    text = _as_text(arguments)
    return 0 if _redacted(text) else _hash(_bytes(text))


def of_result(result: object, failed: bool = False) -> int:
    """A tool's result or error, without what differs each time."""
    if result is None or (failed and result == ""):
        return 0
    text = _as_text(result)
    return 0 if _redacted(text) else _hash(_NOISE.sub(b"", _bytes(text)))


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return _canonical_json(value).decode()
    except (TypeError, ValueError, RecursionError):
        return "__REDACTED__"


def _redacted(text: str) -> bool:
    return "REDACTED" in text


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _hash(data: bytes) -> int:
    return xxh3_64_intdigest(data) & _HASH_BITS or 1
