"""Copies of spans for another backend. They pass through opentelemetry-sdk, so its settings and processors apply."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any
from weakref import WeakValueDictionary

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from urllib3.util import parse_url

from tailstop.core import attributes as keys
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.identity import own_trace_id
from tailstop.errors import TailstopError
from tailstop.export.span import Span, resource

TEXT_ATTRIBUTES = (
    *("gen_ai.input.messages", "gen_ai.output.messages"),
    *("gen_ai.tool.call.arguments", "gen_ai.tool.call.result"),
)


class Copier:
    """Writes every span to a tracer provider, with the ids that the collector knows it by."""

    def __init__(self, provider: Any) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("tailstop")  # not the SDK's kind under OTEL_SDK_DISABLED

    def copy(self, span: Span) -> None:
        if isinstance(self._tracer, Tracer):
            _finish(self._start(span), span, {})

    def _start(self, span: Span) -> trace.Span:
        tracer = copy.copy(self._tracer)
        tracer.id_generator = _GivenIds(span)
        parent = trace.INVALID_SPAN
        if span.parent_id:
            flags = trace.TraceFlags(self._is_sampled(span))
            parent = trace.NonRecordingSpan(
                trace.SpanContext(int(span.trace_id, 16), int(span.parent_id, 16), False, flags)
            )
        kind = trace.SpanKind.CLIENT if span.client else trace.SpanKind.INTERNAL
        started: trace.Span = tracer.start_span(
            span.name, trace.set_span_in_context(parent), kind, start_time=span.start_ns
        )
        return started

    def _is_sampled(self, span: Span) -> bool:
        """A run joins the application's trace only if that is recorded. Its own is sampled as its root will be."""
        if span.trace_id != own_trace_id(span.attributes.get(keys.RUN_ID, "")):
            return True
        no_parent = trace.set_span_in_context(trace.INVALID_SPAN)
        return bool(self._tracer.sampler.should_sample(no_parent, int(span.trace_id, 16), "").decision.is_sampled())


class BackendCopier(Copier):
    """For `copy_to`, with a provider of its own."""

    def __init__(self, target: str | SpanExporter) -> None:
        exporter = _exporter(target) if isinstance(target, str) else target
        provider = TracerProvider(ALWAYS_ON, Resource(resource()), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))
        super().__init__(provider)

    def flush(self) -> None:
        self._provider.force_flush()

    def close(self) -> None:
        self._provider.shutdown()


class ApplicationCopier(Copier):
    """For the application's own provider. It gets runs, agents and calls, but not the marks between them."""

    def __init__(self, provider: Any, with_text: bool) -> None:
        super().__init__(provider)
        self._overrides = {keys.COPY: True} | ({} if with_text else dict.fromkeys(TEXT_ATTRIBUTES))
        self._begun: WeakValueDictionary[str, trace.Span] = WeakValueDictionary()

    def copy(self, span: Span) -> None:
        if isinstance(self._tracer, Tracer) and "gen_ai.operation.name" in span.attributes:
            _finish(self._begun.get(span.span_id) or self._start(span), span, self._overrides)

    @contextmanager
    def current(self, span: Span) -> Iterator[object]:
        """Begins a span's copy and makes it the application's current span. Keep what it gives until `copy`."""
        if not isinstance(self._tracer, Tracer):
            yield None
            return
        begun = self._begun[span.span_id] = self._start(span)
        with trace.use_span(begun, record_exception=False, set_status_on_exception=False):
            yield begun


class _GivenIds(IdGenerator):
    def __init__(self, span: Span) -> None:
        self._span = span

    def generate_span_id(self) -> int:
        return int(self._span.span_id, 16)

    def generate_trace_id(self) -> int:
        return int(self._span.trace_id, 16)


def _finish(started: trace.Span, span: Span, overrides: dict[str, Any]) -> None:
    attributes = span.attributes | overrides
    if nanos := attributes.get(keys.COST_NANOS):
        attributes["gen_ai.usage.cost"] = nanos / NANOS_PER_USD
    started.set_attributes({key: value for key, value in attributes.items() if value is not None})
    if span.error is not None:
        started.set_status(trace.StatusCode.ERROR, span.error)
    started.end(span.end_ns)


def _exporter(target: str) -> SpanExporter:
    """The exporters read the rest of the OTEL_EXPORTER_OTLP_* variables themselves."""
    if target != "otlp":
        return OTLPSpanExporter(_traces_url(target))
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol in (None, "", "http/protobuf"):
        return OTLPSpanExporter()
    if protocol != "grpc":
        raise TailstopError(f"Spans cannot be copied with the OTLP protocol {protocol!r}; use http/protobuf or grpc")
    for entry in entry_points(group="opentelemetry_traces_exporter", name="otlp_proto_grpc"):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise TailstopError("To copy spans over gRPC, install opentelemetry-exporter-otlp-proto-grpc")


def _traces_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise TailstopError('Spans are copied to an address that starts with http:// or https://, or to "otlp"')
    parts = parse_url(url)
    path = parts.path or ""
    return url if "trace" in path else parts._replace(path=path.rstrip("/") + "/v1/traces").url
