"""All that is worked out about a model call before the ledger is asked."""

from msgspec import Struct

from tailstop.core.policies import Escalation, Policy, Routing
from tailstop.guard import bounds, shaping
from tailstop.guard.desk import Desk
from tailstop.guard.lean import Caching
from tailstop.guard.memory import Measured, Quirks, RunMemory
from tailstop.guard.prompt import Prompt
from tailstop.guard.reports import Seen, tool_calls_in
from tailstop.guard.scope import Scope
from tailstop.ledger import CallCost, Check
from tailstop.providers.json_body import Json, read_fields


class Plan(Struct):
    memory: RunMemory
    quirks: Quirks
    size: Measured  # of what the request shows
    input_tokens: int  # with the context that the provider holds
    cost: CallCost
    tool_calls: list[Seen]
    actions: list[str]
    allowance: Escalation | None
    has_policy: bool


class NeedsBlocker(Exception):
    """The request asks for the model that only an escalation may use."""


def plan_call(desk: Desk, prompt: Prompt, scope: Scope, bare: bool = False, may_escalate: bool = True) -> Plan:
    """`bare`: another guard has applied the policies and counted the tool calls."""
    transcript, route = prompt.transcript, prompt.route
    memory = desk.note_request(scope.run.id, transcript.request.body) if transcript.tail else desk.memory(scope.run.id)
    policy = desk.policy(scope) if transcript.tail and not bare else None
    shapes = policy or memory.unsigned_messages
    actions, allowance = _shape(desk, prompt, scope, policy, memory, may_escalate) if shapes else ([], None)
    answered, measured = (transcript.earlier and desk.answers.get(transcript.earlier)) or (None, None)
    if memory.answered and memory.answered.digests == transcript.digests:
        answered = memory.answered
    if measured is None or measured.model != prompt.model:  # another model counts the same text differently
        measured = memory.measured.get(prompt.model)
    size = bounds.measure(prompt.request, prompt.digests, measured)
    held_name = prompt.request.continues or prompt.request.cache
    held = desk.recall(held_name) if held_name else None
    held_tokens = held.tokens if held else max(memory.context_tokens, bounds.HELD_CONTEXT_TOKENS) if held_name else 0
    tier = "" if prompt.request.service_tier == "flex" else prompt.request.service_tier  # flex may not be served
    tariff = desk.prices.tariff(prompt.model, route.provider, 0, tier, prompt.request.speed)
    input_tokens = size.tokens + held_tokens
    quirks = desk.quirks.get((route.host, prompt.model)) or Quirks()
    reports = transcript.results and not bare
    tool_calls = tool_calls_in(transcript, scope, answered or memory.answered, held) if reports else []
    cost = prompt.cost(tariff, input_tokens + (0 if bare or not transcript.tail else bounds.ADVICE_TOKENS), quirks)
    return Plan(memory, quirks, size, input_tokens, cost, tool_calls, actions, allowance, policy is not None)


def _shape(
    desk: Desk, prompt: Prompt, scope: Scope, policy: Policy | None, memory: RunMemory, may_escalate: bool
) -> tuple[list[str], Escalation | None]:
    if not prompt.editable:
        return ["policy: not applied, since the request is signed or unreadable"], None
    actions, allowance = _apply(desk, prompt, scope, policy, may_escalate) if policy else ([], None)
    if memory.unsigned_messages:
        actions.append(prompt.drop_thinking(memory.unsigned_messages))
    return actions, allowance


def _apply(
    desk: Desk, prompt: Prompt, scope: Scope, policy: Policy, may_escalate: bool
) -> tuple[list[str], Escalation | None]:
    wire, request, state = prompt.wire, prompt.request, policy.state_of(scope.state)
    choice = _route(desk, policy.routing or Routing(), prompt.model, state, scope, may_escalate)
    fields: Json = read_fields(request.body)
    done = {}
    try:
        if policy.states and request.tools:
            done["tools"] = shaping.offer_tools(fields, wire, policy.states, state)
        if policy.context:
            caching = Caching.of(wire, request, desk.prices.tariff(choice.model, prompt.route.provider).base)
            messages, done["context"] = desk.lean.apply(wire, request.messages, policy.context, caching)
            fields |= {wire.transcript_field: messages} if done["context"] else {}
    except (AttributeError, KeyError, TypeError, ValueError):  # the provider will say what is wrong with it
        return ["policy: not applied, since the request's tools or messages are malformed"], None
    if choice.model != prompt.model or choice.allowance:
        done["route"] = f"{prompt.model} to {choice.model}, {choice.why}"
    if actions := [f"{kind}: {what}" for kind, what in done.items() if what]:
        prompt.reshape(fields, choice.model)
    return actions, choice.allowance


def _route(desk: Desk, routing: Routing, asked: str, state: str, scope: Scope, may_escalate: bool) -> shaping.Choice:
    used = desk.ledger.do(Check(scope.run.id, scope.agents)).used if routing.when_low else 0.0
    choice = shaping.choose_model(routing, asked, state, scope, used, may_escalate)
    if routing.escalation and not choice.why and choice.model == routing.escalation.model:
        raise NeedsBlocker(choice.model)
    return choice
