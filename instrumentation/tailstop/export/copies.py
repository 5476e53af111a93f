"""A copy of every span for another backend, through the OpenTelemetry SDK's own processor and exporters."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags
from urllib3.util import parse_url

from tailstop.errors import TailstopError
from tailstop.export.span import Span, resource

SCOPE = InstrumentationScope("tailstop")


class Copier:
    def __init__(self, target: str | SpanExporter) -> None:
        exporter = OTLPSpanExporter(_traces_url(target)) if isinstance(target, str) else target
        self._processor = BatchSpanProcessor(exporter, schedule_delay_millis=1000)
        self._resource = Resource(resource())

    def copy(self, span: Span) -> None:
        self._processor.on_end(
            ReadableSpan(
                span.name,
                context=_context(span.trace_id, span.span_id),
                parent=_context(span.trace_id, span.parent_id) if span.parent_id else None,
                resource=self._resource,
                attributes={key: value for key, value in span.attributes.items() if value is not None},
                kind=SpanKind.CLIENT if span.client else SpanKind.INTERNAL,
                status=Status() if span.error is None else Status(StatusCode.ERROR, span.error),
                start_time=span.start_ns,
                end_time=span.end_ns,
                instrumentation_scope=SCOPE,
            )
        )

    def flush(self) -> None:
        self._processor.force_flush()

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]


def _context(trace_id: str, span_id: str) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED))


def _traces_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise TailstopError("The address for copies of spans must start with http:// or https://")
    return url if (parse_url(url).path or "").strip("/") else url.rstrip("/") + "/v1/traces"
