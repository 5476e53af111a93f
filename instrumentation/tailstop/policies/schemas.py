"""Whether a tool call's arguments fit what the tool says that it takes."""

import inspect
import typing
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec

from tailstop.policies import values
from tailstop.providers.json_body import read_any, read_fields
from tailstop.providers.types import Reply

LONGEST_FAULT = 300
_TOOL_FIELDS = ("tools", "toolConfig")
_SCHEMA_FIELDS = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema", "inputSchema")


def fault_by_schema(schema: object, arguments: Any) -> str:
    """Empty when they fit. A schema that is broken, or refers to an address, finds no fault, and nothing is fetched."""
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry

    if not isinstance(schema, dict):
        return ""
    try:
        validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
        error = exceptions.best_match(validator.iter_errors(arguments))
    except Exception:
        return ""
    return f"{error.message[:LONGEST_FAULT]} at {error.json_path}" if error else ""


def fault_as_asked(request: bytes, reply: Reply | None, tool: str, call_id: str, arguments: object) -> str:
    """Checks what the model wrote against the schema that it was offered. An application may add arguments."""
    for asked in reply.asked if reply else ():
        written = values.parsed(asked.arguments or {})
        by_value = isinstance(written, dict) and isinstance(arguments, dict) and written.items() <= arguments.items()
        if asked.name == tool and (asked.id == call_id if call_id and asked.id else by_value):
            return fault_by_schema(_offered(request, tool), written)
    return ""


def fault_by_signature(call: partial[Any]) -> str:
    """Only values that JSON could have brought are held to their annotations."""
    try:
        bound = inspect.signature(call.func).bind(*call.args, **call.keywords)
    except TypeError as error:
        return str(error)
    hints = hints_of(call.func)
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        spread = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in hints and not spread and value is not parameter.default and _is_json(value):
            try:
                values.as_type(value, hints[name])
            except msgspec.ValidationError as error:
                return f"{name}: {str(error)[:LONGEST_FAULT]}"
            except (TypeError, NotImplementedError):
                continue
    return ""


@lru_cache(maxsize=1024)
def hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):
        return {}


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_json, value.values()))
    return all(map(_is_json, value)) if type(value) is list else type(value) in (str, int, float, bool, type(None))


def _offered(request: bytes, tool: str) -> object:
    try:
        fields = read_fields(request)
        return _schema_in([read_any(fields[name]) for name in _TOOL_FIELDS if name in fields], tool)
    except ValueError:
        return None


def _schema_in(node: object, tool: str) -> object:
    """Every wire format nests a tool's name and its schema side by side."""
    if isinstance(node, dict) and "name" in node:
        schema = next((node[name] for name in _SCHEMA_FIELDS if name in node), None) if node["name"] == tool else None
        return _standard(schema.get("json", schema)) if isinstance(schema, dict) else None
    parts = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return next(filter(None, (_schema_in(part, tool) for part in parts)), None)


def _standard(node: Any) -> Any:
    """Gemini writes types in capitals, and marks those that take null."""
    if isinstance(node, list):
        return [_standard(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {name: value if name in ("enum", "const") else _standard(value) for name, value in node.items()}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = [kind.lower(), "null"] if schema.get("nullable") is True else kind.lower()
    return schema
