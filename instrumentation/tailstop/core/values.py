"""Attribute values of whatever type a library chose, as the bounded type that is wanted."""

from collections.abc import Mapping
from typing import Any

import msgspec

Attributes = Mapping[str, Any]
Names = tuple[str, ...]

MAX_NAME_CHARS = 256
MAX_COUNT = 1_000_000_000

_decode = msgspec.json.Decoder().decode


def name_of(value: object) -> str:
    """MLflow and Langfuse write JSON text, so a string may come in quotes."""
    if not isinstance(value, str):
        return str(value).lower()[:MAX_NAME_CHARS] if isinstance(value, int | float) else ""
    if value[:1] == '"' and isinstance(unquoted := parsed(value), str):
        return unquoted[:MAX_NAME_CHARS]
    return value[:MAX_NAME_CHARS]


def count_of(value: Any) -> int:
    """0 for what cannot be a count."""
    if type(value) is int:
        return value if 0 <= value <= MAX_COUNT else 0
    try:
        count = int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0
    return count if 0 <= count <= MAX_COUNT else 0


def first_name(attributes: Attributes, keys: Names) -> str:
    for key in keys:
        if key not in attributes:
            continue
        value = attributes[key]
        if type(value) is str and value > "#" and len(value) <= MAX_NAME_CHARS:  # not empty, and not in quotes
            return value
        if name := name_of(value):
            return name
    return ""


def first_count(attributes: Attributes, keys: Names) -> int:
    for key in keys:
        value = attributes.get(key)
        if type(value) is int and 0 < value <= MAX_COUNT:
            return value
        if value and (count := count_of(value)):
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
