"""A tool call that passes through a guard, which can therefore refuse it. Its methods are flows (see `driver.py`)."""

import time

from tailstop import ledger
from tailstop.core import fingerprints
from tailstop.core.events import ToolCall
from tailstop.core.policies import Policy
from tailstop.core.prices import estimate_tokens
from tailstop.core.refusal import Refusal
from tailstop.errors import report_own_fault
from tailstop.export import Span, new_trace_id
from tailstop.guard import spans
from tailstop.guard.driver import Flow, Sleep
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import key_of

CLOCK_SLACK_SECONDS = 0.1  # a deadline of the run that is this near is the one that we have reached


class GuardedTool:
    """Call `admit`, run the tool unless that refuses, and then call `finish`."""

    def __init__(self, guard: Guard, name: str, arguments: object, scope: Scope, call_id: str = "") -> None:
        self.guard, self.name, self.arguments, self.scope = guard, name, arguments, scope
        self.id, self._model_call_id = new_trace_id(), call_id
        self.nudge: str | None = None  # for a proxy, which can reach the model only through the result
        self.actions: list[str] = []  # what policies did to this call, for its span
        self.free = False  # a policy answers it, so it costs nothing
        self._placed = False
        self._start_ns = 0  # while it has a hold
        self._deadline: float | None = None

    def policy(self) -> Flow[Policy | None]:
        try:
            yield from self._place()
        except Exception:
            report_own_fault("placing a tool call")
        return self.guard.policy(self.scope)

    def admit(self) -> Flow[Refusal | None]:
        """Outside any run or session it passes, and is counted when a transcript shows it."""
        guard = self.guard
        try:
            if not (yield from self._place()):
                return None
            cost = ledger.CallCost(*self._weigh(self.arguments))
            admit = ledger.Admit(
                self.scope.run, self.id, cost, self.scope.agents, self.name, source=guard.name, takes_advice=guard.proxy
            )
            while isinstance(answer := (yield admit), ledger.Wait):
                yield Sleep(answer.seconds)
        except Exception:
            report_own_fault("admitting a tool call")
            return guard.refusal_after_fault(self.scope)
        if isinstance(answer, ledger.Rejected):
            return (yield from guard.describe_refusal(self.scope, answer.refusal))
        self._start_ns, self.nudge = time.time_ns(), answer.nudge
        self._deadline = None if answer.seconds_left is None else time.monotonic() + answer.seconds_left
        guard.memory(self.scope.run.id).unsaved = True
        return None

    def begun_span(self) -> Span | None:
        """The name and ids of the span that `finish` will write, for a call that has been admitted in a run."""
        if not self._start_ns:
            return None
        scope = self.scope
        ids = spans.trace_id_of(scope), self._span_id, scope.parent_id
        fields = spans.scope_attributes(scope, self.guard.name)
        return Span(f"execute_tool {self.name}", *ids, self._start_ns, 0, fields)

    @property
    def _span_id(self) -> str:
        return self.id[:16]

    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def postpone(self, seconds: float) -> None:
        """A call inside this one waits for a person."""
        if self._deadline is not None:
            self._deadline += seconds

    def check(self) -> Flow[Refusal | None]:
        """Why the tool must be stopped. Call `finish` all the same."""
        if not self._start_ns:
            return None
        refusal, run_seconds = yield from self.guard.check(self.scope)
        if refusal or self.seconds_left() != 0 or (run_seconds is not None and run_seconds < CLOCK_SLACK_SECONDS):
            return refusal
        reason = f"{self.name} has used up the seconds that its budget allows"
        return (yield from self.finish(reason, failed=True)) or Refusal(self.scope.run.id, "max_seconds", reason)

    def finish(self, result: object, failed: bool = False) -> Flow[Refusal | None]:
        """Why the run or the tool may not go on, if so. Only the first call counts."""
        start_ns, self._start_ns = self._start_ns, 0
        if not start_ns:
            return None
        try:
            refusal = yield from self._settle(start_ns, result, failed)
        except Exception:
            report_own_fault("settling a tool call")
            return None
        return refusal and (yield from self.guard.describe_refusal(self.scope, refusal))

    def _place(self) -> Flow[bool]:
        """Whether the call is in a run."""
        if not self.scope.is_in_run:
            yield from self.guard.refresh()
        elif not self._placed:
            self.scope, self._placed = (yield from self.guard.place(self.scope)), True
        return self._placed

    def _settle(self, start_ns: int, result: object, failed: bool) -> Flow[Refusal | None]:
        scope, guard = self.scope, self.guard
        call = ToolCall(start_ns, time.time_ns(), scope.agent, scope.worker, scope.depth, self.name, failed=failed)
        try:
            call.tokens, call.cost_nanos = self._weigh(self.arguments, result)
            call.arguments = fingerprints.of_arguments(self.arguments)
            call.arguments |= guard.config.loops.exempt_flag(scope.run.task, self.name, self.arguments)
            call.result = fingerprints.of_result("" if result is None else result, failed, self.arguments)
            call.result_chars = len(str(result))
        except Exception:  # an application's object can fail to print, and the call must still be settled
            call.cost_nanos = guard.prices.tool_cost(self.name)
        status: ledger.RunStatus = yield ledger.Settle(
            scope.run.id, self.id, call, key=key_of(self.id), source=guard.name, remember=scope.notes
        )
        if status.counted:
            span = spans.tool_span(scope, guard.name, call, self._model_call_id, self.actions)
            span.span_id = self._span_id
            if guard.config.capture_content:
                span.attributes |= spans.tool_content(self.arguments, result)
            guard.emit(span)
        return status.refusal

    def _weigh(self, *texts: object) -> tuple[int, int]:
        """Tokens and nanodollars. Only a proxy counts the tokens, since the SDK sees them in the next prompt."""
        guard = self.guard
        if self.free or not (guard.proxy or guard.config.prices):
            return 0, 0
        tokens = estimate_tokens(sum(len(str(text)) for text in texts))
        return tokens if guard.proxy else 0, guard.prices.tool_cost(self.name, tokens)
