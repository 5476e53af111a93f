"""The task, labels and description that a resource gives to all its spans, and that a span may override."""

import msgspec
from msgspec import Struct

from tailstop.core import attributes as own
from tailstop.core.config import Config
from tailstop.core.redact import REDACTED, is_secret_name, scrub, scrub_text
from tailstop_collector.normalize.conventions import genai
from tailstop_collector.normalize.dialect import Names
from tailstop_collector.normalize.values import first_name, name_of
from tailstop_collector.otlp.spans import Attributes, Source

DEFAULT_LABELS = {
    "environment": ("deployment.environment.name", "deployment.environment", "langfuse.environment"),
    "release": ("service.version", "langfuse.release"),
    "team": ("team",),
}
MAX_LABELS = 32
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


def origin_of(source: Source, config: Config, label_names: dict[str, str]) -> Origin:
    resource = source.resource
    task, rank = name_of(resource.get("service.name")) or "unknown", 0
    for key, key_rank in task_keys_of(config):
        if named := name_of(resource.get(key)):
            task, rank = named, key_rank
    own_keys = tuple(key for key in resource if key.startswith(own.LABEL))
    return Origin(
        resource=_described(source),
        task=scrub_text(task),
        task_rank=rank,
        labels={name: scrub_text(value) for name, value in labels_in(resource, own_keys, label_names, {}).items()},
        session=first_name(resource, genai.DIALECT.keys.session),
        run_id=name_of(resource.get(own.RUN_ID)),
    )


def task_keys_of(config: Config) -> list[tuple[str, int]]:
    """With their ranks, lowest first."""
    return [(config.task_attribute, 1), (own.TASK, 2)] if config.task_attribute else [(own.TASK, 2)]


def label_names_of(config: Config) -> dict[str, str]:
    """The label that each attribute gives. Of two attributes for one label, the later wins."""
    defaults = {key: name for name, keys in DEFAULT_LABELS.items() for key in reversed(keys)}
    kept = {key: name for key, name in defaults.items() if name not in config.label_attributes}
    return kept | {key: name for name, key in config.label_attributes.items()}


def labels_in(
    attributes: Attributes, own_keys: Names, label_names: dict[str, str], inherited: dict[str, str]
) -> dict[str, str]:
    labels = dict(inherited)
    for key, name in [*label_names.items(), *((key, key.removeprefix(own.LABEL)) for key in own_keys)]:
        if key in attributes and len(labels) < MAX_LABELS and (value := name_of(attributes[key])):
            labels[name_of(name)] = REDACTED if is_secret_name(key) else value
    return labels


def _described(source: Source) -> str:
    """What says where the process runs comes first, since a long resource is cut short."""
    kept: Attributes = {"otel.scope.name": source.scope[:100]} if source.scope else {}
    room = _MAX_RESOURCE_CHARS
    for key, value in sorted(source.resource.items(), key=lambda item: not item[0].startswith(_LOCATING)):
        if key not in _COMMAND and (size := len(key) + len(str(value)) + 6) <= room:
            kept[key], room = value, room - size
    return msgspec.json.encode(scrub(kept)).decode()
