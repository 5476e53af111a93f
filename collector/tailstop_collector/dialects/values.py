"""Attribute values of whatever type a library chose, as the bounded type that is wanted."""

from typing import Any

import msgspec

from tailstop_collector.dialects.dialect import Names
from tailstop_collector.otlp.spans import Attributes

MAX_NAME_CHARS = 256
MAX_COUNT = 1_000_000_000

_decode = msgspec.json.Decoder().decode


def name_of(value: Any) -> str:
    """MLflow and Langfuse write JSON text, so a string may come in quotes."""
    if type(value) is not str:
        return str(value).lower()[:MAX_NAME_CHARS] if isinstance(value, int | float) else ""
    if value[:1] == '"' and isinstance(unquoted := parsed(value), str):
        value = unquoted
    return value[:MAX_NAME_CHARS]  # type: ignore[no-any-return]


def count_of(value: Any) -> int:
    """0 for what cannot be a count."""
    if type(value) is not int:
        try:
            value = int(float(value))
        except (TypeError, ValueError, OverflowError):
            return 0
    return value if 0 <= value <= MAX_COUNT else 0  # type: ignore[no-any-return]


def first_name(attributes: Attributes, keys: Names) -> str:
    for key in keys:
        if name := name_of(attributes.get(key)):
            return name
    return ""


def first_count(attributes: Attributes, keys: Names) -> int:
    for key in keys:
        if count := count_of(attributes.get(key)):
            return count
    return 0


def parsed(value: Any) -> Any:
    """What JSON text stands for. Anything else comes back as it is."""
    if type(value) is not str:
        return value
    try:
        return _decode(value)
    except (ValueError, RecursionError):
        return value
