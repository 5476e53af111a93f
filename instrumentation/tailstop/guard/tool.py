"""A tool call that passes through a guard, which can therefore refuse it."""

import time

from tailstop import ledger
from tailstop.core import fingerprints
from tailstop.core.events import ToolCall
from tailstop.core.policies import Policy
from tailstop.core.prices import estimate_tokens
from tailstop.errors import report_own_fault
from tailstop.export import new_trace_id
from tailstop.guard import identity, spans
from tailstop.guard.answers import Go, Refusal, Wait
from tailstop.guard.desk import Desk
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import key_of

CLOCK_SLACK_SECONDS = 0.1  # a deadline of the run that is this near is the one that we have reached


class Tool:
    def __init__(self, desk: Desk, name: str, arguments: object, scope: Scope, call_id: str = "") -> None:
        self.name, self.arguments, self.scope, self.call_id = name, arguments, scope, call_id
        self.nudge: str | None = None  # for a guard that can only reach the model through the result
        self.actions: list[str] = []  # what policies did to this call, for its span
        self._desk, self.id = desk, new_trace_id()
        self.free = False  # a policy answers it, so it costs nothing
        self._placed = False
        self._start_ns = 0  # while it has a hold
        self._deadline: float | None = None

    def policy(self) -> Policy | None:
        """To be asked before `admit`, which then need not place the call again."""
        try:
            if self.scope.run.id or self.scope.run.session:
                self.scope, self._placed = self._desk.place(self.scope), True
            else:
                self._desk.refresh()
        except Exception:
            report_own_fault("placing a tool call")
        return self._desk.policy(self.scope)

    def admit(self) -> Go | Wait | Refusal:
        """Outside any run or session it passes, and is counted when a transcript shows it."""
        if not (self.scope.run.id or self.scope.run.session):
            return Go()
        try:
            self.scope = scope = self.scope if self._placed else self._desk.place(self.scope)
            tokens, nanos = self._weigh(self.arguments)
            cost, advise = ledger.CallCost(tokens, nanos), self._desk.name == "mcp"
            operation = ledger.Admit(scope.run, self.id, cost, scope.agents, self.name, takes_advice=advise)
            operation.source = self._desk.name
            answer = self._desk.ledger.do(operation)
        except Exception:
            report_own_fault("admitting a tool call")
            return self._desk.refusal_after_fault(self.scope) or Go()
        if isinstance(answer, ledger.Wait):
            return Wait(answer.seconds)
        if isinstance(answer, ledger.Rejected):
            return self._desk.refusal(scope, answer.refusal)
        self._start_ns, self.nudge = time.time_ns(), answer.nudge
        self._deadline = None if answer.seconds_left is None else time.monotonic() + answer.seconds_left
        self._desk.memory(scope.run.id).unsaved = True
        return Go()

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def postpone(self, seconds: float) -> None:
        """A call inside this one waits for a person."""
        if self._deadline is not None:
            self._deadline += seconds

    def check(self) -> Refusal | None:
        """Why the tool must be stopped. Call `finish` all the same."""
        if not self._start_ns:
            return None
        refusal, run_seconds = self._desk.standing(self.scope)
        if refusal or self.seconds_left() != 0 or (run_seconds is not None and run_seconds < CLOCK_SLACK_SECONDS):
            return refusal
        reason = f"{self.name} has used up the seconds that its budget allows"
        overdue = Refusal(run_id=self.scope.run.id, rule="max_seconds", reason=reason, killed=False)
        return self._end(reason, True) or overdue

    def finish(self, result: object, failed: bool = False) -> Refusal | None:
        """A refusal if the run is now killed."""
        refusal = self._end(result, failed)
        return refusal if refusal and refusal.killed else None

    def _end(self, result: object, failed: bool) -> Refusal | None:
        start_ns, self._start_ns = self._start_ns, 0
        if not start_ns:
            return None
        try:
            stop = self._settle(start_ns, result, failed)
        except Exception:
            report_own_fault("settling a tool call")
            return None
        return self._desk.refusal(self.scope, stop) if stop else None

    def _settle(self, start_ns: int, result: object, failed: bool) -> ledger.Refusal | None:
        scope, desk = self.scope, self._desk
        call = ToolCall(start_ns, time.time_ns(), scope.agent, scope.worker, scope.depth, self.name, failed=failed)
        try:
            call.tokens, call.cost_nanos = self._weigh(self.arguments, result)
            call.arguments = fingerprints.of_arguments(self.arguments)
            call.result = fingerprints.of_result("" if result is None else result, failed)
        except Exception:  # an application's object can fail to print, and the call must still be settled
            call.cost_nanos = desk.prices.tool_cost(self.name)
        key, notes = key_of(self.id), identity.session_note(scope)
        standing = desk.ledger.do(ledger.Settle(scope.run.id, self.id, call, key=key, source=desk.name, remember=notes))
        if standing.counted:
            span = spans.tool_span(scope, desk.name, call, self.call_id, self.actions)
            if desk.config.capture_content:
                span.attributes |= spans.tool_content(self.arguments, result)
            desk.emit(span)
        return standing.refusal

    def _weigh(self, *texts: object) -> tuple[int, int]:
        """Tokens and nanodollars. Only the MCP guard counts tokens, as elsewhere they are in the next prompt."""
        if self.free or (self._desk.name != "mcp" and not self._desk.config.prices):
            return 0, 0
        tokens = estimate_tokens(sum(len(str(text)) for text in texts))
        return tokens if self._desk.name == "mcp" else 0, self._desk.prices.tool_cost(self.name, tokens)
