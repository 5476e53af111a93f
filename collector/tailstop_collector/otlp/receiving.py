"""What the HTTP and gRPC receivers share: handing a request to ingest, and the answer to one that was taken."""

import time
from concurrent.futures import Future

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from tailstop.core.events import NS_PER_SECOND
from tailstop.errors import TailstopError, log
from tailstop_collector.ingest import Ingest, Overloaded
from tailstop_collector.normalize.reading import MAX_CLOCK_LEAD_NS
from tailstop_collector.otlp.spans import Signal

_LATE_NS = 3600 * NS_PER_SECOND
_WARN_EVERY_SECONDS = 60
_next_warning = 0.0


def hand_over(
    ingest: Ingest, body: bytes, content_type: str, signal: Signal, live: bool = True
) -> tuple[Future[None], Message]:
    """The answer may be sent once the future is done."""
    stored, intake = ingest.receive(body, content_type, signal, live)
    notice = intake.fault or (_clock_notice(*intake.last_times) if live and intake.last_times else "")
    logs = signal == "logs"
    answer = ExportLogsServiceResponse() if logs else ExportTraceServiceResponse()
    if notice:
        answer.partial_success.error_message = notice
        setattr(answer.partial_success, "rejected_log_records" if logs else "rejected_spans", intake.rejected)
        _warn(notice)
    return stored, answer


def retry_after(error: Exception) -> tuple[str, int]:
    """The cause, and the seconds to wait. A sender drops its batch on a 500, so even our own fault asks for a retry."""
    if not isinstance(error, TailstopError):
        log.error("could not take a request", exc_info=error)
        return "the spans could not be stored; see the collector's log", 1
    return str(error), max(round(error.retry_after_seconds), 1) if isinstance(error, Overloaded) else 1


def _clock_notice(start_ns: int, end_ns: int) -> str:
    lead_ns = end_ns - time.time_ns()
    hours = f"{abs(lead_ns) / (3600 * NS_PER_SECOND):.1f} hours"
    if end_ns < start_ns:
        return "a span ends before it starts, so its length is taken as 0; check the sender's clock"
    if lead_ns > MAX_CLOCK_LEAD_NS:
        return f"a span ends {hours} in the future; check the sender's clock"
    return f"a span ended {hours} ago: it comes late, or the sender's clock is slow" if lead_ns < -_LATE_NS else ""


def _warn(notice: str) -> None:
    """Most exporters do not show an answer's notice, so it is logged too."""
    global _next_warning
    if time.monotonic() >= _next_warning:
        _next_warning = time.monotonic() + _WARN_EVERY_SECONDS
        log.warning("OTLP: %s", notice)
