"""Reads messages in the shapes of the GenAI conventions, the providers, LangChain and the Vercel AI SDK."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from tailstop.core.values import parsed
from tailstop_collector.normalize.plans import Numbered
from tailstop_collector.otlp.spans import Attributes

_MAX_DEPTH = 16
_MAX_TAIL = 128  # messages after the model's last
_TEXTS = frozenset(["text", "input_text", "output_text"])
_CALLS = frozenset(["tool_call", "tool_use", "tool-call", "function_call", "function", "custom_tool_call"])
_RESULTS = frozenset(["tool_call_response", "tool_result", "tool-result", "function_call_output"])
_CALL_FIELDS = ("function", "function_call", "functionCall", "toolUse", "tool_call")
_RESULT_FIELDS = ("function_response", "functionResponse", "toolResult")
_ARGUMENTS = ("arguments", "args", "input")
_CONTENTS = ("response", "result", "output", "content")
_HOLDERS = (
    *("parts", "choices", "candidates", "generations", "message", "message_content", "kwargs", "data"),
    *("content", "contents", "output", "text"),
)
MODEL_ROLES = ("assistant", "model", "ai", "tool-call")


class _Part(Struct, gc=False):
    type: str
    content: str | None = None
    name: str = ""
    arguments: Any = None


class _Message(Struct, gc=False):
    parts: list[_Part]


_with_parts = msgspec.json.Decoder(list[_Message]).decode
_split = msgspec.json.Decoder(list[Raw]).decode
_decode = msgspec.json.Decoder().decode


class Said(Struct, gc=False):
    texts: list[str]
    calls: list[tuple[Any, Any]]  # name and arguments
    results: list[Any]
    unclear: bool = False  # there is more, or the text was left out


def said_in(message: Any) -> Said:
    said = Said([], [], [])
    _collect(message, said, 0)
    return said


def said_in_parts(reply: Any) -> Said | None:
    """The usual reply, JSON text in the GenAI shape, read with half the work. None for any other."""
    try:
        sent = _with_parts(reply)
    except (ValueError, TypeError, RecursionError):
        return None
    said = Said([], [], [])
    for message in sent:
        for part in message.parts:
            if part.type == "tool_call":
                said.calls.append((part.name, part.arguments))
            elif part.type == "text" and part.content is not None:
                said.texts.append(part.content)
            else:
                said.unclear = True
    return said


def since_last_reply(latest_first: Iterator[Any], instructions: Any) -> Said:
    """What the user and the tools have added to a prompt.

    A first call may have its subject in the system prompt, so that is added too unless `instructions` is None.
    """
    tail = Said([], [], [])
    system = [str(instructions)] if instructions else []
    for _, message in zip(range(_MAX_TAIL), latest_first, strict=False):
        role = role_of(message)
        if role in MODEL_ROLES:
            return tail
        said = said_in(message)
        if role in ("tool", "function") and not said.results:
            tail.results.insert(0, "".join(said.texts) if said.texts or not said.unclear else None)
        elif said.results:
            tail.results[:0] = said.results
            tail.texts[:0] = said.texts if role in ("user", "human") else ()
        elif role in ("user", "human"):  # only the whole message shows an image or a file
            tail.texts[:0] = [repr(message)] if said.unclear else said.texts
        elif instructions is not None and role in ("system", "developer"):
            system += said.texts
    tail.texts += system
    return tail


def from_last(prompt: Any) -> Iterator[Any]:
    """A prompt is mostly history, so a list in JSON text is parsed only as far back as it is read."""
    if type(prompt) is str and prompt.startswith("["):
        try:
            yield from map(_decode, map(bytes, reversed(_split(prompt))))
        except (ValueError, RecursionError):
            return
        return
    prompt = parsed(prompt)
    if isinstance(prompt, dict):
        prompt = prompt.get("messages") or prompt.get("input") or prompt.get("contents")
    if isinstance(prompt, str):
        yield {"role": "user", "content": prompt}
    elif isinstance(prompt, list) and prompt:
        yield from reversed(prompt[0] if isinstance(prompt[0], list) else prompt)


def numbered_from_last(attributes: Attributes, numbered: Numbered) -> Iterator[Any]:
    """Messages that were flattened into keys. A list comes back as an object whose fields are numbers."""
    for keys in reversed(numbered):
        message: dict[str, Any] = {}
        for key, (*holders, name) in keys:
            holder = message
            for step in holders:
                if not isinstance(holder.get(step), dict):
                    holder[step] = {}
                holder = holder[step]
            holder[name] = attributes[key]
        yield message.get("message", message)


def bare_result(result: Any) -> tuple[Any, bool]:
    """A tool's result, and whether it failed. LangChain adds a fresh id to each, which would hide a repeat."""
    if type(result) is not str:
        return result, False
    if '"tool_call_id"' in result:
        message = parsed(result)
        while isinstance(message, dict) and "content" not in message:
            message = message.get("output") or message.get("data") or message.get("kwargs")
        if isinstance(message, dict):
            return message["content"], message.get("status") == "error"
    return (parsed(result) if result[:1] == '"' else result), False


def bare_arguments(arguments: Any) -> Any:
    """Traceloop wraps a LangChain tool's arguments in ids and counters."""
    if type(arguments) is str and arguments.startswith('{"input_str"') and isinstance(found := parsed(arguments), dict):
        return found.get("inputs") or found["input_str"]
    return arguments


def role_of(message: Any) -> Any:
    if not isinstance(message, dict):
        return None
    if isinstance(inner := message.get("kwargs"), dict):
        message = inner
    role = message.get("role") or message.get("type")
    return "assistant" if role in ("function_call", "reasoning") else role


def _collect(item: Any, said: Said, depth: int) -> None:
    if depth > _MAX_DEPTH:
        said.unclear = True
    elif type(item) is dict:
        _collect_object(item, said, depth + 1)
    elif type(item) is list:
        for inner in item:
            _collect(inner, said, depth + 1)
    elif type(item) is str:
        # Flattened keys and span events hold a message's blocks as JSON text.
        if item.startswith(('[{"type"', '[{"t', '[{"role"')) and type(blocks := parsed(item)) is list:
            _collect(blocks, said, depth + 1)
        elif item:
            said.texts.append(item)


def _collect_object(item: dict[str, Any], said: Said, depth: int) -> None:
    kind = item.get("type") if type(item.get("type")) is str else None
    if kind in _CALLS:
        _add_call(item, said)
    elif kind in _TEXTS:
        if type(text := item.get("content", item.get("text"))) is str:
            said.texts.append(text)
        else:
            said.unclear = True
    elif kind in _RESULTS:
        said.results.append(_first(item, _CONTENTS))
    elif kind in ("reasoning", "thinking"):
        said.unclear = True
    else:
        _collect_fields(item, said, depth)


def _collect_fields(item: dict[str, Any], said: Said, depth: int) -> None:
    before = len(said.calls)
    if holder := next((name for name in _HOLDERS if item.get(name) is not None), None):
        _collect(item[holder], said, depth)
    elif "0" in item:
        _collect(list(item.values()), said, depth)
    elif isinstance(result := _first(item, _RESULT_FIELDS), dict):
        said.results.append(_first(result, _CONTENTS))
    else:
        said.unclear = True
    calls = item.get("tool_calls")
    if calls and isinstance(calls, list | dict):
        del said.calls[before:]  # the content may list them too
        for call in calls.values() if isinstance(calls, dict) else calls:
            _add_call(call, said)
    elif "toolName" in item or _first(item, _CALL_FIELDS):
        _add_call(item, said)


def _add_call(call: Any, said: Said) -> None:
    while isinstance(call, dict) and not (call.get("name") or call.get("toolName")):
        call = _first(call, _CALL_FIELDS)
    if isinstance(call, dict):
        said.calls.append((call.get("name") or call["toolName"], _first(call, _ARGUMENTS)))
    else:
        said.unclear = True


def _first(item: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if (value := item.get(name)) is not None:
            return value
    return None
