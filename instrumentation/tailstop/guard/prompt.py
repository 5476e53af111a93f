"""One request on its way out: as it came, as policies shape it, and as it is sent."""

import gzip
from collections.abc import Mapping
from functools import lru_cache

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.prices import Tariff
from tailstop.guard import bounds
from tailstop.guard.answers import Go
from tailstop.guard.memory import Quirks
from tailstop.guard.shaping import without_thinking
from tailstop.guard.transcript import Transcript, digests_of
from tailstop.ledger import CallCost
from tailstop.providers.json_body import Json, encode, read_fields, with_field
from tailstop.providers.reading import READABLE_ENCODINGS, inflate
from tailstop.providers.routes import OPAQUE, RESPONSES, Route
from tailstop.providers.types import Request

MOST_CHOICES = 10_000
LARGEST_LIMIT = 1_000_000
COMPRESSION_RATIO = 4  # assumed of a body that we cannot unpack
_GZIP_MAGIC = b"\x1f\x8b"


class Prompt:
    def __init__(
        self, route: Route, request: Request, headers: Mapping[str, str], readable: bool = True, zipped: bool = False
    ) -> None:
        self.route, self.wire = route, route.format
        self.transcript = Transcript(self.wire, request)
        self.readable, self.streams = readable, request.stream or route.streams
        self._signed = headers.get("authorization", "").startswith("AWS4-")
        self.editable = readable and not self._signed
        self.headers, self._zipped = headers, zipped
        self.unshape()

    @classmethod
    def read(cls, route: Route, headers: Mapping[str, str], body: bytes) -> "Prompt | None":
        """None when only the path looked like a model's."""
        zipped = body.startswith(_GZIP_MAGIC)  # not the header, since a gateway may have unpacked the body already
        try:
            request = route.format.request(inflate(body) if zipped else body)
        except ValueError:
            return cls.unread(route, headers, body) if route.certain else None
        if route.certain or request.model or route.format is RESPONSES:
            return cls(route, request, headers, zipped=zipped)
        return None

    @classmethod
    def unread(cls, route: Route, headers: Mapping[str, str], body: bytes) -> "Prompt":
        return cls(route, Request(body=body, model=OPAQUE.request(body).model), headers, readable=False)

    def as_unread(self) -> "Prompt":
        return self.unread(self.route, self.headers, self.transcript.request.body)

    def unshape(self) -> None:
        self.request, self.digests = self.transcript.request, self.transcript.digests
        self.model, self.shaped = self.route.model or self.request.model, False

    def reshape(self, fields: Json, model: str) -> None:
        if model != self.model and (self.request.model or not self.route.model):
            fields["model"] = model
        self.request = self.wire.request(encode(fields))
        self.digests, self.model, self.shaped = digests_of(self.request), model, True

    def drop_thinking(self, first_messages: int) -> str:
        """Some models bind a thinking block to all that came before it, and take none whose past was edited."""
        messages = without_thinking(self.wire, self.request.messages, first_messages)
        self.reshape(read_fields(self.request.body) | {self.wire.transcript_field: messages}, self.model)
        return "thinking: left out the blocks that the provider had bound to the transcript before our edits"

    def cost(self, tariff: Tariff, input_tokens: int, quirks: Quirks) -> CallCost:
        request = self.request
        choices = min(max(request.choices, 1), MOST_CHOICES)
        if self.route.flat_usd:
            return CallCost(input_nanos=0 if tariff.free else round(self.route.flat_usd * choices * NANOS_PER_USD))
        if not self.readable and self.headers.get("content-encoding"):
            input_tokens *= COMPRESSION_RATIO
        if request.server_tools:
            input_tokens += bounds.SERVER_TOOL_TOKENS
        rates = tariff.rates(input_tokens)
        written = {"": 0.0, "5m": rates.cache_write, "1h": rates.cache_write_1h}[request.cache_write]
        fees = rates.request + request.server_tools * bounds.SERVER_SEARCHES * rates.web_search
        most = quirks.output_most or min(tariff.context_window or bounds.OUTPUT_MOST_TOKENS, bounds.OUTPUT_MOST_TOKENS)
        can_limit = self.editable and self.wire.can_limit
        if not can_limit:
            most = min(most, bounds.UNLIMITED_OUTPUT_TOKENS)
        limit = request.output_limit
        if limit is not None and not 0 <= limit <= LARGEST_LIMIT:  # local servers take either for "no limit"
            limit = None
        return CallCost(
            input_tokens=input_tokens,
            input_nanos=round(input_tokens * max(rates.input, written) + fees),
            output_rate=max(rates.output, rates.reasoning),
            output_limit=limit,
            output_most=max(most, limit or 0) if self.wire.writes else 0,
            choices=choices,
            least_output=min(max(request.least_output, 1), LARGEST_LIMIT),
            can_limit=can_limit,
            streams=self.streams,
        )

    def asks_for_usage(self, quirks: Quirks) -> bool:
        return self.editable and not self.request.reports_usage and not quirks.refuses_stream_options

    def sent(self, limit: int | None, advice: str, quirks: Quirks) -> Go:
        request, body = self.request, self.request.body
        if limit is None and not advice and not self.shaped and request.reports_usage:
            return self.sent_as_it_is()
        if advice:
            body = with_field(body, self.wire.transcript_field, self.wire.with_advice(request.messages, advice))
        if limit is not None:
            if quirks.old_limit_field and request.output_limit is None:
                request.limit_field = "max_tokens"
            body = self.wire.with_limit(request, body, limit)
        if self.asks_for_usage(quirks):
            body = self.wire.with_usage_report(body)
        go = self.sent_as_it_is()
        if self.route.model and self.model != self.route.model:
            go.model = self.model
        if self.shaped or body is not request.body:
            go.body = gzip.compress(body, 1) if self._zipped else body
        return go

    def sent_as_it_is(self) -> Go:
        readable = None if self._signed else _readable(self.headers.get("accept-encoding", ""))
        return Go(headers={"accept-encoding": readable} if readable else {})


@lru_cache(64)
def _readable(accepted: str) -> str | None:
    """The encodings that both the caller and we can undo, or None if that is all of the caller's."""
    offers = [offer.strip() for offer in accepted.split(",")]
    kept = [offer for offer in offers if offer.partition(";")[0].strip().lower() in READABLE_ENCODINGS]
    return None if kept == offers else ", ".join(kept) or "identity"
