"""Spans of one shape are read alike, so the search through the conventions is made once for each shape."""

from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from tailstop.core import attributes as own
from tailstop_collector.normalize.conventions import DIALECTS, genai
from tailstop_collector.normalize.dialect import Dialect, Keys, Names, Role
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

_MAX_PLANS = 1024
_MAX_CACHED_KEYS = 300
_NAME_PREFIXES = tuple(dialect.name_prefix for dialect in DIALECTS if dialect.name_prefix)
_METADATA_PREFIXES = (
    *("langsmith.metadata.", "traceloop.association.properties.", "ai.telemetry.metadata."),
    *("langfuse.trace.metadata.", "langfuse.observation.metadata."),
)
_RUN_KEYS = (own.RUN_ID, own.OUTCOME, own.ESCALATED, own.BOUNDARY, own.UNNAMED, own.GUARD)

Numbered = list[list[tuple[str, list[str]]]]  # for each message, its keys with their paths inside it


class ReadPlan(Struct):
    keys: Keys  # only those that such a span has
    roles: tuple[Callable[[ReceivedSpan], Role | None], ...]
    default_role: Role | None
    restaters: tuple[Callable[[ReceivedSpan], Attributes], ...]
    numbered_prompt: Numbered
    numbered_reply: Numbered
    label_keys: Names
    metadata_keys: tuple[tuple[str, str], ...]  # each attribute that holds a framework's metadata, and its bare name
    library: str
    speaks_of_run: bool
    plain_usage: bool  # it has no count but input and output
    by_session: bool
    partial_usage: bool


_plans: dict[tuple[object, ...], ReadPlan] = {}


def plan_of(span: ReceivedSpan) -> ReadPlan:
    attributes, name = span.attributes, span.name
    operation = attributes.get(genai.OPERATION)
    prefix = name.partition(".")[0] if name.startswith(_NAME_PREFIXES) else None
    shape = (span.source.scope, prefix, operation if type(operation) is str else None, *attributes)
    if (plan := _plans.get(shape)) is None:
        plan = _plan(span, operation if type(operation) is str else "")
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        if len(attributes) <= _MAX_CACHED_KEYS:
            _plans[shape] = plan
    return plan


def _plan(span: ReceivedSpan, operation: str) -> ReadPlan:
    attributes = span.attributes
    spoken = [dialect for dialect in DIALECTS if dialect.speaks(span)]
    keys = _present(spoken, attributes)
    prompt = _numbered([dialect.numbered_prompt for dialect in spoken], attributes)
    reply = _numbered([dialect.numbered_reply for dialect in spoken], attributes)
    details = (keys.fresh_input, keys.cache_read, keys.cache_write, keys.cache_write_1h, keys.reasoning, keys.total)
    return ReadPlan(
        keys=keys,
        roles=tuple(dialect.role for dialect in spoken if dialect.role),
        default_role=genai.ROLES.get(operation) or _implied_role(keys, bool(prompt or reply), attributes),
        restaters=tuple(dialect.restate for dialect in spoken if dialect.restate),
        numbered_prompt=prompt,
        numbered_reply=reply,
        label_keys=tuple(key for key in attributes if key.startswith(own.LABEL)),
        metadata_keys=tuple(
            (key, key.removeprefix(prefix))
            for key in attributes
            for prefix in _METADATA_PREFIXES
            if key.startswith(prefix)
        ),
        library=f"{spoken[0].name} {span.source.scope[:100]}".strip(),
        speaks_of_run=any(key in attributes for key in _RUN_KEYS),
        plain_usage=not (any(details) or keys.web_searches or keys.media or keys.usage),
        by_session=any(dialect.by_session for dialect in spoken),
        partial_usage=any(dialect.partial_usage for dialect in spoken),
    )


def _implied_role(keys: Keys, has_messages: bool, attributes: Attributes) -> Role | None:
    """For a span that does not say what it is. HTTP and database spans may inherit a model's name."""
    if keys.input or keys.output or keys.usage or has_messages:
        return "agent" if "agent_name" in attributes and not keys.requested_model else "step"
    return "tool" if "gen_ai.tool.name" in attributes and genai.OPERATION not in attributes else None


def _present(spoken: Sequence[Dialect], attributes: Attributes) -> Keys:
    fields = zip(*(structs.astuple(dialect.keys) for dialect in spoken), strict=True)
    present = (tuple(dict.fromkeys(key for keys in field for key in keys if key in attributes)) for field in fields)
    return Keys(**dict(zip(Keys.__struct_fields__, present, strict=True)))


def _numbered(prefixes: list[str], attributes: Attributes) -> Numbered:
    for prefix in filter(None, prefixes):
        messages: dict[int, list[tuple[str, list[str]]]] = {}
        for key in attributes:
            if key.startswith(prefix):
                number, *path = key[len(prefix) :].split(".", 12)
                if path and number.isdecimal() and len(number) < 9:
                    messages.setdefault(int(number), []).append((key, path))
        if messages:
            return [messages[number] for number in sorted(messages)]
    return []
