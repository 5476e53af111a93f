"""Turns spans into records. Each span is read on its own, so the result cannot depend on how they were batched.

A span's resource gives it a task and labels, which the span may override. A guard's span already holds its figures.
Any other is read by the plan for its shape (`plans.py`), with `calls.py` for a model call or a tool call.
"""

import time
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Struct, structs

from tailstop.core import attributes as own
from tailstop.core import fingerprints
from tailstop.core.attributes import COPY
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND, Prompt
from tailstop.core.identity import Naming, add_labels, run_and_session
from tailstop.core.prices import Basis, Prices, Served
from tailstop.core.redact import scrub, scrub_text
from tailstop.core.usage import has_long_cache
from tailstop.core.values import MAX_NAME_CHARS, count_of, first_name, name_of, parsed
from tailstop.errors import report_own_fault
from tailstop_collector.normalize import calls, details, messages
from tailstop_collector.normalize.conventions import log_events
from tailstop_collector.normalize.conventions.genai import OPERATION
from tailstop_collector.normalize.dialect import Names, Role
from tailstop_collector.normalize.plans import Numbered, ReadPlan, plan_of
from tailstop_collector.normalize.record import LOG, MAX_NANOS, Record
from tailstop_collector.otlp.spans import STATUS_MESSAGE, Attributes, Batch, ReceivedSpan, Source

MAX_CLOCK_LEAD_NS = 300 * NS_PER_SECOND
METADATA = "metadata"  # OpenInference puts all of a framework's metadata here, as JSON
_LAST_NS = 1 << 62  # in the year 2116
_NAME_FIELDS = ("name", "task", "session", "agent", "worker", "state", "model", "tool", "mark_name", "response_id")
_MAX_RESOURCE_CHARS = 2000
_LOCATING = ("service.", "host.", "process.pid", "container.", "k8s.", "cloud.", "deployment.")
_COMMAND = ("process.command_args", "process.command_line")  # may hold a key that no name gives away
_MARKS = ("agent", "handoff", "state", "progress")
_MAX_ACTIONS = 8
_Rate = Annotated[float, msgspec.Meta(ge=0, le=MAX_NANOS)]
_read_prompt = msgspec.json.Decoder(Prompt).decode
_read_basis = msgspec.json.Decoder(Basis).decode


class Origin(Struct):
    """What a resource gives to all its spans."""

    resource: str
    task: str
    task_rank: int
    labels: dict[str, str]
    session: str
    run_id: str


def read(batch: Batch, config: Config, prices: Prices) -> tuple[list[Record], list[bytes]]:
    """The spans' records, and the JSON of their attributes. Log records that tell nothing of a run are left out."""
    reader = _Reader(config, prices, batch.logs)
    records, kept = [], []
    for span in log_events.without_history(batch.spans) if batch.logs else batch.spans:
        try:
            record = reader.record(span)
        except Exception:
            report_own_fault("reading a span")
            batch.reject("a span could not be read; see the collector's log")
        else:
            if record is not None:
                records.append(record)
                kept.append(span.attributes)
    stored, suspects = details.stored(kept, [record.name for record in records], config.drop_content)
    for place in range(len(records)) if config.drop_content else suspects:
        _scrub(records[place])
    return records, stored


def texts(attributes: Attributes) -> tuple[str, str]:
    """What went into a stored step or tool call, and what came out, for people to read."""
    span, plan = restated(ReceivedSpan("", "", "-", "", 0, 0, False, attributes, Source({}, "")))
    keys, attributes = plan.keys, span.attributes
    if _role(span, plan) == "tool" or (keys.tool and not keys.reply):
        return _shown(attributes, keys.arguments, []), _shown(attributes, keys.result, [])
    return _shown(attributes, keys.prompt, plan.numbered_prompt), _shown(attributes, keys.reply, plan.numbered_reply)


class _Reader:
    def __init__(self, config: Config, prices: Prices, logs: bool) -> None:
        self.prices, self.logs, self.loops = prices, logs, config.loops
        self.naming = Naming(config.task_attribute, config.label_attributes)
        self.origins: dict[Source, Origin] = {}
        self.latest_ns = time.time_ns() + MAX_CLOCK_LEAD_NS

    def record(self, span: ReceivedSpan) -> Record | None:
        plan = plan_of(span)
        if plan.restaters:
            span, plan = restated(span)
        role = _role(span, plan) if plan.roles else plan.default_role
        if role == "dropped" or COPY in span.attributes or (self.logs and not _tells_of_run(span, role, plan)):
            return None
        attributes, keys = span.attributes, plan.keys
        if (origin := self.origins.get(span.source)) is None:
            origin = self.origins[span.source] = _origin_of(span.source, self.naming)
        record = Record(
            trace_id=span.trace_id,
            span_id=span.span_id,
            parent_id=span.parent_id,
            name=span.name[:MAX_NAME_CHARS],
            start_ns=span.start_ns,
            end_ns=span.end_ns,
            failed=span.failed or "error.type" in attributes,
            kind=role or "other",
            run_id=span.trace_id,
            task=origin.task,
            labels=origin.labels,
            resource=origin.resource,
            library=plan.library,
            task_rank=origin.task_rank,
            session=origin.session,
        )
        if not 0 < span.start_ns <= span.end_ns <= self.latest_ns:
            self._mend_times(record)
        if plan.label_keys or not self.naming.keys.isdisjoint(attributes):
            self._name(record, attributes, plan.label_keys)
        if plan.metadata_keys or METADATA in attributes:
            self._name_from_metadata(record, attributes, plan)
        if keys.session:
            record.session = first_name(attributes, keys.session) or origin.session
        if keys.agent:
            record.agent = first_name(attributes, keys.agent)
        if origin.run_id:
            record.run_id, record.naming = origin.run_id, "named"
        if plan.speaks_of_run:
            _read_run(record, attributes)
        if record.failed and (record.boundary or not record.parent_id):
            record.error = _error_of(attributes)
        if record.guard:
            _read_guarded(record, attributes, plan)
        else:
            self._read_unguarded(record, attributes, plan)
        return record

    def _name(self, record: Record, attributes: Attributes, label_keys: Names | None) -> None:
        """Sets the task and labels that a span gives, over those of its resource."""
        record.task, record.task_rank = self.naming.task(attributes, record.task, record.task_rank)
        if labels := self.naming.labels(attributes, label_keys):
            record.labels = add_labels(labels, record.labels)
            record.span_labels += tuple(labels)

    def _name_from_metadata(self, record: Record, attributes: Attributes, plan: ReadPlan) -> None:
        metadata = {name: attributes[key] for key, name in plan.metadata_keys}
        if isinstance(whole := parsed(attributes.get(METADATA)), dict):
            metadata |= whole
        if not self.naming.keys.isdisjoint(metadata) or own.LABEL in "".join(metadata):
            self._name(record, metadata, None)

    def _read_unguarded(self, record: Record, attributes: Attributes, plan: ReadPlan) -> None:
        kind = record.kind
        if kind == "step":
            calls.read_step(record, attributes, plan, self.prices)
        elif kind == "tool":
            calls.read_tool(record, attributes, plan, self.prices)
            if self.loops.exempt and plan.keys.arguments:
                given = messages.bare_arguments(attributes[plan.keys.arguments[0]])
                record.arguments |= self.loops.exempt_flag(record.task, record.tool, given)
        elif kind == "agent":
            record.agent = record.agent or record.name.removeprefix("invoke_agent ").removesuffix(".agent")
            if plan.keys.input:
                calls.read_cost(record, attributes, plan, self.prices)
        elif self.logs and record.parent_id:
            record.message = log_events.MESSAGES[record.name]
            calls.read_messages(record, attributes, plan)
        elif self.logs:  # the only other event that is kept is a user's prompt
            record.user_message = fingerprints.of_arguments([record.span_id])
        if plan.keys.worker:
            record.worker = first_name(attributes, plan.keys.worker)
        if plan.keys.subagent and (subagent := first_name(attributes, plan.keys.subagent)):
            record.agent, record.worker, record.depth = record.agent or "subagent", subagent, 1
        if plan.by_session and record.from_session_log:
            _read_imported(record, attributes)
        if self.logs:
            record.library += LOG
        alone = not record.parent_id and kind in ("step", "tool")
        if record.session and record.naming == "trace" and (plan.by_session or alone):
            record.naming = "session"

    def _mend_times(self, record: Record) -> None:
        known = [at for at in (record.start_ns, record.end_ns) if 0 < at < _LAST_NS]
        record.start_ns = known[0] if known else self.latest_ns - MAX_CLOCK_LEAD_NS
        record.end_ns = max(known, default=record.start_ns)
        record.skewed = True


def _error_of(attributes: Attributes) -> int:
    return fingerprints.of_error(str(attributes.get(STATUS_MESSAGE) or attributes.get("error.type", "")))


def _tells_of_run(event: ReceivedSpan, role: Role | None, plan: ReadPlan) -> bool:
    """Whether a log event is a message of the span that it was logged in, or one that a coding CLI's run counts."""
    if event.parent_id:
        return event.name in log_events.MESSAGES and bool(plan.keys.prompt or plan.keys.reply)
    return bool(role) and plan.by_session


def restated(span: ReceivedSpan) -> tuple[ReceivedSpan, ReadPlan]:
    plan = plan_of(span)
    more: Attributes = {}
    for restate in plan.restaters:
        more |= restate(span)
    if not more:
        return span, plan
    span = structs.replace(span, attributes=span.attributes | more)
    return span, plan_of(span)


def _role(span: ReceivedSpan, plan: ReadPlan) -> Any:
    for role_of in plan.roles:
        if role := role_of(span):
            return role
    return plan.default_role


def _scrub(record: Record) -> None:
    for name in _NAME_FIELDS:
        if value := getattr(record, name):
            setattr(record, name, scrub_text(value))
    record.labels = {name: scrub_text(value) for name, value in record.labels.items()}
    if record.basis:
        record.basis.served = Served(*map(scrub_text, structs.astuple(record.basis.served)))
    record.actions = tuple(map(scrub_text, record.actions))


def _shown(attributes: Attributes, keys: Names, numbered: Numbered) -> str:
    values = [attributes[key] for key in keys]
    if numbered:
        values.insert(0, list(messages.numbered_from_last(attributes, numbered))[::-1])
    value = next(filter(None, values), "")
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=repr).decode()


def _origin_of(source: Source, naming: Naming) -> Origin:
    resource = source.resource
    if resource.get("service.version") == f"v{resource.get('process.runtime.version')}":  # Node's own, and no release
        resource = {key: value for key, value in resource.items() if key != "service.version"}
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


def _read_run(record: Record, attributes: Attributes) -> None:
    get = attributes.get
    if run_id := name_of(get(own.RUN_ID)):
        record.run_id, record.naming = run_id, "inferred" if get(own.UNNAMED) else "named"
    if (outcome := name_of(get(own.OUTCOME))) in ("success", "failure"):
        record.outcome = outcome
    if (boundary := name_of(get(own.BOUNDARY))) in ("start", "end"):
        record.boundary = boundary
    record.escalated = bool(get(own.ESCALATED))
    record.guard = name_of(get(own.GUARD))


def _read_imported(record: Record, attributes: Attributes) -> None:
    """The importer takes the fingerprints, so that the text need not leave its machine."""
    get = attributes.get
    record.depth = count_of(get(own.DEPTH))
    if record.kind == "tool":
        record.arguments, record.result = _number(get(own.ARGUMENTS)), _number(get(own.RESULT))
        record.result_chars = count_of(get(own.RESULT_CHARS)) if record.result else None
        record.failed |= fingerprints.is_failure(record.result)
    else:
        record.user_message, record.reply = _number(get(own.USER_MESSAGE)), _number(get(own.REPLY))
        record.tools_asked, record.new_turn = count_of(get(own.TOOLS_ASKED)), bool(get(own.NEW_TURN))
        record.blank, record.compaction = False, record.compaction or bool(get(own.COMPACTION))


def _read_guarded(record: Record, attributes: Attributes, plan: ReadPlan) -> None:
    get = attributes.get
    record.library = "tailstop"
    record.worker, record.state = name_of(get(own.WORKER)), name_of(get(own.STATE))
    record.depth = count_of(get(own.DEPTH))
    record.cost_nanos, record.estimated = min(_number(get(own.COST_NANOS)), MAX_NANOS), bool(get(own.ESTIMATED))
    if isinstance(actions := get(own.ACTIONS), list):
        record.actions = tuple(map(name_of, actions[:_MAX_ACTIONS]))
    if (mark := get(own.MARK)) in _MARKS and mark:
        record.kind, record.mark = "mark", mark
        record.mark_name, record.mark_value = name_of(get(own.MARK_NAME)), _number(get(own.MARK_VALUE))
    elif get(OPERATION) == "execute_tool":
        record.kind, record.tool = "tool", first_name(attributes, plan.keys.tool)
        record.arguments, record.result = _number(get(own.ARGUMENTS)), _number(get(own.RESULT))
        record.result_chars = count_of(attributes[own.RESULT_CHARS]) if own.RESULT_CHARS in attributes else None
    elif record.boundary or get(OPERATION) == "invoke_agent":
        record.kind, record.cost_nanos = "agent", 0
    elif own.COST_NANOS in attributes:
        _read_guarded_step(record, attributes, plan)
    else:
        record.kind = "other"


def _read_guarded_step(record: Record, attributes: Attributes, plan: ReadPlan) -> None:
    get, keys = attributes.get, plan.keys
    used = calls.counted_usage(attributes, keys)
    record.kind, record.metered = "step", not record.failed or used.input_tokens > 0
    record.model = first_name(attributes, keys.model + keys.requested_model)
    record.response_id = first_name(attributes, keys.response_id)
    record.input_tokens, record.output_tokens = used.input_tokens, used.output_tokens
    record.cache_read_tokens, record.cache_write_tokens = used.cache_read_tokens, used.cache_write_tokens
    record.context_tokens = count_of(get(own.CONTEXT_TOKENS, used.input_tokens))
    with suppress(msgspec.DecodeError, TypeError):  # an earlier guard sends neither
        record.basis = _read_basis(get(own.COST_BASIS, ""))
        parts = msgspec.convert(get(own.COST_PARTS), tuple[int, int, int, int, int])
        record.cost_parts = parts if min(parts) >= 0 and sum(parts) == record.cost_nanos else ()
    with suppress(msgspec.DecodeError, TypeError):
        record.prompt = _read_prompt(get(own.PROMPT, ""))
        record.read_rate = msgspec.convert(get(own.CACHE_READ_RATE), _Rate)
    record.reasoning_tokens = used.reasoning_tokens
    record.long_cache = bool(record.basis and record.basis.usage and has_long_cache(record.basis.usage))
    record.user_message, record.reply = _number(get(own.USER_MESSAGE)), _number(get(own.REPLY))
    record.blank, record.compaction = bool(get(own.BLANK)), bool(get(own.COMPACTION))
    record.tools_asked = count_of(get(own.TOOLS_ASKED))


def _number(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 1 << 63 else 0
