"""Turns spans into records. Each span is read on its own, so the result cannot depend on how they were batched."""

import time
from typing import Any

import msgspec
from msgspec import structs

from tailstop.core import fingerprints
from tailstop.core.attributes import LABEL
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.identity import Naming, add_labels
from tailstop.core.prices import Prices
from tailstop.core.redact import scrub_text
from tailstop.core.values import MAX_NAME_CHARS, first_name, parsed
from tailstop.errors import report_own_fault
from tailstop_collector.normalize import calls, details, guards, messages, origins
from tailstop_collector.normalize.dialect import Names
from tailstop_collector.normalize.origins import Origin
from tailstop_collector.normalize.plans import Numbered, Plan, plan_of
from tailstop_collector.normalize.record import LOG, Record
from tailstop_collector.otlp.spans import Attributes, Batch, Source, Span

MAX_CLOCK_LEAD_NS = 300 * NS_PER_SECOND
METADATA = "metadata"  # OpenInference puts all of a framework's metadata here, as JSON
_LAST_NS = 1 << 62  # in the year 2116
_NAME_FIELDS = ("name", "task", "session", "agent", "worker", "state", "model", "tool", "mark_name", "response_id")


def read(batch: Batch, config: Config, prices: Prices) -> tuple[list[Record], list[bytes]]:
    """The spans' records, and the JSON of their attributes. Log records that tell nothing of a run are left out."""
    reader = _Reader(config, prices, batch.logs)
    records, kept = [], []
    for span in batch.spans:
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
    span, plan = _restated(Span("", "", "-", "", 0, 0, False, attributes, Source({}, "")))
    keys, attributes = plan.keys, span.attributes
    if _role(span, plan) == "tool" or (keys.tool and not keys.reply):
        return _shown(attributes, keys.arguments, []), _shown(attributes, keys.result, [])
    return _shown(attributes, keys.prompt, plan.numbered_prompt), _shown(attributes, keys.reply, plan.numbered_reply)


class _Reader:
    def __init__(self, config: Config, prices: Prices, logs: bool) -> None:
        self.prices, self.logs = prices, logs
        self.naming = Naming(config.task_attribute, config.label_attributes)
        self.origins: dict[Source, Origin] = {}
        self.latest_ns = time.time_ns() + MAX_CLOCK_LEAD_NS

    def record(self, span: Span) -> Record | None:
        plan = plan_of(span)
        if plan.restaters:
            span, plan = _restated(span)
        role = _role(span, plan) if plan.roles else plan.default_role
        if role == "dropped" or (self.logs and not (role and plan.by_session)):
            return None
        attributes, keys = span.attributes, plan.keys
        if (origin := self.origins.get(span.source)) is None:
            origin = self.origins[span.source] = origins.origin_of(span.source, self.naming)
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
            guards.read_run(record, attributes)
        if record.guard:
            guards.read_guarded(record, attributes, plan)
        else:
            self._read_unguarded(record, attributes, plan)
        return record

    def _name(self, record: Record, attributes: Attributes, label_keys: Names | None) -> None:
        """Sets the task and labels that a span gives, over those of its resource."""
        record.task, record.task_rank = self.naming.task(attributes, record.task, record.task_rank)
        if labels := self.naming.labels(attributes, label_keys):
            record.labels = add_labels(labels, record.labels)
            record.span_labels += tuple(labels)

    def _name_from_metadata(self, record: Record, attributes: Attributes, plan: Plan) -> None:
        metadata = {name: attributes[key] for key, name in plan.metadata_keys}
        if isinstance(whole := parsed(attributes.get(METADATA)), dict):
            metadata |= whole
        if not self.naming.keys.isdisjoint(metadata) or LABEL in "".join(metadata):
            self._name(record, metadata, None)

    def _read_unguarded(self, record: Record, attributes: Attributes, plan: Plan) -> None:
        kind = record.kind
        if kind == "step":
            calls.read_step(record, attributes, plan, self.prices)
        elif kind == "tool":
            calls.read_tool(record, attributes, plan, self.prices)
        elif kind == "agent":
            record.agent = record.agent or record.name.removeprefix("invoke_agent ").removesuffix(".agent")
            if plan.keys.input:
                calls.read_cost(record, attributes, plan, self.prices)
        elif self.logs:  # the only other event that is kept is a user's prompt
            record.user_message = fingerprints.of_arguments([record.span_id])
        if plan.keys.worker:
            record.worker = first_name(attributes, plan.keys.worker)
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


def _restated(span: Span) -> tuple[Span, Plan]:
    plan = plan_of(span)
    more: Attributes = {}
    for restate in plan.restaters:
        more |= restate(span)
    if not more:
        return span, plan
    span = structs.replace(span, attributes=span.attributes | more)
    return span, plan_of(span)


def _role(span: Span, plan: Plan) -> Any:
    for role_of in plan.roles:
        if role := role_of(span):
            return role
    return plan.default_role


def _scrub(record: Record) -> None:
    for name in _NAME_FIELDS:
        if value := getattr(record, name):
            setattr(record, name, scrub_text(value))
    record.labels = {name: scrub_text(value) for name, value in record.labels.items()}
    record.actions = tuple(map(scrub_text, record.actions))


def _shown(attributes: Attributes, keys: Names, numbered: Numbered) -> str:
    values = [attributes[key] for key in keys]
    if numbered:
        values.insert(0, list(messages.numbered_from_last(attributes, numbered))[::-1])
    value = next(filter(None, values), "")
    return value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=repr).decode()
