"""Ollama's own routes. They stream unless told not to, one JSON object a line."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, reader, with_inner_field
from tailstop.providers.tools import offer_listed
from tailstop.providers.types import ABSENT, Format, Message, Reply, Request, RequestedCall, Result, Rewrite


class Options(Struct):
    num_predict: int | None = None


class Body(Struct):
    model: str
    messages: list[Raw] | None = None
    tools: Raw = ABSENT
    stream: bool | None = None
    options: Options | None = None


class Function(Struct):
    name: str = ""
    arguments: Any = None


class WireCall(Struct):
    function: Function
    id: str | None = None


class WireMessage(Struct):
    role: str = ""
    content: str | None = None
    tool_calls: list[WireCall] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None

    def asked(self) -> list[RequestedCall]:
        calls = self.tool_calls or ()
        return [RequestedCall(call.id or "", call.function.name, call.function.arguments or {}) for call in calls]


class Response(Struct):
    model: str | None = None
    message: WireMessage | None = None
    response: str | None = None  # of /api/generate
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    error: Any = None


_body, _message, _response = reader(Body), reader(WireMessage), reader(Response)


class OllamaChat(Format):
    def request(self, body: bytes) -> Request:
        wire = _body(body)
        limit = (wire.options or Options()).num_predict
        return Request(
            body=body,
            model=wire.model,
            messages=(wire.messages or []) if self.transcript_field else [Raw(body)],
            tools=wire.tools,
            stream=wire.stream is not False,
            output_limit=limit if limit and limit > 0 else None,
            least_output=1,
        )

    def message(self, raw: Raw) -> Message:
        wire = _message(raw)
        if wire.role == "assistant":
            return Message("assistant", wire.content or "", wire.asked())
        if wire.role == "tool":
            return Message("tool", results=[Result.of(wire.tool_call_id, wire.content, name=wire.tool_name)])
        return Message("user" if wire.role == "user" else "system", wire.content or "")

    def read_reply(self, reply: Reply, body: bytes) -> None:
        self.read_event(reply, body)
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        response = _response(data)
        message = response.message or WireMessage(content=response.response)
        reply.model = response.model or reply.model
        reply.texts.append(message.content or "")
        reply.asked += message.asked()
        if response.error:
            reply.error = "provider_error"
        if response.done:
            reply.ended, reply.finish_reason = True, response.done_reason or "stop"
            reply.at_limit = response.done_reason == "length"
        if response.prompt_eval_count or response.eval_count:
            reply.take_usage({"prompt_tokens": response.prompt_eval_count, "completion_tokens": response.eval_count})
        return False

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        return with_inner_field(body, "options", {"num_predict": tokens})

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        result = Result.of(message.get("tool_call_id"), message.get("content"), name=message.get("tool_name"))
        if (text := rewrite(result)) is not None:
            message["content"] = text

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        return offer_listed(fields, allowed)


class OllamaGenerate(OllamaChat):
    operation = "text_completion"
    transcript_field = ""
