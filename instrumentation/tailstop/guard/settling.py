"""Turns a reply into a priced step, and keeps what the next call will want to know of it."""

import time

from msgspec import Struct, msgpack, structs

from tailstop.core import fingerprints
from tailstop.core.events import Step, Usage
from tailstop.guard import naming
from tailstop.guard.charges import Charge, Outcome
from tailstop.guard.desk import Desk
from tailstop.guard.memory import Answered, Held
from tailstop.guard.plan import Plan
from tailstop.guard.prompt import Prompt
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import reply_key
from tailstop.ledger import Amount
from tailstop.providers.wire import Reply


class Settlement(Struct, gc=False):
    step: Step
    usage: Usage
    outcome: Outcome
    error: str = ""


def settlement_of(desk: Desk, prompt: Prompt, plan: Plan, reply: Reply, charge: Charge) -> Settlement:
    usage, request, provider = charge.usage, prompt.request, prompt.route.provider
    step = Step(0, time.time_ns(), model=prompt.model, failed=bool(charge.error), estimated=charge.estimated)
    step.user_message = prompt.transcript.user_message
    if charge.free:
        return Settlement(step, usage, charge.outcome, charge.error)
    if prompt.route.flat_usd:
        step.cost_nanos, step.estimated = plan.cost.input_nanos, True
        return Settlement(step, reply.usage or Usage(), "reported")
    prices = desk.prices
    model = prices.priced_name(prompt.model, reply.model, provider)
    tier, speed = reply.service_tier or request.service_tier, reply.speed or request.speed
    step.cost_nanos, unpriced = prices.cost(model, usage, provider, step.end_ns, tier, speed)
    step.estimated |= unpriced
    step.tokens = usage.input_tokens + usage.output_tokens
    step.context_tokens = reply.context_tokens or usage.input_tokens
    step.compaction = request.compaction or reply.compaction
    if prompt.wire.transcript_field and charge.whole and not request.compaction:
        text = reply.text
        step.reply, step.tools_asked = fingerprints.of_text(text), len(reply.asked)
        step.blank = not (text.strip() or reply.asked or reply.media or step.compaction)
    return Settlement(step, usage, charge.outcome, charge.error)


def flat_settlement(held: Amount) -> Settlement:
    step = Step(0, time.time_ns(), tokens=held.tokens, cost_nanos=held.nanos, estimated=True)
    return Settlement(step, Usage(held.tokens), "missing")


def remember(
    desk: Desk, prompt: Prompt, plan: Plan, scope: Scope, call_id: str, reply: Reply, settled: Settlement
) -> dict[int, bytes]:
    """Gives the notes that other processes need too, for the ledger to keep."""
    transcript, memory, step = prompt.transcript, plan.memory, settled.step
    notes = naming.session_note(scope)
    if scope.unnamed and prompt.wire.transcript_field:
        notes |= naming.notes_left(transcript, reply, step.failed)
    measured = None
    if settled.outcome == "reported" and not (prompt.request.continues or prompt.request.cache):
        tokens = step.context_tokens + settled.usage.reasoning_tokens  # which can come back as a mere id
        memory.measured[step.model] = measured = structs.replace(plan.size, tokens=tokens, model=step.model)
    if step.failed or not transcript.tail:
        return notes
    text = reply.text
    memory.reply, memory.context_tokens = reply, step.context_tokens
    if text.strip() and not (reply.at_limit and memory.last_answer):
        memory.last_answer = text
    memory.answered = Answered(call_id, transcript.digests, reply_key(text, reply.asked), step.end_ns)
    desk.answers.put(transcript.key, (memory.answered, measured), len(transcript.digests) + 10)
    if prompt.request.cache and settled.usage.cache_read_tokens:
        desk.held.put(prompt.request.cache, Held(settled.usage.cache_read_tokens, []))
    for name in naming.held_names(transcript, reply):
        asked = [(call.id, call.name, fingerprints.of_arguments(call.arguments)) for call in reply.asked]
        held = desk.held.put(name, Held(step.context_tokens + settled.usage.output_tokens, asked))
        notes[naming.held_key(name)] = msgpack.encode(held)
    return notes
