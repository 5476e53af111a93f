"""What the application's own OpenTelemetry says about a call: its resource and its enclosing spans."""

import sys
from typing import TYPE_CHECKING

import msgspec

from tailstop.core.attributes import LABEL, TASK

if TYPE_CHECKING:
    from tailstop.core.config import Config
    from tailstop.guard.scope import Scope


def traced(scope: "Scope") -> "Scope":
    """The scope placed under the application's own current span, if there is one, so that their spans meet."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_current_span") or not (span := trace.get_current_span()).is_recording():
        return scope
    ids = span.get_span_context()
    trace_id = f"{ids.trace_id:032x}"
    if trace_id == scope.trace_id:
        return scope
    return msgspec.structs.replace(scope, trace_id=trace_id, parent_id=f"{ids.span_id:016x}")


def process_scope(config: "Config | None") -> "Scope":
    """No run, with the task and labels that the resource gives."""
    from tailstop.core.config import Config
    from tailstop.export import resource
    from tailstop.guard.scope import Scope
    from tailstop.ledger import RunInfo

    config, here = config or Config(), resource()
    task = here.get(TASK) or here.get(config.task_attribute or "") or here["service.name"]
    sources = {**config.label_attributes, **{key.removeprefix(LABEL): key for key in here if key.startswith(LABEL)}}
    labels = {name: str(here[key]) for name, key in sources.items() if key in here}
    return Scope(RunInfo("", str(task), labels=labels))
