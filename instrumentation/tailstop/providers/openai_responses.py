"""OpenAI Responses, with its compaction and its stored and background responses."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, encode, reader, text_of
from tailstop.providers.tools import act_at_provider, offer_listed
from tailstop.providers.types import ABSENT, Format, Message, Reply, Request, RequestedCall, Result, Rewrite

_SERVER_TOOL = re.compile(rb'"type":\s*"(?:web_search|file_search|code_interpreter|image_generation|mcp")')
_CALLED_BY_CODE = re.compile(rb'"caller":\s*\{[^{}]*"type":\s*"program"')
_CLIENT_CALLS = {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "shell_call"}
_CLIENT_CALLS |= {"apply_patch_call"}


class Reference(Struct):
    id: str


class CacheOptions(Struct):
    ttl: str | None = None


class Body(Struct):
    model: str | None = None
    input: str | list[Raw] | None = None
    instructions: Raw = ABSENT
    tools: Raw = ABSENT
    stream: bool | None = None
    max_output_tokens: int | None = None
    previous_response_id: str | None = None
    conversation: str | Reference | None = None
    prompt: Reference | None = None
    store: bool | None = None
    background: bool | None = None
    completion_window: str | None = None
    prompt_cache_options: CacheOptions | None = None
    service_tier: str | None = None


class Item(Struct):
    type: str | None = None
    role: str | None = None
    content: Any = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None
    status: str | None = None

    def asked(self) -> RequestedCall:
        arguments = self.arguments or self.input or self.action or self.operation or ""
        return RequestedCall(self.call_id or "", self.name or (self.type or "").removesuffix("_call"), arguments)


class Incomplete(Struct):
    reason: str | None = None


class Response(Struct):
    id: str | None = None
    model: str | None = None
    status: str | None = None
    output: list[Item] | None = None
    usage: Json | None = None
    tool_usage: Any = None
    incomplete_details: Incomplete | None = None
    service_tier: str | None = None


class Event(Struct):
    type: str = ""
    response: Response | None = None
    item: Item | None = None
    delta: Any = None


_body, _item, _response, _event = reader(Body), reader(Item), reader(Response), reader(Event)


class OpenAIResponses(Format):
    transcript_field = "input"

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        held = wire.previous_response_id or wire.conversation or ""
        if not (wire.model or wire.prompt or held):
            raise ValueError("the request names no model")
        items = wire.input or []
        return Request(
            body=body,
            model=wire.model or "",
            messages=[Raw(encode({"role": "user", "content": items}))] if isinstance(items, str) else items,
            system=wire.instructions,
            tools=wire.tools,
            stream=bool(wire.stream),
            output_limit=wire.max_output_tokens,
            limit_field="max_output_tokens",
            continues=held if isinstance(held, str) else held.id,
            stored=wire.store is not False,
            effects=bool(wire.conversation or wire.prompt) or act_at_provider(wire.tools),  # a prompt may bring tools
            background=bool(wire.background),
            server_tools=bool(wire.tools and _SERVER_TOOL.search(wire.tools)),
            service_tier=wire.service_tier or "",
            long_cache=bool(wire.prompt_cache_options and wire.prompt_cache_options.ttl == "12h"),
            completion_window=wire.completion_window or "",
        )

    def message(self, raw: Raw) -> Message:
        item = _item(raw)
        if item.type in _CLIENT_CALLS:
            return Message("assistant", asked=[item.asked()])
        if item.type and item.type.removesuffix("_output") in _CLIENT_CALLS:
            return Message("tool", results=[Result.of(item.call_id, item.output, item.status == "failed")])
        if item.role in ("system", "developer"):
            return Message("system", text_of(item.content))
        if item.role == "user" or item.type == "mcp_approval_response":
            return Message("user", text_of(item.content))
        return Message("assistant", text_of(item.content) if item.role else "")

    def read_reply(self, reply: Reply, body: bytes) -> None:
        _fold(reply, _response(body))

    def read_event(self, reply: Reply, data: bytes) -> bool:
        event = _event(data)
        if event.type == "response.output_text.delta":
            reply.texts.append(text_of(event.delta))
        elif event.type == "response.output_item.done" and event.item and event.item.type in _CLIENT_CALLS:
            reply.asked.append(event.item.asked())
        elif event.type == "error":
            reply.error = "provider_error"
        elif event.response and event.type in ("response.completed", "response.incomplete", "response.failed"):
            _fold(reply, event.response)
        elif event.response:
            reply.id, reply.model, reply.pending = event.response.id or "", event.response.model or "", True
        return False

    def takes_advice(self, reply: Raw) -> bool:
        return not _CALLED_BY_CODE.search(reply)

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        """Other outputs, such as a computer's screenshot, have a shape that text does not fit."""
        if message.get("type") in ("function_call_output", "custom_tool_call_output"):
            text = rewrite(Result.of(message.get("call_id"), message.get("output")))
            if text is not None:
                message["output"] = text

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        return offer_listed(fields, allowed)


class OpenAICompaction(OpenAIResponses):
    can_limit = False

    def request(self, body: bytes) -> Request:
        request = super().request(body)
        request.compaction = True
        return request


def _fold(reply: Reply, response: Response) -> None:
    items = response.output or []
    reply.id, reply.model, reply.service_tier = response.id or "", response.model or "", response.service_tier or ""
    reply.pending = response.status in ("queued", "in_progress")
    reply.ended = not reply.pending
    reply.finish_reason = (response.incomplete_details or Incomplete()).reason or response.status or ""
    reply.at_limit = reply.finish_reason == "max_output_tokens"
    reply.error = "provider_error" if response.status == "failed" else ""
    reply.compaction = any(item.type == "compaction" for item in items)
    reply.media = any(item.type not in ("message", "reasoning") for item in items)
    if items:
        reply.texts = [text_of(item.content) for item in items if item.type == "message" and item.role != "user"]
        reply.asked = [item.asked() for item in items if item.type in _CLIENT_CALLS]
    if response.usage:
        reply.take_usage(response.usage)
        reply.hosted_calls = [(item.type, item.action) for item in items if item.type and item.type.endswith("_call")]
        reply.tool_usage = response.tool_usage
