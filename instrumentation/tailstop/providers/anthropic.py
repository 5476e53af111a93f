"""Anthropic Messages, also as Vertex AI and Bedrock's InvokeModel carry it."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct, structs

from tailstop.core.usage import objects_in
from tailstop.core.values import name_of
from tailstop.providers.json_body import Json, reader, with_inner_field, with_text
from tailstop.providers.tools import act_at_provider, offer_listed
from tailstop.providers.types import (
    ABSENT,
    LEAST_THINKING,
    Fallback,
    Format,
    Message,
    Reply,
    Request,
    RequestedCall,
    Result,
    Rewrite,
    thinking_within,
)

_CALLED_BY_CODE = re.compile(rb'"caller":\s*\{[^{}]*"type":\s*"code_execution')
_SERVER_TOOL = re.compile(rb'"type":\s*"(?:web_search|web_fetch|code_execution|advisor|mcp_toolset)')


class Thinking(Struct):
    budget_tokens: int | None = None


class Thread(Struct):
    previous_message_id: str | None = None


class Body(Struct):
    messages: list[Raw]
    model: str | None = None
    system: Raw = ABSENT
    tools: Raw = ABSENT
    mcp_servers: list[Raw] | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    thinking: Thinking | None = None
    thread: Thread | None = None
    speed: str | None = None
    inference_geo: str | None = None
    fallbacks: list[Fallback] | str | None = None


class Block(Struct):
    type: str = ""
    text: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Any = None
    is_error: bool | None = None


class WireMessage(Struct):
    role: str = ""
    content: str | list[Block] | None = None
    id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    usage: Json | None = None

    def blocks(self) -> list[Block]:
        return [Block("text", self.content)] if isinstance(self.content, str) else self.content or []


class Delta(Struct):
    text: str = ""
    partial_json: str = ""
    stop_reason: str | None = None


class Event(Struct):
    type: str = ""
    message: WireMessage | None = None
    content_block: Block | None = None
    delta: Delta | None = None
    usage: Json | None = None


_body, _message, _event = reader(Body), reader(WireMessage), reader(Event)


class AnthropicMessages(Format):
    caches_any_prefix = False

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        thinking = (wire.thinking and wire.thinking.budget_tokens) or 0
        marks = b'"cache_control"' in body
        return Request(
            body=body,
            model=wire.model or "",
            messages=wire.messages,
            system=wire.system,
            tools=wire.tools,
            stream=bool(wire.stream),
            output_limit=wire.max_tokens,
            limit_field="max_tokens",
            least_output=min(thinking, LEAST_THINKING) + 16,
            continues=(wire.thread and wire.thread.previous_message_id) or "",
            cache_write="" if not marks else "1h" if b'"1h"' in body else "5m",
            cache_marks=marks,
            effects=bool(wire.mcp_servers or wire.thread) or act_at_provider(wire.tools),
            stored=wire.thread is not None,
            server_tools=bool(wire.mcp_servers or (wire.tools and _SERVER_TOOL.search(wire.tools))),
            speed=wire.speed or "",
            region=wire.inference_geo or "",
            fallbacks=[Fallback()] if isinstance(wire.fallbacks, str) else wire.fallbacks or [],
        )

    def message(self, raw: Raw) -> Message:
        wire = _message(raw)
        blocks = wire.blocks()
        text = "".join([block.text for block in blocks])
        if wire.role == "assistant":
            asked = [RequestedCall(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
            return Message("assistant", text, asked)
        results = [
            Result.of(block.tool_use_id, block.content, block.is_error)
            for block in blocks
            if block.type == "tool_result"
        ]
        return Message("tool" if results else "system" if wire.role == "system" else "user", text, results=results)

    def read_reply(self, reply: Reply, body: bytes) -> None:
        _fold(reply, _message(body))
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        event = _event(data)
        if event.message:
            _fold(reply, event.message)
        if event.content_block:
            _fold_block(reply, structs.replace(event.content_block, input=""))
        if delta := event.delta:
            reply.texts.append(delta.text)
            if delta.partial_json and reply.open_call:
                reply.open_call.arguments += delta.partial_json
            _fold_stop(reply, delta.stop_reason)
        if event.usage:
            _fold_usage(reply, event.usage)
        if event.type == "error":
            reply.error = "provider_error"
        reply.ended |= event.type == "message_stop"
        return False

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        """Thinking must fit in the limit."""
        thinking = _body(body).thinking
        if thinking and (thinking.budget_tokens or 0) >= tokens:
            body = with_inner_field(body, "thinking", {"budget_tokens": thinking_within(tokens)})
        return super().with_limit(request, body, tokens)

    def takes_advice(self, reply: Raw) -> bool:
        """The answer to a programmatic tool call goes to the model's code, and may hold nothing but results."""
        return not _CALLED_BY_CODE.search(reply)

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        for block in message["content"]:
            if block.get("type") == "tool_result":
                content = block.get("content")
                result = Result.of(block.get("tool_use_id"), content, block.get("is_error"))
                if (text := rewrite(result)) is not None:
                    block["content"] = with_text(content, text)

    def is_signed_thinking(self, block: Json) -> bool:
        return block.get("type") in ("thinking", "redacted_thinking")

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        """A transcript with tool calls needs tools to be declared, so the last ones are forbidden, not removed."""
        declared = {name: fields[name] for name in ("tools", "mcp_servers") if name in fields}
        withheld = offer_listed(fields, allowed)
        if withheld and "tools" not in fields:
            fields |= declared | {"tool_choice": {"type": "none"}}
        return withheld


def _fold(reply: Reply, message: WireMessage) -> None:
    reply.id, reply.model = message.id or "", message.model or ""
    for block in message.blocks():
        _fold_block(reply, block)
    _fold_stop(reply, message.stop_reason)
    if message.usage:
        _fold_usage(reply, message.usage)


def _fold_block(reply: Reply, block: Block) -> None:
    reply.texts.append(block.text)
    reply.media |= block.type == "server_tool_use"
    reply.compaction |= block.type == "compaction"
    reply.open_call = RequestedCall(block.id, block.name, block.input) if block.type == "tool_use" else None
    if reply.open_call:
        reply.asked.append(reply.open_call)


def _fold_stop(reply: Reply, reason: str | None) -> None:
    if reason:
        reply.finish_reason, reply.at_limit = reason, reason == "max_tokens"


def _fold_usage(reply: Reply, sent: Json) -> None:
    """A stream's figures are running totals, and a later report leaves out those that have not changed."""
    reply.usage_so_far |= {name: value for name, value in sent.items() if value}
    reply.take_usage(reply.usage_so_far, cache_apart=True)
    for inner in objects_in(sent.get("iterations")):
        if inner.get("type") == "fallback_message":  # a stream began by naming the model that then declined
            reply.model = name_of(inner.get("model")) or reply.model
