"""OpenAI's model calls over WebSockets: Responses and Realtime.

A Realtime response has no request that shows its input, since the conversation is at the provider. So
`guard/realtime.py` writes one in the Responses format, whose items are the same.
"""

from typing import Any

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, encode, reader
from tailstop.providers.openai_responses import OpenAIResponses
from tailstop.providers.other import Embeddings
from tailstop.providers.types import Reply, Request, RequestedCall

TRANSCRIBED = "conversation.item.input_audio_transcription.completed"
_TEXT_DELTAS = {f"response.{kind}.delta" for kind in ("output_text", "output_audio_transcript")}
_TEXT_DELTAS |= {f"response.{kind}.delta" for kind in ("text", "audio_transcript")}  # the beta's names


class Part(Struct):
    text: str | None = None
    transcript: str | None = None


class Item(Struct):
    type: str | None = None
    content: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


class Details(Struct):
    reason: str | None = None


class Response(Struct):
    id: str | None = None
    status: str | None = None
    status_details: Details | None = None
    output: list[Item] | None = None
    usage: Json | None = None


class Event(Struct):
    type: str = ""
    delta: Any = None
    response: Response | None = None
    usage: Json | None = None  # of a transcription


_event = reader(Event)


class SocketResponses(OpenAIResponses):
    def request(self, body: bytes) -> Request:
        """The connection remembers a response even when it is not stored."""
        request = super().request(body)
        request.stream = request.stored = True
        return request


class OpenAIRealtime(OpenAIResponses):
    takes_policies = False  # the model and the conversation belong to the session

    def request(self, body: bytes) -> Request:
        request = super().request(body)
        request.stream, request.stored, request.effects = True, False, False
        return request

    def read_event(self, reply: Reply, data: bytes) -> bool:
        event = _event(data)
        if event.type in _TEXT_DELTAS:
            reply.texts.append(str(event.delta))
        elif event.response:
            reply.id = event.response.id or reply.id
            if event.type == "response.done":
                _fold(reply, event.response)
        return False

    def with_advice(self, messages: list[Raw], text: str) -> list[Raw]:
        item = {"type": "message", "role": "system", "content": [{"type": "input_text", "text": text}]}
        return [*messages, Raw(encode(item))]


class RealtimeTranscription(Embeddings):
    """The transcription of one turn of speech, which is billed apart and is known only when it is done."""

    operation = "audio"

    def read_event(self, reply: Reply, data: bytes) -> bool:
        reply.take_usage(_event(data).usage or {})
        reply.ended = True
        return False


def _fold(reply: Reply, response: Response) -> None:
    items, usage = response.output or [], response.usage or {}
    reply.ended = True
    reply.finish_reason = (response.status_details or Details()).reason or response.status or ""
    reply.at_limit = reply.finish_reason == "max_output_tokens"
    reply.error = "provider_error" if response.status == "failed" else ""
    reply.media = True  # so one that was interrupted before its first word is not taken for a blank reply
    if items:
        reply.texts = [part.text or part.transcript or "" for item in items for part in item.content or ()]
        calls = [item for item in items if item.type == "function_call"]
        reply.asked = [RequestedCall(call.call_id or "", call.name or "", call.arguments or "") for call in calls]
    reply.unbilled = response.status in ("cancelled", "failed") and usage.get("total_tokens") == 0
    if usage:
        reply.take_usage(usage)
