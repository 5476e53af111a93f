"""A model call's way through the ledger: held before it is sent, and settled to what it used."""

import time

from tailstop import ledger
from tailstop.core.events import Step
from tailstop.core.format import count
from tailstop.errors import report_own_fault
from tailstop.guard import rejections, spans
from tailstop.guard.admission import Admission
from tailstop.guard.answers import CALL_HEADER, Go, Refusal, Wait
from tailstop.guard.charges import Charge, Ending, Sent, other_charge, reported_charge
from tailstop.guard.desk import Desk
from tailstop.guard.plan import Plan
from tailstop.guard.prompt import Prompt
from tailstop.guard.scope import Scope
from tailstop.guard.settling import notes_of, priced_step, remember, whole_hold
from tailstop.providers.reading import Reading
from tailstop.providers.types import Reply

LEAST_MODEL_LIMIT = 2048  # no model's own limit on output is lower
FRAMING_EVENTS = 64  # of a stream, that carry no token


class GuardedStep:
    plan: Plan
    admitted: ledger.Admitted

    def __init__(self, desk: Desk, prompt: Prompt, scope: Scope) -> None:
        self.scope = scope
        self.open = False  # it has a hold
        self.again = False  # its reply was cut at a share of the budget, and a new attempt gets more
        self.limit: int | None = None  # on output, of ours
        self.deadline: float | None = None
        self.asked_for_usage = False
        self.relayed = False  # an earlier guard admitted this request, and writes its span
        self.handed_over = False  # a later guard took over its hold
        self._desk, self._prompt = desk, prompt
        self._admission: Admission | None = None  # while it waits

    def admit(self) -> Go | Wait | Refusal:
        if not self.open:
            self.again = False
            self._admission = admission = self._admission or Admission(self._desk, self._prompt, self.scope)
            answer = admission.ask()
            self.scope = admission.scope
            if isinstance(answer, Wait):
                return answer
            self._admission = None
            if isinstance(answer, Refusal):
                return answer
            self._begin(admission, answer)
        return self._go()

    def cut_short(self, reply: Reply) -> bool:
        """By the budget, and not by a limit that the application or the model has."""
        if not (reply.at_limit and self.open and self.admitted.for_budget and self.limit):
            return False
        written = reply.usage.output_tokens if reply.usage else self.limit
        return not LEAST_MODEL_LIMIT <= written < 0.9 * self.limit

    def overran(self, reading: Reading) -> bool:
        """Whether a stream has gone past what the budget pays for, as when the server ignores output limits."""
        return self.admitted.for_budget and reading.events > self._held_output + FRAMING_EVENTS

    def mend(self, error: str) -> bool:
        """Whether the provider rejected an edit of ours, which the next `admit` then leaves out."""
        quirks, prompt, memory = self.plan.quirks, self._prompt, self.plan.memory
        added_limit = self.limit is not None and self.plan.cost.output_limit is None and not self.relayed
        if self.asked_for_usage and rejections.knows_no_field(error, "stream_options"):
            quirks.refuses_stream_options = True
        elif added_limit and not quirks.old_limit_field and rejections.knows_no_field(error, "max_completion_tokens"):
            quirks.old_limit_field = True
        elif added_limit and self.limit and rejections.limit_too_large(error):
            if LEAST_MODEL_LIMIT <= (most := rejections.stated_output_most(error)) < self.limit:
                quirks.output_most = most
            self.limit = None
        elif (
            (self.plan.has_policy or memory.advised)
            and rejections.thinking_is_invalid(error)
            and memory.unsigned_messages < len(prompt.request.messages)
        ):
            memory.unsigned_messages = len(prompt.request.messages)
            self.plan.actions.append(prompt.drop_thinking(memory.unsigned_messages))
        else:
            return False
        self._desk.quirks.put((prompt.route.host, prompt.model), quirks)
        return True

    def settle(self, reading: Reading | None, ending: Ending) -> Refusal | None:
        """A refusal when the reply was cut short for the budget, so that it must not pass for an answer."""
        desk, prompt, scope = self._desk, self._prompt, self.scope
        reply = reading.reply if reading else Reply()
        cut_short, self.open = ending.overran or (reply.at_limit and self.cut_short(reply)), False
        notes = {}
        try:
            charge = reported_charge(reply) or other_charge(self._sent(), ending, reading)
            step = priced_step(desk, prompt, self.plan, reply, charge)
            remember(desk, prompt, self.plan, self._call_id, reply, step, charge)
            if scope.unnamed or prompt.request.stored or prompt.request.continues:
                notes = notes_of(desk, prompt, scope, reply, step)
            if charge.usage.output_tokens > (self.limit or self.plan.cost.output_most) * self.plan.cost.choices:
                self._distrust_server()
        except Exception:
            report_own_fault("working out a call's cost")
            step, charge = whole_hold(self.admitted.held)
        step.start_ns = self._start_ns
        if scope.agents or scope.depth:
            step.agent, step.worker, step.depth = scope.agent, scope.worker, scope.depth
        standing = desk.ledger.do(
            ledger.Settle(scope.run.id, self._call_id, step, charge.outcome, cut_short, ending.unseen, remember=notes)
        )
        self.again, self.handed_over = standing.retry, not standing.counted
        untold = standing.cut_elsewhere or (ending.refused_upstream and not standing.counted)
        if cut_short if self.relayed else not untold:  # of two guards, the first writes the span if it learns the cost
            self._emit(step, charge, reply)
        # Even for a reply that stands, since this saves the snapshot and there may be no next call.
        refusal = desk.refusal(scope, standing.refusal) if standing.refusal else None
        return refusal if cut_short else None

    def _sent(self) -> Sent:
        cost, limit = self.plan.cost, self.limit or self.plan.cost.output_limit
        permitted = 0 if not cost.output_most else None if limit is None else limit * cost.choices
        seconds = time.monotonic() - self._began  # a clock that is set back must not earn the run a refund
        streams = self._prompt.streams and not self._prompt.request.background
        return Sent(self.plan.input_tokens, permitted, seconds, streams, self._held_output)

    @property
    def _held_output(self) -> int:
        return self.admitted.held.tokens - self.plan.cost.input_tokens

    def _begin(self, admission: Admission, admitted: ledger.Admitted) -> None:
        self.plan, self._call_id, self._advice = admission.plan, admission.call_id, admission.advice
        self.admitted, self.open, self.limit, self._start_ns = admitted, True, admitted.output_limit, time.time_ns()
        self._began = time.monotonic()
        self.deadline = None if admitted.seconds_left is None else self._began + admitted.seconds_left
        self.relayed = admission.relayed
        self.plan.memory.unsaved = True
        self.plan.memory.advised |= bool(self._advice)

    def _go(self) -> Go:
        prompt = self._prompt
        go = prompt.sent(self.limit, self._advice, self.plan.quirks)
        self.asked_for_usage = prompt.asks_for_usage(self.plan.quirks)
        if self._desk.name == "sdk" and not prompt.route.direct:
            go.headers[CALL_HEADER] = f"{self.scope.run.id.encode(errors='replace').hex()}/{self._call_id}"
        return go

    def _distrust_server(self) -> None:
        """It wrote more than we thought it could, so it may know only the older name for a limit."""
        quirks, route = self.plan.quirks, self._prompt.route
        quirks.output_most, quirks.old_limit_field = 0, not route.own_host
        self._desk.quirks.put((route.host, self._prompt.model), quirks)

    def _emit(self, step: Step, charge: Charge, reply: Reply) -> None:
        actions = self.plan.actions
        if self.limit is not None:
            actions = [*actions, f"limit: at most {count(self.limit)} output tokens"]
        span = spans.step_span(self.scope, self._desk.name, self._prompt.route, step, charge, reply, actions)
        if self._desk.config.capture_content:
            span.attributes |= spans.step_content(self._prompt.transcript.tail, reply)
        self._desk.emit(span)
