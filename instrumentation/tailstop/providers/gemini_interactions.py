"""Gemini's Interactions, with its stored and background interactions. A transcript is a list of steps."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from tailstop.core.values import count_of
from tailstop.providers.json_body import Json, encode, read_object, reader, text_of, with_inner_field
from tailstop.providers.tools import offer_listed
from tailstop.providers.types import ABSENT, Format, Message, Reply, Request, RequestedCall, Result, Rewrite

_SERVER_TOOL = re.compile(rb'"type":\s*"(?:google_\w+|url_context|code_execution|file_search|mcp_server|retrieval)"')
_ACTING_TOOL = re.compile(rb'"type":\s*"(?:code_execution|mcp_server)"')
_CONTENT = {"text", "image", "audio", "document", "video"}  # an input of these alone is one message of the user's
_PENDING = ("queued", "in_progress")


class Generation(Struct):
    max_output_tokens: int | None = None


class Body(Struct):
    model: str | None = None
    agent: str | None = None
    input: str | list[Raw] | Json | None = None
    system_instruction: Raw = ABSENT
    tools: Raw = ABSENT
    stream: bool | None = None
    store: bool | None = None
    background: bool | None = None
    generation_config: Generation | None = None
    previous_interaction_id: str | None = None
    cached_content: str | None = None
    service_tier: str | None = None


class Step(Struct):
    """Also a piece of content, and a stream's delta."""

    type: str = ""
    content: Any = None
    text: str | None = None
    id: str | None = None
    name: str | None = None
    arguments: Any = None
    call_id: str | None = None
    result: Any = None
    is_error: bool | None = None

    def asked(self) -> RequestedCall:
        return RequestedCall(self.id or "", self.name or "", self.arguments or "")


class Interaction(Struct):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    steps: list[Step] | None = None
    usage: Json | None = None
    service_tier: str | None = None


class Event(Struct):
    event_type: str = ""
    interaction: Interaction | None = None
    step: Step | None = None
    delta: Step | None = None
    status: str | None = None
    usage: Json | None = None  # so far


_body, _step, _interaction, _event = reader(Body), reader(Step), reader(Interaction), reader(Event)


class GeminiInteractions(Format):
    operation = "generate_content"
    transcript_field = "input"

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        if not (wire.model or wire.agent):
            raise ValueError("the request names no model and no agent")
        return Request(
            body=body,
            model=wire.model or wire.agent or "",
            messages=_steps_of(wire.input),
            system=wire.system_instruction,
            tools=wire.tools,
            stream=bool(wire.stream),
            output_limit=(wire.generation_config or Generation()).max_output_tokens,
            continues=wire.previous_interaction_id or "",
            cache=wire.cached_content or "",
            stored=wire.store is not False,
            background=bool(wire.background),
            effects=bool(wire.agent or (wire.tools and _ACTING_TOOL.search(wire.tools))),
            server_tools=bool(wire.agent or (wire.tools and _SERVER_TOOL.search(wire.tools))),
            service_tier=wire.service_tier or "",
        )

    def message(self, raw: Raw) -> Message:
        step = _step(raw)
        if step.type == "function_call":
            return Message("assistant", asked=[step.asked()])
        if step.type == "function_result":
            return Message("tool", results=[Result.of(step.call_id, step.result, step.is_error, step.name)])
        return Message("user" if step.type == "user_input" else "assistant", text_of(step.content))

    def read_reply(self, reply: Reply, body: bytes) -> None:
        _fold(reply, _interaction(body))

    def read_event(self, reply: Reply, data: bytes) -> bool:
        event = _event(data)
        if event.interaction:
            _fold(reply, event.interaction, last=event.event_type == "interaction.completed")
        elif event.event_type == "error":
            reply.error = "provider_error"
        elif event.step:
            _fold_step(reply, event.step)
        elif (delta := event.delta) and delta.type == "arguments_delta" and reply.asked:
            call = reply.asked[-1]
            call.arguments = (call.arguments if isinstance(call.arguments, str) else "") + (delta.arguments or "")
        elif delta:
            reply.texts.append((delta.type == "text" and delta.text) or "")
            reply.media |= delta.type in _CONTENT and delta.type != "text"
        elif event.usage and event.status:
            _fold(reply, Interaction(status=event.status, usage=event.usage))
        elif event.usage:
            _take_usage(reply, event.usage)
        return False

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        return with_inner_field(body, "generation_config", {"max_output_tokens": tokens})

    def with_advice(self, messages: list[Raw], text: str) -> list[Raw]:
        return [*messages, _user_step([{"type": "text", "text": text}])]

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        if message.get("type") == "function_result":
            result = Result.of(*map(message.get, ("call_id", "result", "is_error", "name")))
            if (text := rewrite(result)) is not None:
                message["result"] = text

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        withheld = offer_listed(fields, allowed)
        if withheld and "generation_config" in fields:
            generation = fields["generation_config"] = read_object(encode(fields["generation_config"]))
            choice = encode(generation.get("tool_choice"))
            if "tools" not in fields or any(encode(name) in choice for name in withheld):
                generation.pop("tool_choice", None)
        return withheld


class GeminiAgents(GeminiInteractions):
    """An interaction with one of Google's agents, such as Deep Research, which takes no output limit."""

    can_limit = False


def names_agent(body: bytes) -> bool:
    try:
        return b'"agent"' in body and bool(_body(body).agent)
    except ValueError:
        return False


def _steps_of(given: str | list[Raw] | Json | None) -> list[Raw]:
    if isinstance(given, str):
        return [_user_step([{"type": "text", "text": given}])]
    items = [Raw(encode(given))] if isinstance(given, dict) else given or []
    return [_user_step(items)] if items and _step(items[0]).type in _CONTENT else items


def _user_step(content: list[Any]) -> Raw:
    return Raw(encode({"type": "user_input", "content": content}))


def _fold(reply: Reply, interaction: Interaction, last: bool = False) -> None:
    reply.id, reply.model = interaction.id or reply.id, interaction.model or reply.model
    reply.service_tier = interaction.service_tier or reply.service_tier
    reply.pending = not last and (interaction.status or "in_progress") in _PENDING
    reply.ended = not reply.pending
    if reply.ended:
        reply.finish_reason = interaction.status or "completed"
        reply.at_limit = interaction.status == "incomplete"
        reply.error = "provider_error" if interaction.status == "failed" else reply.error
    if interaction.steps:
        reply.texts, reply.asked = [], []
        for step in interaction.steps:
            if step.type in ("user_input", "function_result"):  # a stored interaction starts with its input
                reply.texts, reply.asked = [], []
            _fold_step(reply, step)
    if interaction.usage:
        _take_usage(reply, interaction.usage)


def _fold_step(reply: Reply, step: Step) -> None:
    if step.type == "function_call":
        reply.asked.append(step.asked())
    elif step.type == "model_output" and isinstance(step.content, list):
        reply.texts.append(text_of(step.content))
        reply.media |= any(isinstance(part, dict) and "text" not in part for part in step.content)


def _take_usage(reply: Reply, usage: Json) -> None:
    tools = [tool for tool in usage.get("grounding_tool_count") or () if isinstance(tool, dict)]
    searches = sum(count_of(tool.get("count")) for tool in tools if tool.get("type") == "google_search")
    reply.take_usage(usage, web_searches=searches)
