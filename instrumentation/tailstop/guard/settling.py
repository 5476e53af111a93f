"""Turns a reply into a priced step, and keeps what the next call will want to know of it."""

import time

from msgspec import msgpack

from tailstop.core import fingerprints
from tailstop.core.events import Step, Usage
from tailstop.guard import identity
from tailstop.guard.charges import Charge
from tailstop.guard.desk import Desk
from tailstop.guard.memory import Answered, Held, Question, RunMemory
from tailstop.guard.plan import Plan
from tailstop.guard.prompt import Prompt
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import reply_key
from tailstop.ledger import Amount
from tailstop.providers.types import Reply

ANSWER_WEIGHT = 50  # what an entry takes besides its digests, so that many short runs fill little memory


def priced_step(desk: Desk, prompt: Prompt, plan: Plan, reply: Reply, charge: Charge) -> Step:
    usage, request, provider = charge.usage, prompt.request, prompt.route.provider
    step = Step(0, time.time_ns(), model=prompt.model, user_message=_user_message(prompt, plan.memory, reply))
    if charge.error and not charge.estimated and not usage.input_tokens:
        step.failed = True
        return step
    if prompt.route.flat_usd:
        step.cost_nanos, step.estimated = plan.cost.input_nanos, True
        charge.outcome, charge.usage, charge.error = "reported", reply.usage or Usage(), ""
        return step
    model = desk.prices.priced_name(prompt.model, reply.model, provider)
    tier, speed = reply.service_tier or request.service_tier, reply.speed or request.speed
    tariff = desk.prices.tariff(model, provider, step.end_ns, tier, speed)
    step.cost_nanos, step.estimated = tariff.cost(usage), charge.estimated or not tariff.known
    step.tokens, step.failed = usage.input_tokens + usage.output_tokens, charge.error != ""
    step.context_tokens = reply.context_tokens or usage.input_tokens
    if request.compaction or reply.compaction:
        step.compaction = True
    elif charge.whole and prompt.wire.transcript_field:
        text = reply.text
        step.reply, step.tools_asked = fingerprints.of_text(text), len(reply.asked)
        step.blank = not (step.reply or text.strip() or reply.asked or reply.media)
    return step


def _user_message(prompt: Prompt, memory: RunMemory, reply: Reply) -> int:
    """Some agents keep their whole history in one message. What they have added to it is then the message."""
    text, last = prompt.transcript.user_text(one_off=not reply.asked), memory.question
    known = last.length if hash(text[: last.length]) == last.digest else 0
    if not text or known < len(text):
        memory.question = last = Question(len(text), hash(text), fingerprints.of_request(text[known:]))
    return last.fingerprint


def whole_hold(held: Amount) -> tuple[Step, Charge]:
    step = Step(0, time.time_ns(), tokens=held.tokens, cost_nanos=held.nanos, estimated=True)
    return step, Charge("missing", Usage(held.tokens), True)


def remember(desk: Desk, prompt: Prompt, plan: Plan, call_id: str, reply: Reply, step: Step, charge: Charge) -> None:
    transcript, memory, measured = prompt.transcript, plan.memory, None
    if charge.outcome == "reported" and not (prompt.request.continues or prompt.request.cache):
        memory.measured[step.model] = measured = plan.size
        # Reasoning can come back in the next request as a mere id.
        measured.tokens, measured.model = step.context_tokens + charge.usage.reasoning_tokens, step.model
    if step.failed or not transcript.tail:
        return
    text = reply.text
    memory.reply, memory.context_tokens = reply, step.context_tokens
    if text.strip() and not (reply.at_limit and memory.last_answer):
        memory.last_answer = text
    memory.answered = Answered(call_id, transcript.digests, reply_key(text, reply.asked), step.end_ns)
    desk.answers.put(transcript.key, (memory.answered, measured), len(transcript.digests) + ANSWER_WEIGHT)
    if prompt.request.cache and charge.usage.cache_read_tokens:
        desk.held.put(prompt.request.cache, Held(charge.usage.cache_read_tokens, []))


def notes_of(desk: Desk, prompt: Prompt, scope: Scope, reply: Reply, step: Step) -> dict[int, bytes]:
    """What other processes need too, for the ledger to keep."""
    notes = identity.session_note(scope)
    if scope.unnamed and prompt.wire.transcript_field:
        notes |= identity.notes_left(prompt.transcript, reply, step.failed)
    for name in () if step.failed else identity.held_names(prompt.transcript, reply):
        asked = [(call.id, call.name, fingerprints.of_arguments(call.arguments)) for call in reply.asked]
        notes[identity.held_key(name)] = msgpack.encode(desk.held.put(name, Held(step.tokens, asked)))
    return notes
