"""The task, labels and description that a resource gives to all its spans, and that a span may override."""

import msgspec
from msgspec import Struct

from tailstop.core.identity import Naming, run_and_session
from tailstop.core.redact import scrub, scrub_text
from tailstop.core.values import name_of
from tailstop_collector.otlp.spans import Attributes, Source

_MAX_RESOURCE_CHARS = 2000
_LOCATING = ("service.", "host.", "process.pid", "container.", "k8s.", "cloud.", "deployment.")
_COMMAND = ("process.command_args", "process.command_line")  # may hold a key that no name gives away


class Origin(Struct):
    resource: str
    task: str
    task_rank: int
    labels: dict[str, str]
    session: str
    run_id: str


def origin_of(source: Source, naming: Naming) -> Origin:
    resource = source.resource
    task, rank = naming.task(resource, name_of(resource.get("service.name")) or "unknown")
    run_id, session = run_and_session([resource])
    return Origin(
        resource=_described(source),
        task=scrub_text(task),
        task_rank=rank,
        labels=naming.describe([resource])[1],
        session=session,
        run_id=run_id,
    )


def _described(source: Source) -> str:
    """What says where the process runs comes first, since a long resource is cut short."""
    kept: Attributes = {"otel.scope.name": source.scope[:100]} if source.scope else {}
    room = _MAX_RESOURCE_CHARS
    for key, value in sorted(source.resource.items(), key=lambda item: not item[0].startswith(_LOCATING)):
        if key not in _COMMAND and (size := len(key) + len(str(value)) + 6) <= room:
            kept[key], room = value, room - size
    return msgspec.json.encode(scrub(kept)).decode()
