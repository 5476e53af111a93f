"""A model request on its way out: how it is read, and how the guard's edits are written into it."""

import gzip
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal

from msgspec import structs

from tailstop.errors import report_own_fault
from tailstop.guard.memory import Quirks
from tailstop.guard.transcript import Transcript, digests_of
from tailstop.guard.transport import Edits
from tailstop.policies import shaping
from tailstop.providers.json_body import Json, encode, read_fields, with_field
from tailstop.providers.reading import READABLE_ENCODINGS, inflate
from tailstop.providers.routes import AZURE, OPAQUE, RESPONSES, UNKNOWN, Route, by_body, reaches_provider
from tailstop.providers.types import Request

_OPENAI_MODEL = re.compile(r"(ft:|openai/|azure/)?(gpt-\d|o\d|chatgpt|codex)")
_GZIP_MAGIC = b"\x1f\x8b"


class ModelRequest:
    """`transcript` is the request as the application wrote it, and `shown` as the provider will see it."""

    def __init__(
        self, route: Route, request: Request, headers: Mapping[str, str], readable: bool = True, zipped: bool = False
    ) -> None:
        self.route, self.wire, self.headers = route, route.format, headers
        self.transcript = Transcript(self.wire, request)
        self.readable, self.streams = readable, request.stream or route.streams
        self._signed, self._zipped = headers.get("authorization", "").startswith("AWS4-"), zipped
        self.editable = readable and not self._signed
        self.asked_for_usage = False  # by an edit of ours, so the application must not see the answer
        self.advised: Literal["", "after", "inside"] = ""  # where we put advice, by the last message
        self.sent_limit_field = ""  # the name under which we wrote a limit
        self.on_trial: dict[str, Any] = {}  # the quirks that this call assumes after a rejection (see `fallbacks.py`)
        self.unshape()

    @classmethod
    def read(cls, route: Route, headers: Mapping[str, str], body: bytes) -> "ModelRequest | None":
        """None when only the path looked like a model's."""
        if route.fetches:
            return cls.unread(route, headers, b"")
        route = by_body(route, body)
        if not reaches_provider(route, headers, body):
            return None
        zipped = body.startswith(_GZIP_MAGIC)  # not the header, since a gateway may have unpacked the body already
        try:
            request = route.format.request(inflate(body) if zipped else body)
            is_model_call = route.certain or request.model or route.format is RESPONSES
            return cls(route, request, headers, zipped=zipped) if is_model_call else None
        except ValueError:
            return cls.unread(route, headers, body) if route.certain else None
        except Exception:
            report_own_fault("reading a request")
            return cls.unread(route, headers, body)

    @classmethod
    def unread(cls, route: Route, headers: Mapping[str, str], body: bytes) -> "ModelRequest":
        return cls(route, Request(body=body, model=OPAQUE.request(body).model), headers, readable=False)

    def as_unread(self) -> "ModelRequest":
        return self.unread(self.route, self.headers, self.transcript.request.body)

    @property
    def looks_free(self) -> bool:
        """An unknown route that names no model. It is charged afterwards if its reply reports usage."""
        return self.route.operation == UNKNOWN and not self.model

    def unshape(self) -> None:
        self.shown, self.digests = self.transcript.request, self.transcript.digests
        self.model, self.shaped = self.route.model or self.shown.model, False

    def reshape(self, fields: Json, model: str) -> None:
        if model != self.model and (self.shown.model or not self.route.model):
            fields["model"] = model
        self.shown = self.wire.request(encode(fields))
        self.digests, self.model, self.shaped = digests_of(self.shown), model, True

    def drop_thinking(self, first_messages: int) -> str:
        """Some models bind a thinking block to all that came before it, and take none whose past was edited."""
        messages = shaping.without_thinking(self.wire, self.shown.messages, first_messages)
        self.reshape(read_fields(self.shown.body) | {self.wire.transcript_field: messages}, self.model)
        return "thinking: left out the blocks that the provider had bound to the transcript before our edits"

    def edits(self, limit: int | None, advice: str, quirks: Quirks, capped: bool) -> Edits:
        """`capped`: the run has a ceiling, which relies on the request's own limit being obeyed."""
        request, body, edits = self.shown, self.shown.body, self.unedited()
        self.asked_for_usage = self.editable and not request.reports_usage and not quirks.refuses_stream_options
        self.advised, self.sent_limit_field = "", ""
        if advice and not quirks.no_advice:
            body = self._with_advice(body, advice, quirks)
        own = request.output_limit
        if limit is not None or (capped and self.editable and own and own > 0):
            field = self._limit_field(quirks)
            if limit is not None or field != request.limit_field:
                renamed = request if field == request.limit_field else structs.replace(request, limit_field=field)
                body = self.wire.with_limit(renamed, body, limit or own or 0)
                self.sent_limit_field = field.rpartition(".")[2]
        if self.asked_for_usage:
            body = self.wire.with_usage_report(body)
        if self.route.model and self.model != self.route.model:
            edits.model = self.model
        if self.shaped or body is not request.body:
            edits.body = gzip.compress(body, 1) if self._zipped else body
        return edits

    def _with_advice(self, body: bytes, advice: str, quirks: Quirks) -> bytes:
        """A request with effects gets no second try, so its advice goes where no provider objects."""
        wire, messages = self.wire, self.shown.messages
        wary = self.shown.effects or wire.prefers_advice_inside(self.model)
        inside = quirks.advice_inside or (wary and bool(self.transcript.results))
        advised = wire.with_advice_inside(messages, advice) if inside else wire.with_advice(messages, advice)
        if advised is None:
            return body
        self.advised = "inside" if inside else "after"
        return with_field(body, wire.transcript_field, advised)

    def _limit_field(self, quirks: Quirks) -> str:
        """OpenAI's newer models refuse the oldest name. Other servers all obey it, and some ignore any other."""
        written, names = self.shown.limit_field, self.wire.limit_fields
        if not names or written == names[0]:
            return written
        is_openai = self.route.provider == AZURE or self.route.host.endswith("api.openai.com")
        return quirks.limit_field or (written if is_openai or _OPENAI_MODEL.match(self.model) else names[0])

    def unedited(self) -> Edits:
        """Only the encodings that we cannot read are taken out of what it accepts."""
        readable = None if self._signed else _readable_encodings(self.headers.get("accept-encoding", ""))
        return Edits(headers={"accept-encoding": readable} if readable else {})


@lru_cache(64)
def _readable_encodings(accepted: str) -> str | None:
    """The encodings that both the caller and we can undo, or None if that is all of the caller's."""
    offers = [offer.strip() for offer in accepted.split(",")]
    kept = [offer for offer in offers if offer.partition(";")[0].strip().lower() in READABLE_ENCODINGS]
    return None if kept == offers else ", ".join(kept) or "identity"
