"""Carries a guard's spans to the collector: to a file first, so that no way of dying loses them, then by OTLP."""

from tailstop.export.exporter import Exporter, deliver_spooled
from tailstop.export.span import Span, new_span_id, new_trace_id, resource

__all__ = ["Exporter", "Span", "deliver_spooled", "new_span_id", "new_trace_id", "resource"]
