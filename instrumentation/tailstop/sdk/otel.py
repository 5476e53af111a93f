"""What the application's own OpenTelemetry says about a call: its resource, its baggage and the spans around it.

A span knows only its parent's id, so `integrations/opentelemetry.py` links each one to its ancestors as it starts, and
`integrations/servers.py` notes which span was open when a server took a connection. OpenTelemetry is never imported
here, since a program that has not imported it has no spans.
"""

import sys
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import structs

from tailstop import process
from tailstop.core import identity
from tailstop.core.identity import OpenSpan
from tailstop.core.values import Attributes, name_of
from tailstop.errors import log, report_own_fault
from tailstop.sdk.runtime import runtime

if TYPE_CHECKING:
    from tailstop.core.accounts import RunInfo
    from tailstop.core.config import Config
    from tailstop.guard.driver import Flow
    from tailstop.guard.scope import Scope

MAX_ANCESTORS = 64  # a chain of spans that never ends must not keep them all in memory
_ANCESTORS = "_tailstop_ancestors"

# The id of the span that was current when a server accepted the connection that this code serves.
serving_span: ContextVar[int] = ContextVar("tailstop-serving-span", default=0)


def traced(scope: "Scope") -> "Scope":
    """A call's scope under the application's current span, with the attributes that may label its run.

    Outside any run, those attributes and spans may also give it one.
    """
    span, baggage = current_span(), _baggage()
    if scope.run.id and span is None and not baggage:
        return scope
    try:
        spans = _open_spans(span)
        scope = structs.replace(under_span(scope), sources=_sources(span, baggage, spans))
        return scope if scope.run.id else _in_trace(_named(scope, keep_task=False), span, spans)
    except Exception:
        report_own_fault("reading the application's spans")
        return scope


def describe_run(
    scope: "Scope", *, keep_task: bool, metadata: Mapping[str, Any] | None = None, joins_job: bool = False
) -> "Flow[RunInfo]":
    """A run that is being opened, with what attributes say of it. A framework's `metadata` outranks those of spans.

    Without `keep_task`, its task is only the process's default. With `joins_job`, an enclosing span may give its id.
    """
    try:
        span = current_span()
        spans = _open_spans(span)
        own = {key: value for key, value in (metadata or {}).items() if isinstance(key, str)}
        named = _named(structs.replace(scope, sources=(*_sources(span, _baggage(), spans), own)), keep_task)
        return (yield from runtime().guard.describe(_in_trace(named, span, spans) if joins_job else named)).run
    except Exception:
        report_own_fault("reading the application's spans")
        return scope.run


def under_span(scope: "Scope") -> "Scope":
    """So that the guard's spans and the application's meet in one trace."""
    span = current_span()
    if span is None or not span.is_recording():
        return scope
    ids = span.get_span_context()
    trace_id = f"{ids.trace_id:032x}"
    if trace_id == scope.trace_id:
        return scope
    return structs.replace(scope, trace_id=trace_id, parent_id=f"{ids.span_id:016x}")


def process_scope(config: "Config | None") -> "Scope":
    """No run, and the task that the process's resource gives."""
    # These are slow to import, and a program that calls no model never needs them.
    from tailstop.core.accounts import RunInfo
    from tailstop.guard.scope import Scope

    naming = identity.Naming(config.task_attribute if config else None, {})
    return Scope(RunInfo("", naming.describe([_resource()])[0] or _service_name([_resource()])))


def current_span() -> Any:
    """None where there is none. It may be another process's, or one that is not sampled."""
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    return span if current and (span := current()).get_span_context().is_valid else None


def link(span: Any, parent: Any) -> None:
    """Lets a span that is starting be followed outwards."""
    if span.parent is not None and span.parent.span_id == parent.get_span_context().span_id:
        ancestors = getattr(parent, _ANCESTORS, ())
        if len(ancestors) < MAX_ANCESTORS:
            ancestors += (parent,)
        setattr(span, _ANCESTORS, ancestors)


def _baggage() -> Attributes:
    get_all = getattr(sys.modules.get("opentelemetry.baggage"), "get_all", None)
    return get_all() if get_all else {}


def _open_spans(span: Any) -> list[OpenSpan]:
    """The spans around a call that this process records, outermost first."""
    if span is None:
        return []
    return [
        OpenSpan(
            span_id=f"{one.context.span_id:016x}",
            kind=one.kind.name,
            start_ns=one.start_time,
            attributes=one.attributes.copy(),
            serves=one.context.span_id == serving_span.get(),
        )
        for one in (*getattr(span, _ANCESTORS, ()), span)
        if hasattr(one, "instrumentation_scope") and one.start_time and not _is_our_copy(one)
    ]


def _is_our_copy(span: Any) -> bool:
    return getattr(span.instrumentation_scope, "name", "") == "tailstop"


@cache
def _resource() -> Attributes:
    from tailstop.export import resource  # slow to import

    return resource()


def _sources(span: Any, baggage: Attributes, spans: list[OpenSpan]) -> tuple[Attributes, ...]:
    """Weakest first, from the two resources on. Of a job's spans the outermost wins, as in the collector."""
    get_provider = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    own_resource = getattr(span, "resource", None) or getattr(get_provider and get_provider(), "resource", None)
    sources = _resource(), dict(own_resource.attributes) if own_resource else {}, baggage
    if not spans:
        return sources
    first = identity.first_of_job(spans, time.time_ns())
    return *sources, *(one.attributes for one in (*spans[:first], *reversed(spans[first:])))


def _service_name(resources: Sequence[Attributes]) -> str:
    for one in filter(None, reversed(resources)):
        if (name := name_of(one.get("service.name"))) and not name.startswith("unknown_service"):
            return name
    return "python"


def _named(scope: "Scope", keep_task: bool) -> "Scope":
    """With the run id and session that its sources give, where it has none."""
    run = scope.run
    run_id, session = identity.run_and_session(scope.sources)
    task = run.task if keep_task else ""
    run = structs.replace(run, id=run.id or run_id, task=task, session=run.session or session or None)
    return structs.replace(scope, run=run, default_task=_service_name(scope.sources[:2]))


def _in_trace(scope: "Scope", span: Any, spans: list[OpenSpan]) -> "Scope":
    if scope.run.id or span is None:
        return scope
    ids, now_ns = span.get_span_context(), time.time_ns()
    trace_id = f"{ids.trace_id:032x}"
    if (work := identity.unit_of_work(spans, now_ns)) is not None:
        run = structs.replace(scope.run, id=identity.work_run_id(trace_id, spans, work))
        return structs.replace(scope, run=run, unnamed=True)
    if identity.first_of_job(spans, now_ns) or ids.span_id == serving_span.get():
        if not any(one.serves for one in spans) and not serving_span.get():
            _warn_of_old_span()
        return scope
    return structs.replace(scope, caller_trace=trace_id)


process.after_fork(_resource.cache_clear)  # it holds the process id


@cache
def _warn_of_old_span() -> None:
    log.warning(
        "A span that has been open for over an hour is not taken for one job, so its model calls do not share a "
        "run's ceilings. Wrap a longer job in tailstop.run()."
    )
