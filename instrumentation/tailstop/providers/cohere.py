"""Cohere's chat. Version 2 writes its messages and tools as OpenAI's Chat does, but not its replies."""

from typing import Any

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, reader, text_of
from tailstop.providers.openai_chat import OpenAIChat, WireCall
from tailstop.providers.types import ABSENT, Format, Reply, Request


class Thinking(Struct):
    token_budget: int | None = None


class Body(Struct):
    model: str | None = None
    messages: list[Raw] | None = None
    message: str | None = None  # version 1
    tools: Raw = ABSENT
    stream: bool | None = None
    max_tokens: int | None = None
    thinking: Thinking | None = None


class Counts(Struct):
    billed_units: Json | None = None  # leaves out the tokens that Cohere adds to a prompt


class WireMessage(Struct):
    content: Any = None
    tool_calls: list[WireCall] | WireCall | None = None  # a stream has one at a time


class Response(Struct):
    """Also the delta of an event."""

    id: str | None = None
    message: WireMessage | None = None
    finish_reason: str | None = None
    usage: Counts | None = None


class Event(Struct):
    type: str = ""
    id: str | None = None
    delta: Response | None = None


class OldResponse(Struct):
    """Also an event, the last of which holds the whole response."""

    text: str | None = None
    generation_id: str | None = None
    finish_reason: str | None = None
    meta: Counts | None = None
    response: "OldResponse | None" = None


_body, _response, _event, _old_response = reader(Body), reader(Response), reader(Event), reader(OldResponse)


class CohereChat(OpenAIChat):
    limit_fields = ("max_tokens", "max_tokens")  # it has never had another name

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        if wire.messages is None:
            raise ValueError("the request has no messages")
        return _request(body, wire, wire.messages)

    def read_reply(self, reply: Reply, body: bytes) -> None:
        _fold(reply, _response(body))
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        event = _event(data)
        reply.id = event.id or reply.id
        if event.delta:
            _fold(reply, event.delta, continues_call=event.type == "tool-call-delta")
        reply.ended |= event.type == "message-end"
        return False


class CohereOldChat(Format):
    """Version 1, whose history is not read as a transcript."""

    transcript_field = ""

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        if wire.message is None:
            raise ValueError("the request has no message")
        return _request(body, wire, [Raw(body)])

    def read_reply(self, reply: Reply, body: bytes) -> None:
        event = _old_response(body)
        whole = event.response or event
        reply.id, reply.ended = whole.generation_id or reply.id, bool(event.finish_reason)
        reply.texts.append(event.text or "")
        _fold(reply, Response(finish_reason=event.finish_reason, usage=whole.meta))


def _request(body: bytes, wire: Body, messages: list[Raw]) -> Request:
    return Request(
        body=body,
        model=wire.model or "",
        messages=messages,
        tools=wire.tools,
        stream=bool(wire.stream),
        output_limit=wire.max_tokens,
        limit_field="max_tokens",
        least_output=((wire.thinking and wire.thinking.token_budget) or 0) + 16,
    )


def _fold(reply: Reply, response: Response, continues_call: bool = False) -> None:
    reply.id = response.id or reply.id
    if message := response.message:
        reply.texts.append(text_of(message.content))
        for call in [message.tool_calls] if isinstance(message.tool_calls, WireCall) else message.tool_calls or ():
            if continues_call and reply.asked:
                reply.asked[-1].arguments = f"{reply.asked[-1].arguments}{call.asked().arguments}"
            else:
                reply.asked.append(call.asked())
    if response.finish_reason:
        reply.finish_reason, reply.at_limit = response.finish_reason, response.finish_reason == "MAX_TOKENS"
        reply.error = "provider_error" if response.finish_reason in ("ERROR", "TIMEOUT") else ""
    if response.usage and response.usage.billed_units:
        reply.take_usage(response.usage.billed_units)
