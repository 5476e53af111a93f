"""Arguments, results and checkpoints as JSON, which another process can read and a person can check."""

import json
from contextlib import suppress
from typing import Any

import msgspec


def plain(value: object) -> Any:
    """Raises ValueError for what JSON cannot hold."""
    try:
        return msgspec.to_builtins(value, enc_hook=_dump, str_keys=True, order="deterministic")
    except (TypeError, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


def encode(value: object) -> bytes:
    """The standard library keeps NaN, long integers and halves of an emoji."""
    return json.dumps(plain(value), separators=(",", ":")).encode()


def parsed(arguments: object) -> object:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments)
    return arguments


def canonical(value: Any) -> Any:
    """Of a plain value. A model writes 20 at one time and 20.0 at another, and its keys in any order."""
    if isinstance(value, dict):
        return {name: canonical(value[name]) for name in sorted(value)}
    if isinstance(value, list | tuple):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def as_type(value: object, hint: Any) -> Any:
    """Raises msgspec.ValidationError when the value does not fit, and TypeError for a type that is not JSON."""
    return msgspec.convert(value, hint, dec_hook=_load, str_keys=True)


def _dump(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _load(kind: Any, value: object) -> Any:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    raise NotImplementedError(f"a {kind} is not JSON")
