"""The run that a caller's W3C `traceparent` and `baggage` point to."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from msgspec import structs

from tailstop.core import attributes
from tailstop.core.identity import run_and_session
from tailstop.guard.scope import Scope
from tailstop.ledger import Agent

TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-([0-9a-f]{16})-[0-9a-f]{2}(-.*)?")
MAX_NAME_LENGTH = 256


def is_name(text: str) -> bool:
    return len(text) <= MAX_NAME_LENGTH and text.isprintable()


def within_trace(scope: Scope, carrier: Mapping[str, object]) -> Scope:
    """The scope in the caller's trace, with its baggage. What is malformed is ignored."""
    if isinstance(baggage := carrier.get("baggage"), str):
        scope = _with_baggage(scope, baggage)
    traceparent = carrier.get("traceparent")
    if isinstance(traceparent, str) and (ids := TRACEPARENT.fullmatch(traceparent.strip().lower())):
        return structs.replace(scope, trace_id=ids[1], parent_id=ids[2], caller_trace="" if scope.run.id else ids[1])
    return scope


def with_task(scope: Scope, default: str) -> Scope:
    """Where a trace may be the run, the application's own spans name its task better than a default would."""
    if scope.caller_trace and not (scope.run.session or scope.connection):
        return scope
    return structs.replace(scope, default_task=default)


def _with_baggage(scope: Scope, baggage: str) -> Scope:
    entries = (entry.partition(";")[0].partition("=") for entry in baggage.split(","))
    carried = {
        name: text
        for key, _, value in entries
        if is_name(name := unquote(key.strip())) and is_name(text := unquote(value.strip()))
    }
    run_id, session = run_and_session([carried])
    run = structs.replace(
        scope.run,
        id=scope.run.id or run_id,
        task=scope.run.task or carried.get(attributes.TASK, ""),
        session=scope.run.session or session or None,
    )
    agent = carried.get("gen_ai.agent.name")
    agents = scope.agents or ([Agent(agent)] if agent else [])
    return structs.replace(scope, run=run, agents=agents, repeat=carried.get(attributes.REPEAT, ""), sources=(carried,))
