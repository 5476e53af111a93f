"""Asks the ledger to hold a model call, for as long as it says to wait."""

import time

from msgspec import structs

from tailstop import ledger
from tailstop.core.events import Mark
from tailstop.export import new_trace_id
from tailstop.guard import spans
from tailstop.guard.answers import CALL_HEADER, Refusal, Wait
from tailstop.guard.desk import Desk
from tailstop.guard.plan import NeedsBlocker, Plan, plan_call
from tailstop.guard.prompt import Prompt
from tailstop.guard.scope import Scope
from tailstop.policies import states

ESCALATION = "escalation"


class Admission:
    plan: Plan

    def __init__(self, desk: Desk, prompt: Prompt, scope: Scope) -> None:
        self.scope = desk.place(scope, prompt.transcript)
        self.call_id = self.advice = ""
        self.relayed = False  # an earlier guard had admitted this request, and this one has taken over its hold
        self._desk, self._prompt = desk, prompt
        self._followed = desk.name != "gateway"  # its move between states is made; the SDK makes its own

    def ask(self) -> ledger.Admitted | Wait | Refusal:
        try:
            answer = self._ask()
        except NeedsBlocker as needs:
            reason = f"{needs} is for escalations, and this call gives no blocker"
            return Refusal(run_id=self.scope.run.id, rule=ESCALATION, reason=reason, killed=False)
        if isinstance(answer, ledger.Wait):
            return Wait(answer.seconds)
        if self.plan.tool_calls or self._operation.marks:
            self._emit(answer)
        if isinstance(answer, ledger.Rejected):
            return self._desk.refusal(self.scope, answer.refusal)
        if answer.nudge or answer.pressure:
            self._take_advice(answer)
        return answer

    def _ask(self) -> ledger.Admitted | ledger.Wait | ledger.Rejected:
        if not self.call_id:
            earlier = _hold_in(self._prompt.headers.get(CALL_HEADER, "")) if self._desk.name == "gateway" else None
            self._prepare(earlier, bare=earlier is not None)
        answer = self._desk.ledger.do(self._operation)
        if isinstance(answer, ledger.Admitted) and self._bare:
            if answer.took_over:
                self.scope, self.relayed = structs.replace(self.scope, run=answer.took_over), True
                return answer
            # The header was false, or of another ledger, so this guard does the whole job under a new hold.
            self._prepare((self.scope.run.id, self.call_id))
            self._take_advice(answer)
            return self._ask()
        if isinstance(answer, ledger.Rejected) and answer.refusal.rule == ESCALATION and self.plan.allowance:
            self._emit(answer)
            self._prepare(self._operation.takes_over, may_escalate=False)
            self.plan.actions.append(f"route: not escalated, since {answer.refusal.reason}")
            return self._ask()
        return answer

    def _prepare(self, takes_over: tuple[str, str] | None, bare: bool = False, may_escalate: bool = True) -> None:
        if not (bare or self._followed) and (policy := self._desk.policy(self.scope)) and policy.states:
            self.scope, self._followed = states.followed(self._desk, self.scope, policy), True
        prompt, scope = self._prompt, self.scope
        if prompt.shaped:
            prompt.unshape()
        self.plan = plan = plan_call(self._desk, prompt, scope, bare, may_escalate)
        self._bare, self.call_id = bare, new_trace_id()
        self._operation = operation = ledger.Admit(scope.run, self.call_id, plan.cost, scope.agents)
        operation.reports = [seen.report for seen in plan.tool_calls]
        operation.takes_over, operation.takes_advice = takes_over, prompt.editable and prompt.transcript.takes_advice
        if stronger := plan.allowance:
            ceilings = ledger.Ceilings(max_usd=stronger.max_usd, max_steps=stronger.max_calls)
            operation.allowance = ledger.Allowance(ESCALATION, ceilings)
        if self._desk.name == "gateway" and not bare:
            operation.marks, operation.at_most = self._implied_marks(), self._desk.delegation(scope)

    def _implied_marks(self) -> list[Mark]:
        """A gateway learns that an agent has started, or entered a state, from its first call there."""
        scope, memory, now = self.scope, self.plan.memory, time.time_ns()
        marks = []
        if scope.agents and (scope.agent, scope.worker) not in memory.agents:
            memory.agents.add((scope.agent, scope.worker))
            marks.append(Mark(now, now, "agent", scope.agent, scope.worker, scope.depth))
        if scope.state and scope.state != memory.state:
            memory.state = scope.state
            marks.append(Mark(now, now, "state", scope.agent, scope.worker, scope.depth, scope.state))
        return marks

    def _take_advice(self, admitted: ledger.Admitted) -> None:
        for kind, text in ("nudge", admitted.nudge), ("pressure", admitted.pressure):
            if text:
                self.advice = f"{self.advice}\n\n{text}".lstrip()
                self.plan.actions.append(f"{kind}: {text}")

    def _emit(self, answer: ledger.Admitted | ledger.Rejected) -> None:
        """What the ledger has just counted."""
        desk, scope, memory = self._desk, self.scope, self.plan.memory
        for position, seen in enumerate(self.plan.tool_calls):
            if position not in answer.repeated:
                span = spans.tool_span(scope, desk.name, seen.report.call, seen.call.id)
                if desk.config.capture_content:
                    span.attributes |= spans.tool_content(seen.call.arguments, seen.result.text)
                desk.emit(span)
        for mark in self._operation.marks:
            if isinstance(answer, ledger.Admitted):
                desk.emit(spans.mark_span(scope, desk.name, mark))
            elif mark.kind == "agent":
                memory.agents.discard((scope.agent, scope.worker))
            else:
                memory.state = ""


def _hold_in(header: str) -> tuple[str, str] | None:
    """The run and the call."""
    run_id, _, call_id = header.partition("/")
    try:
        return (bytes.fromhex(run_id).decode(), call_id) if call_id else None
    except ValueError:
        return None
