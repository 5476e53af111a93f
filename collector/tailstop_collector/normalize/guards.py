"""Reads the attributes that Tailstop defines: what any span may say of its run, and what a guard has worked out."""

from typing import Any

from tailstop.core import attributes as own
from tailstop.core.values import count_of, first_name, name_of
from tailstop_collector.normalize.calls import counted_usage
from tailstop_collector.normalize.conventions.genai import OPERATION
from tailstop_collector.normalize.plans import Plan
from tailstop_collector.normalize.record import MAX_NANOS, Record
from tailstop_collector.otlp.spans import Attributes

_MARKS = ("agent", "handoff", "state", "progress")
_MAX_ACTIONS = 8


def read_run(record: Record, attributes: Attributes) -> None:
    get = attributes.get
    if run_id := name_of(get(own.RUN_ID)):
        record.run_id, record.naming = run_id, "inferred" if get(own.UNNAMED) else "named"
    if (outcome := name_of(get(own.OUTCOME))) in ("success", "failure"):
        record.outcome = outcome
    if (boundary := name_of(get(own.BOUNDARY))) in ("start", "end"):
        record.boundary = boundary
    record.escalated = bool(get(own.ESCALATED))
    record.guard = name_of(get(own.GUARD))


def read_guarded(record: Record, attributes: Attributes, plan: Plan) -> None:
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
    elif record.boundary or get(OPERATION) == "invoke_agent":
        record.kind, record.cost_nanos = "agent", 0
    elif own.COST_NANOS in attributes:
        _read_step(record, attributes, plan)
    else:
        record.kind = "other"


def _read_step(record: Record, attributes: Attributes, plan: Plan) -> None:
    get, keys = attributes.get, plan.keys
    used = counted_usage(attributes, keys)
    record.kind, record.metered = "step", not record.failed or used.input_tokens > 0
    record.model = first_name(attributes, keys.model + keys.requested_model)
    record.response_id = first_name(attributes, keys.response_id)
    record.input_tokens, record.output_tokens = used.input_tokens, used.output_tokens
    record.cache_read_tokens, record.cache_write_tokens = used.cache_read_tokens, used.cache_write_tokens
    record.context_tokens = count_of(get(own.CONTEXT_TOKENS, used.input_tokens))
    record.user_message, record.reply = _number(get(own.USER_MESSAGE)), _number(get(own.REPLY))
    record.blank, record.compaction = bool(get(own.BLANK)), bool(get(own.COMPACTION))
    record.tools_asked = count_of(get(own.TOOLS_ASKED))


def _number(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 1 << 63 else 0
