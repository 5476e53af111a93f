"""Routes that cost money and have no transcript: embeddings, completions of text, images, audio and the rest."""

import re
from typing import Any

from msgspec import Raw, Struct

from tailstop.core.events import Usage
from tailstop.core.values import count_of
from tailstop.providers.json_body import read_any, reader
from tailstop.providers.types import ABSENT, Format, Reply, Request

_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[^\r]+\r\n)*?\r\n([\w./:-]{1,200})\r\n')


class Body(Struct):
    model: str | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    n: int | None = None
    best_of: int | None = None
    prompt: Any = None
    input: Raw = ABSENT


class Choice(Struct):
    text: str | None = None
    finish_reason: str | None = None


class Response(Struct):
    id: str | None = None
    model: str | None = None
    choices: list[Choice] | None = None
    usage: dict[str, Any] | None = None
    usageMetadata: dict[str, Any] | None = None
    inputTextTokenCount: int = 0


_body, _response = reader(Body), reader(Response)


class Plain(Format):
    """Priced by its tokens. The output, if any, has no limit that we can set."""

    operation = "generate_content"
    transcript_field = ""
    can_limit = False

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        prompts = len(wire.prompt) if isinstance(wire.prompt, list) and int not in map(type, wire.prompt) else 1
        return Request(
            body=body,
            model=wire.model or "",
            messages=[Raw(body)],
            stream=bool(wire.stream),
            output_limit=wire.max_tokens,
            limit_field="max_tokens",
            choices=max(wire.n or 1, wire.best_of or 1) * max(prompts, 1),
        )

    def read_reply(self, reply: Reply, body: bytes) -> None:
        self.read_event(reply, body)
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        if data == b"[DONE]":
            reply.ended = True
            return False
        response = _response(data)
        reply.id, reply.model = response.id or reply.id, response.model or reply.model
        for choice in response.choices or ():
            reply.texts.append(choice.text or "")
            reply.at_limit |= choice.finish_reason == "length"
        usage = response.usage or response.usageMetadata or {}
        if usage:
            reply.take_usage(usage)
        if not (
            reply.usage and (reply.usage.input_tokens or reply.usage.units)
        ):  # some embedding servers give one figure
            tokens = count_of(usage.get("total_tokens")) or response.inputTextTokenCount
            reply.usage = Usage(tokens) if tokens else None
        return False


class Embeddings(Plain):
    operation = "embeddings"
    writes = False


class TextCompletion(Plain):
    operation = "text_completion"
    can_limit = True


class Opaque(Plain):
    """Its body may be a form or a file, and says little of what it will cost."""

    def request(self, body: bytes) -> Request:
        try:
            request, spoken = super().request(body), _body(body).input
        except ValueError:
            named = _FORM_MODEL.search(body)
            return Request(body=body, model=named[1].decode() if named else "")
        if spoken and isinstance(text := read_any(spoken), str):
            request.characters = len(text)
        return request
