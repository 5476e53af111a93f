"""A stored span's text, for people to read: messages by role, calls and results, whatever the span's convention."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from tailstop.core.values import name_of, parsed
from tailstop_collector.normalize import messages
from tailstop_collector.normalize.calls import SYSTEM_INSTRUCTIONS
from tailstop_collector.normalize.conventions.litellm import raw_request
from tailstop_collector.normalize.reading import restated
from tailstop_collector.otlp.spans import EVENTS, STATUS_MESSAGE, Attributes, ReceivedSpan, Source

MAX_MESSAGES = 200
_ROLES = {"human": "user", "tool-response": "tool", "function": "tool", "developer": "system"} | dict.fromkeys(
    messages.MODEL_ROLES, "assistant"
)
_PROMPT_KEYS = ("prompt", "user_prompt")  # of a coding CLI's event for a person's message
_WITHHELD = ("<REDACTED>", "[REDACTED]", "__REDACTED__")
_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction")

Spoken = tuple[str, str]  # a role and what it said


class Content(Struct):
    messages: list[Spoken] = []  # those after the model's last, the system prompt first
    follows_reply: bool = False  # the prompt holds a message of the model's, so `messages` are surely new
    results: list[str] = []  # of the tool calls that the reply before asked for
    reply: str = ""
    asked: list[tuple[str, str]] = []  # tool and arguments
    arguments: str = ""
    result: str = ""
    error: str = ""


def content_of(kind: str, spans: Iterable[Attributes]) -> Content:
    """`spans` tell of one call: its own span, and then any copy or log events."""
    content = Content()
    for attributes in spans:
        span, plan = restated(
            ReceivedSpan("", "", "-", "", 0, 0, False, raw_request(attributes) | attributes, Source({}, ""))
        )
        keys, attributes = plan.keys, span.attributes
        content.error = content.error or _error(attributes)
        if kind == "tool":
            content.arguments = content.arguments or as_text(
                messages.bare_arguments(_first(attributes, keys.arguments))
            )
            content.result = content.result or _result(messages.bare_result(_first(attributes, keys.result))[0])
            continue
        if system := "\n".join(messages.said_in(_json_or_text(attributes.get(SYSTEM_INSTRUCTIONS))).texts):
            content.messages.append(("system", system))
        if plan.numbered_prompt:
            _read_prompt(content, messages.numbered_from_last(attributes, plan.numbered_prompt))
        elif prompt := _first(attributes, keys.prompt):
            _read_whole_prompt(content, prompt)
        replies = [_json_or_text(attributes[key]) for key in keys.reply]
        if plan.numbered_reply:
            replies.insert(0, list(messages.numbered_from_last(attributes, plan.numbered_reply))[::-1])
        for said in map(messages.said_in, replies):
            if not (content.reply or content.asked):
                content.reply = as_text("".join(said.texts))  # a stream's parts break anywhere
                content.asked = [(name_of(name), as_text(given)) for name, given in said.calls]
    content.messages = list(dict.fromkeys(content.messages))
    return content


def prompt_of(event: Attributes) -> str:
    return as_text(_first(event, _PROMPT_KEYS))


def last_messages(request: Any, count: int) -> list[Spoken]:
    """The end of a provider's request, the model's own messages and calls included."""
    spoken: list[Spoken] = []
    for message in islice(messages.from_last(request), count):
        role, said = _role(message), messages.said_in(message)
        lines = [*said.texts, *(f"{name_of(name)} {as_text(given)}" for name, given in said.calls)]
        spoken[:0] = [*(("tool", _result(result)) for result in said.results), (role, "\n".join(lines))]
    return [(role, text) for role, text in spoken if text]


def as_text(value: Any) -> str:
    """Text stays as it came, since parsing it would rewrite its numbers."""
    if isinstance(value, str):
        return "" if value in _WITHHELD else value.encode(errors="replace").decode()
    return "" if value is None else msgspec.json.encode(value, enc_hook=repr).decode()


def _read_whole_prompt(content: Content, prompt: Any) -> None:
    if isinstance(prompt, str) and not prompt.startswith("["):
        prompt = _json_or_text(prompt)
    if isinstance(prompt, dict) and (system := messages.said_in(_first(prompt, _SYSTEM_FIELDS)).texts):
        content.messages.append(("system", "\n".join(system)))
    if not _read_prompt(content, messages.from_last(prompt)) and (text := as_text(prompt)) not in ("", "[]"):
        content.messages.append(("user", text))  # in no shape that is known


def _read_prompt(content: Content, latest_first: Iterable[Any]) -> bool:
    """Whether there was any message."""
    new: list[Spoken] = []
    results: list[str] = []
    found = False
    for message in islice(latest_first, MAX_MESSAGES):
        role, said, found = _role(message), messages.said_in(message), True
        if role == "assistant":
            content.follows_reply = True
            break
        text = as_text("\n".join(said.texts))
        if role == "tool" and not said.results:
            results.insert(0, text)
            continue
        results[:0] = map(_result, said.results)
        if text:
            new.insert(0, (role, text))
    content.messages += new
    content.results += results
    return found


def _role(message: Any) -> str:
    role = name_of(messages.role_of(message)) or "user"
    return _ROLES.get(role, role)


def _result(value: Any) -> str:
    """A result that is only blocks of text is shown as that text."""
    blocks = parsed(value) if isinstance(value, str) and value.startswith('[{"') else value
    blocks = [blocks] if isinstance(blocks, dict) else blocks
    if (
        isinstance(blocks, list)
        and blocks
        and all(isinstance(one, dict) and one.get("type") == "text" for one in blocks)
    ):
        return "\n".join(as_text(one.get("text", one.get("value", one.get("content")))) for one in blocks)
    return as_text(value)


def _error(attributes: Attributes) -> str:
    events = attributes.get(EVENTS)
    thrown = [one.get("attributes") for one in events if isinstance(one, dict)] if isinstance(events, list) else []
    said = [attributes.get(STATUS_MESSAGE), *(one.get("exception.message") for one in thrown if isinstance(one, dict))]
    return as_text(max(filter(None, said), key=lambda text: len(str(text)), default=attributes.get("error.type")))


def _json_or_text(value: Any) -> Any:
    found = parsed(value) if isinstance(value, str) and value[:1] in '[{"' else None
    return found if isinstance(found, list | dict | str) else value


def _first(values: Attributes, keys: Iterable[str]) -> Any:
    return next((values[key] for key in keys if values.get(key) not in (None, "")), None)
