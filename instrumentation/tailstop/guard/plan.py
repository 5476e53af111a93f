"""The plan for a model call: what it can cost, how policies shape it, and what its reply teaches the guard."""

import time
from functools import partial

from msgspec import Struct, msgpack, structs

from tailstop import ledger
from tailstop.core import fingerprints
from tailstop.core.events import Mark, Step
from tailstop.core.format import count
from tailstop.core.identity import owner_in
from tailstop.core.policies import Escalation, Policy, Routing
from tailstop.core.prices import Served
from tailstop.core.refusal import Refusal
from tailstop.core.usage import without_passes
from tailstop.export import new_trace_id
from tailstop.guard import charges, identity, input_bound, prompt_changes, spans, worst_case
from tailstop.guard.charges import StepCharge
from tailstop.guard.driver import Blocking, Flow
from tailstop.guard.guard import Guard
from tailstop.guard.memory import HeldContext, LastReply, PromptSize, Quirks, RunMemory, UserText
from tailstop.guard.request import ModelRequest
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import SeenCall, reply_key, tool_calls_in
from tailstop.policies import shaping
from tailstop.policies.lean_context import Caching
from tailstop.providers.json_body import Json, read_fields
from tailstop.providers.types import Reply

ESCALATION = "escalation"  # the name of the allowance for a stronger model, and the rule of its refusals
REPLY_WEIGHT = 50  # what a remembered reply takes besides its digests, so that many short runs fill little memory


class CallPlan(Struct, kw_only=True):
    """All that was worked out about a call before the ledger was asked."""

    admit: ledger.Admit
    memory: RunMemory
    quirks: Quirks
    size: PromptSize  # of what the request shows
    input_tokens: int  # with the context that the provider holds
    tool_calls: list[SeenCall]  # those that the transcript reports, in the order of `admit.reports`
    actions: list[str]  # what the guard did to the call, for its span
    has_policy: bool
    limit: int | None = None  # on output, which the ledger set

    def record_counted(self, guard: Guard, scope: Scope, answer: ledger.Admitted | ledger.Rejected) -> None:
        """Writes spans for the tool calls and marks that the ledger has just counted."""
        for position, seen in enumerate(self.tool_calls):
            if position not in answer.repeated:
                span = spans.tool_span(scope, guard.name, seen.report.call, seen.call.id)
                if guard.config.capture_content:
                    span.attributes |= spans.tool_content(seen.call.arguments, seen.result.text)
                guard.emit(span)
        for mark in self.admit.marks:
            if isinstance(answer, ledger.Admitted):
                guard.emit(spans.mark_span(scope, guard.name, mark))
            elif mark.kind == "agent":
                self.memory.agents.discard((scope.agent, scope.worker))
            else:
                self.memory.state = ""

    def limit_to_send(self, limit: int | None) -> int | None:
        """The ledger's limit, unless the server rejects it. It is left out only where a long reply is paid for."""
        quirks, cost = self.quirks, self.admit.cost
        if limit is None:
            return None
        too_large = 0 < quirks.largest_request < cost.input_tokens + limit
        if cost.output_limit is None:
            is_safe = limit >= input_bound.UNLIMITED_OUTPUT_TOKENS
            if quirks.caps_output or quirks.takes_no_limit or (is_safe and (too_large or quirks.doubts_limit)):
                self.actions.append("limit: left out, since the provider rejects it")
                return None
        if too_large:
            return min(limit, max(quirks.largest_request - cost.input_tokens, quirks.largest_request // 4))
        return limit

    def advice_for(self, request: ModelRequest, pieces: list[tuple[str, str]]) -> str:
        """The rest of a reply is asked for with the same messages as its start."""
        if not request.shown.resumes:
            self.memory.advice = "\n\n".join(text for _, text in pieces) if pieces else ""
        return self.memory.advice

    def sent(self, request: ModelRequest, seconds: float, held_output: int) -> charges.Sent:
        cost = self.admit.cost
        limit = self.limit or cost.output_limit
        return charges.Sent(
            input_tokens=self.input_tokens,
            output_tokens=0 if not cost.output_most else None if limit is None else limit * cost.choices,
            seconds=seconds,
            stream=request.streams and not request.shown.background,
            held_output=held_output,
        )

    def record_reply(
        self, guard: Guard, request: ModelRequest, scope: Scope, reply: Reply, charge: StepCharge
    ) -> tuple[Step, dict[int, bytes]]:
        """The priced step, and the notes that the ledger is to keep for other processes."""
        cost, shown = self.admit.cost, request.shown
        step = Step(0, time.time_ns(), model=request.model, user_message=self._user_message(request, reply))
        charges.price(step, charge, reply, guard.prices, request.route, shown, cost.input_nanos)
        if step.billed:
            step.billed.prompt = prompt_changes.describe(request.transcript, shown, request.digests, reply, self.memory)
        self._remember(guard, request, reply, step, charge)
        if reply.usage and without_passes(reply.usage).output_tokens > (self.limit or cost.output_most) * cost.choices:
            # The server wrote more than we thought it could, so it may know only the older name for a limit.
            key, names = (request.route.host, request.model), request.wire.limit_fields
            known = guard.quirks.put(key, guard.quirks.get(key) or Quirks())
            known.output_most, known.limit_field = 0, names[0] if names and not request.route.own_host else ""
        has_notes = scope.unnamed or shown.stored or shown.continues
        notes = _notes(guard, request, scope, reply, step) if has_notes else {}
        return step, notes | worst_case.remember(guard, request, charge)

    def write_span(
        self, guard: Guard, request: ModelRequest, scope: Scope, step: Step, charge: StepCharge, reply: Reply
    ) -> None:
        limit = [f"limit: at most {count(self.limit)} output tokens"] if self.limit else []
        span = spans.step_span(scope, guard.name, request.route, step, charge, reply, self.actions + limit)
        if guard.config.capture_content:
            transcript = request.transcript
            system = b"" if transcript.reply else bytes(transcript.request.system)  # once for each conversation
            span.attributes |= spans.step_content(transcript.tail, reply, system)
            if charge.error.isdecimal() and (said := spans.error_message(reply.body_start)):  # it may quote the prompt
                span.error = f"{charge.error}: {said}"
        guard.emit(span)

    def _user_message(self, request: ModelRequest, reply: Reply) -> int:
        """Some agents keep their whole history in one message. What they have added to it is then the message."""
        text, last = request.transcript.user_text(one_off=not reply.asked), self.memory.user_text
        known = last.length if hash(text[: last.length]) == last.digest else 0
        if not text or known < len(text):
            self.memory.user_text = last = UserText(len(text), hash(text), fingerprints.of_request(text[known:]))
        return last.fingerprint

    def _remember(self, guard: Guard, request: ModelRequest, reply: Reply, step: Step, charge: StepCharge) -> None:
        transcript, memory, size = request.transcript, self.memory, None
        if charge.outcome == "reported" and not (request.shown.continues or request.shown.cache):
            memory.sizes[step.model] = size = self.size
            # Reasoning can come back in the next request as a mere id.
            size.tokens, size.model = step.context_tokens + charge.usage.reasoning_tokens, step.model
        if step.failed or not transcript.tail:
            return
        text = reply.text
        memory.reply, memory.context_tokens = reply, step.context_tokens
        if text.strip() and not (reply.at_limit and memory.last_answer):
            memory.last_answer = text
        memory.last_reply = LastReply(self.admit.call_id, transcript.digests, reply_key(text, reply.asked), step.end_ns)
        guard.replies.put(transcript.key, (memory.last_reply, size), len(transcript.digests) + REPLY_WEIGHT)
        if request.shown.cache and charge.usage.cache_read_tokens:
            guard.held_contexts.put(request.shown.cache, HeldContext(charge.usage.cache_read_tokens, []))


def _notes(guard: Guard, request: ModelRequest, scope: Scope, reply: Reply, step: Step) -> dict[int, bytes]:
    notes = dict(scope.notes)
    if scope.unnamed and request.wire.transcript_field:
        notes |= identity.notes_left(request.transcript, reply, step.failed)
    for name in () if step.failed else identity.held_names(request.transcript, reply):
        asked = [(call.id, call.name, fingerprints.of_arguments(call.arguments)) for call in reply.asked]
        notes[identity.held_key(name)] = msgpack.encode(guard.held_contexts.put(name, HeldContext(step.tokens, asked)))
    return notes


def plan_call(
    guard: Guard, request: ModelRequest, scope: Scope, shaped_already: bool, may_escalate: bool
) -> Flow[CallPlan | Refusal]:
    """`shaped_already`: an earlier guard has applied the policies and counted the tool calls."""
    transcript = request.transcript
    if request.shaped:
        request.unshape()
    memory = guard.memory(scope.run.id, transcript.request.body if transcript.tail else None)
    is_ours = bool(transcript.tail) and not shaped_already
    policy = guard.policy(scope) if is_ours and request.wire.takes_policies else None
    actions: list[str] = []
    escalation = None
    assumed = memory.quirks | request.on_trial
    if policy and assumed.get("no_shaping"):
        policy = structs.replace(policy, context=None, routing=_only_escalation(policy.routing))
        actions.append("policy: context and routing not applied, since the provider rejected the result")
    if policy or memory.unsigned_messages:
        shaped = yield from _shape(guard, request, scope, policy, memory, may_escalate)
        if isinstance(shaped, Refusal):
            return shaped
        actions, escalation = actions + shaped[0], shaped[1]

    last_reply, last_size = (transcript.earlier and guard.replies.get(transcript.earlier)) or (None, None)
    # An agent that drops the middle of its history seems to go on from its first request, but holds the latest reply.
    latest = memory.last_reply
    if not last_reply or (
        latest and (latest.digests == transcript.digests or latest.reply == transcript.reply != last_reply.reply)
    ):
        last_reply = latest
    if last_size is None or last_size.model != request.model:  # another model counts the same text differently
        last_size = memory.sizes.get(request.model)
    shown = request.shown
    size = input_bound.measure(shown, request.digests, last_size)
    input_tokens, held = size.tokens, None
    if held_name := shown.continues or shown.cache:
        held = yield from guard.held_context(held_name, owner_in(scope.run.labels))
        input_tokens += held.tokens if held else max(memory.context_tokens, input_bound.HELD_CONTEXT_TOKENS)

    if shown.resumes and memory.reply and (usage := memory.reply.usage):  # the reply so far is now input too
        input_tokens = max(input_tokens, usage.input_tokens + usage.output_tokens)
    quirks = guard.quirks.get((request.route.host, request.model)) or Quirks()
    if assumed:
        quirks = structs.replace(quirks, **assumed)
    yield from worst_case.recall(guard, request)
    cost = worst_case.cost(guard, request, input_tokens + (input_bound.ADVICE_TOKENS if is_ours else 0), quirks)
    worst_case.allow_for_one_attempt(cost, shown, quirks)
    tool_calls = tool_calls_in(transcript, scope, last_reply, held) if is_ours and transcript.results else []
    for seen in tool_calls:
        seen.report.call.arguments |= guard.config.loops.exempt_flag(
            scope.run.task, seen.call.name, seen.call.arguments
        )
    admit = ledger.Admit(scope.run, new_trace_id(), cost, scope.agents, reports=[seen.report for seen in tool_calls])
    admit.takes_advice = request.editable and transcript.takes_advice and not (shown.resumes or quirks.no_advice)
    if escalation:
        ceilings = ledger.Ceilings(max_usd=escalation.max_usd, max_steps=escalation.max_calls)
        admit.allowance = ledger.Allowance(ESCALATION, ceilings)
    if guard.proxy and not shaped_already:
        admit.marks, admit.at_most = _implied_marks(scope, memory), guard.delegation_limits(scope)
    return CallPlan(
        admit=admit,
        memory=memory,
        quirks=quirks,
        size=size,
        input_tokens=input_tokens,
        tool_calls=tool_calls,
        actions=actions,
        has_policy=policy is not None,
    )


def _only_escalation(routing: Routing | None) -> Routing | None:
    """Escalation also restricts who may use a model, so no rejection lifts it."""
    return routing and Routing(escalation=routing.escalation)


def _implied_marks(scope: Scope, memory: RunMemory) -> list[Mark]:
    """A proxy learns that an agent has started, or entered a state, from its first call there."""
    marks, now = [], time.time_ns()
    if scope.agents and (scope.agent, scope.worker) not in memory.agents:
        memory.agents.add((scope.agent, scope.worker))
        marks.append(Mark(now, now, "agent", scope.agent, scope.worker, scope.depth))
    if scope.state and scope.state != memory.state:
        memory.state = scope.state
        marks.append(Mark(now, now, "state", scope.agent, scope.worker, scope.depth, scope.state))
    return marks


def _shape(
    guard: Guard, request: ModelRequest, scope: Scope, policy: Policy | None, memory: RunMemory, may_escalate: bool
) -> Flow[tuple[list[str], Escalation | None] | Refusal]:
    """Applies the policy to the request. Gives what was done, and the escalation that the call is under."""
    if not request.editable:
        return ["policy: not applied, since the request is signed or unreadable"], None
    actions, escalation = list[str](), None
    if policy:
        routing, state = policy.routing or Routing(), policy.state_of(scope.state)
        used = (yield ledger.Check(scope.run.id, scope.agents)).used if routing.when_low else 0.0
        blocker = scope.blocker if may_escalate else ""
        choice = shaping.choose_model(
            routing, request.model, state=state, agent=scope.agent, blocker=blocker, used=used
        )
        if routing.escalation and not choice.why and choice.model == routing.escalation.model:
            reason = f"{choice.model} is for escalations, and this call gives no blocker"
            return Refusal(scope.run.id, ESCALATION, reason)
        apply = partial(_apply_policy, guard, request, policy, state, choice)
        runs_users_code = policy.context and policy.context.summariser
        actions, escalation = (yield Blocking(apply)) if runs_users_code else apply()
    if memory.unsigned_messages:
        actions.append(request.drop_thinking(memory.unsigned_messages))
    return actions, escalation


def _apply_policy(
    guard: Guard, request: ModelRequest, policy: Policy, state: str, choice: shaping.ModelChoice
) -> tuple[list[str], Escalation | None]:
    wire, shown = request.wire, request.shown
    fields: Json = read_fields(shown.body)
    done = {}
    try:
        if policy.states and shown.tools:
            done["tools"] = shaping.offer_tools(fields, wire, policy.states, state)
        if policy.context:
            rates = guard.prices.tariff(Served(choice.model, provider=request.route.provider), time.time_ns()).base
            caching = Caching.of(wire, shown, rates)
            messages, done["context"] = guard.trimmer.apply(wire, shown.messages, policy.context, caching)
            fields |= {wire.transcript_field: messages} if done["context"] else {}
    except (AttributeError, KeyError, TypeError, ValueError):  # the provider will say what is wrong with it
        return ["policy: not applied, since the request's tools or messages are malformed"], None
    if choice.model != request.model or choice.escalation:
        done["route"] = f"{request.model} to {choice.model}, {choice.why}"
    if actions := [f"{kind}: {what}" for kind, what in done.items() if what]:
        request.reshape(fields, choice.model)
    return actions, choice.escalation
