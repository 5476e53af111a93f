"""OpenAI Chat Completions, which Azure and most other servers speak too."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, encode, read_fields, reader, text_of, with_inner_field, with_text
from tailstop.providers.tools import act_at_provider, offer_listed
from tailstop.providers.types import (
    ABSENT,
    LEAST_THINKING,
    Format,
    Message,
    Reply,
    Request,
    RequestedCall,
    Result,
    Rewrite,
    thinking_within,
)

_MISTRAL = re.compile(r"(?i)(mi[sx]|code|dev|magi|mini|pix|vox)s?tral")
_THINKING_FIELDS = {"thinking": "budget_tokens", "reasoning": "max_tokens"}  # Anthropic's and OpenRouter's


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(Struct):
    messages: list[Raw]
    model: str | None = None
    tools: Raw = ABSENT
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = None
    thinking: Any = None
    reasoning: Any = None
    service_tier: str | None = None
    web_search_options: Raw = ABSENT


class Function(Struct):
    name: str | None = None
    arguments: Any = None
    input: str | None = None  # a custom tool's


class WireCall(Struct):
    id: str | None = None
    index: int | None = None
    function: Function | None = None
    custom: Function | None = None

    def asked(self) -> RequestedCall:
        function = self.function or self.custom or Function()
        return RequestedCall(self.id or "", function.name or "", function.arguments or function.input or "")


class WireMessage(Struct):
    role: str | None = None
    content: Any = None
    refusal: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[WireCall] | None = None
    function_call: Function | None = None
    audio: Any = None

    def calls(self) -> list[WireCall]:
        return self.tool_calls or ([WireCall(function=self.function_call)] if self.function_call else [])


class Choice(Struct):
    index: int | None = None
    message: WireMessage | None = None
    delta: WireMessage | None = None
    finish_reason: str | None = None


class Completion(Struct):
    id: str | None = None
    model: str | None = None
    choices: list[Choice] | None = None
    usage: Json | None = None
    service_tier: str | None = None
    error: Any = None


_body, _message, _completion = reader(Body), reader(WireMessage), reader(Completion)


class OpenAIChat(Format):
    limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens", "max_completion_tokens")

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        old_field = wire.max_tokens is not None and wire.max_completion_tokens is None
        return Request(
            body=body,
            model=wire.model or "",
            messages=wire.messages,
            tools=wire.tools,
            stream=bool(wire.stream),
            reports_usage=not wire.stream or bool(wire.stream_options and wire.stream_options.include_usage),
            output_limit=wire.max_tokens if old_field else wire.max_completion_tokens,
            limit_field="max_tokens" if old_field else "max_completion_tokens",
            least_output=16 + (LEAST_THINKING if _thinking_budgets(wire) else 0),
            choices=wire.n or 1,
            effects=act_at_provider(wire.tools),
            server_tools=bool(wire.web_search_options),
            service_tier=wire.service_tier or "",
        )

    def message(self, raw: Raw) -> Message:
        wire = _message(raw)
        if wire.role == "assistant":
            return Message("assistant", text_of(wire.content or wire.refusal), [call.asked() for call in wire.calls()])
        if wire.role in ("tool", "function"):
            result = Result.of(wire.tool_call_id, wire.content, name=wire.name)
            return Message("tool", results=[result])
        return Message("user" if wire.role == "user" else "system", text_of(wire.content))

    def read_reply(self, reply: Reply, body: bytes) -> None:
        _fold(reply, _completion(body))
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        if data == b"[DONE]":
            reply.ended = True
            return False
        chunk = _completion(data)
        _fold(reply, chunk)
        return chunk.usage is not None and not chunk.choices

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        """The limit goes by one name only, since some servers reject two. Thinking must fit in it."""
        if request.least_output > LEAST_THINKING:
            for outer, budget in _thinking_budgets(_body(body)).items():
                if budget >= tokens:
                    body = with_inner_field(body, outer, {_THINKING_FIELDS[outer]: thinking_within(tokens)})
        if request.output_limit is None:
            return super().with_limit(request, body, tokens)
        others = {name: value for name, value in read_fields(body).items() if name not in self.limit_fields}
        return encode(others | {request.limit_field: tokens})

    def prefers_advice_inside(self, model: str) -> bool:
        return bool(_MISTRAL.search(model))

    def with_usage_report(self, body: bytes) -> bytes:
        return with_inner_field(body, "stream_options", {"include_usage": True})

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        content = message.get("content")
        if (text := rewrite(Result.of(message.get("tool_call_id"), content, name=message.get("name")))) is not None:
            message["content"] = with_text(content, text)

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        return offer_listed(fields, allowed)


def _thinking_budgets(wire: Body) -> dict[str, int]:
    if not (wire.thinking or wire.reasoning):
        return {}
    given = {outer: value for outer in _THINKING_FIELDS if isinstance(value := getattr(wire, outer), dict)}
    budgets = {outer: value.get(_THINKING_FIELDS[outer]) for outer, value in given.items()}
    return {outer: budget for outer, budget in budgets.items() if isinstance(budget, int) and budget > 0}


def _fold(reply: Reply, completion: Completion) -> None:
    reply.id = completion.id or reply.id
    reply.model = completion.model or reply.model
    reply.service_tier = completion.service_tier or reply.service_tier
    if completion.usage:
        reply.take_usage(completion.usage)
    if completion.error:
        reply.error = "provider_error"
    for choice in completion.choices or ():
        reply.at_limit |= choice.finish_reason == "length"
        if choice.index:
            continue
        reply.finish_reason = choice.finish_reason or reply.finish_reason
        if message := choice.delta or choice.message:
            reply.texts.append(text_of(message.content or message.refusal))
            reply.media |= message.audio is not None
            for call in message.calls():
                _fold_call(reply.asked, call, streamed=choice.delta is not None)


def _fold_call(calls: list[RequestedCall], call: WireCall, streamed: bool) -> None:
    asked = call.asked()
    index = len(calls) - 1 if call.index is None else call.index
    if streamed and 0 <= index < len(calls) and asked.id in ("", calls[index].id):
        calls[index].arguments = f"{calls[index].arguments}{asked.arguments}"
    else:
        calls.append(asked)
