"""A tool call under a policy. It is admitted like any other, but may wait, or be answered in the tool's place."""

import json
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from tailstop.core import attributes
from tailstop.core.approvals import Approval
from tailstop.core.format import duration
from tailstop.core.policies import Policy, ToolPolicy
from tailstop.core.refusal import Refusal
from tailstop.errors import report_own_fault
from tailstop.guard import spans, states
from tailstop.guard.driver import Flow, Sleep
from tailstop.guard.tool_call import GuardedTool
from tailstop.ledger import Claim, Ending, Finish, LedgerUnreachable, NotAllowed, Ruling
from tailstop.policies import operations, values

MAX_ARGUMENT_CHARS = 200_000
MAX_RESULT_BYTES = 1 << 20
OUTAGE_SECONDS = 30
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.02, 1.0


class Answer(Struct):
    """The caller gets this, and the tool is not run."""

    result: Any
    recorded: bool = True  # else it is a sentence of ours


class ToolGate:
    """Its methods are flows (see `driver.py`). `salt` tells apart two gates that one call passes in one process."""

    def __init__(
        self,
        tool: GuardedTool,
        policy: Policy,
        *,
        name: str,
        rules: ToolPolicy,
        arguments: object,
        schema_fault: Callable[[], str],
        salt: str = "",
    ) -> None:
        self.name, self.rules = name, rules
        self.operation_id: str | None = None
        self._guard, self._tool, self._policy = tool.guard, tool, policy
        self._arguments, self._schema_fault, self._salt = arguments, schema_fault, salt
        self._granted: Claim | None = None  # until its ending has been recorded

    def admit(self, on_wait: Callable[[float], None] = lambda seconds: None) -> Flow[Refusal | Answer | None]:
        """None lets the tool run. `on_wait` hears of each wait for a person.

        A call that is answered or refused here is counted all the same, so that the loop rules see it.
        """
        try:
            instead: Refusal | Answer | None = (yield from self._check_state()) if self._policy.states else None
            claim = None if instead or self.rules == ToolPolicy() else (yield from self._prepare())
            if isinstance(claim, Claim):
                ruling = yield from self._await_ruling(claim, on_wait)
                if isinstance(ruling, Refusal):
                    return ruling
                instead = self._follow(claim, ruling) if ruling else None
            else:
                instead = instead or claim
        except Exception:
            report_own_fault("applying a tool's policy")
            return self._refuse("fault", f"Tailstop could not apply the policy of {self.name}; its log has the cause")
        self._tool.free = instead is not None
        try:
            refusal = yield from self._tool.admit()
        except GeneratorExit:
            raise
        except BaseException:
            yield from self.record("unapplied")
            raise
        if refusal:
            yield from self.record("unapplied")
        return refusal or instead

    def record(self, ending: Ending, result: object = None) -> Flow[None]:
        """What became of the call. Only the first word counts."""
        if (claim := self._granted) is None:
            return
        self._granted, rules = None, self.rules
        kept = _kept(result) if rules.writes or (rules.repeats == "reuse" and ending == "done") else None
        if rules.repeats == "reuse" and ending == "done" and kept is None:
            ending = "failed"  # so the next call runs
        try:
            yield Finish(claim.run.id, claim.source, claim.operation_id, claim.attempt, ending, kept)
        except Exception:
            report_own_fault("recording a tool's result")

    def _check_state(self) -> Flow[Refusal | None]:
        tool, policy = self._tool, self._policy
        if self._guard.proxy:
            tool.scope = yield from states.follow(self._guard, tool.scope)
        name = policy.state_of(tool.scope.state)
        state = (policy.states or {}).get(name)
        if state is None or not state.allows(tool.name):
            others = f"its tools are {', '.join(state.tools)}" if state and state.tools else "it has no tools"
            return self._refuse("state", f"{tool.name} cannot be used in the state {name}; {others}")
        if fault := self._schema_fault():
            return self._refuse("schema", f"the arguments of {tool.name} do not fit its schema", fault)
        return None

    def _prepare(self) -> Flow[Claim | Refusal | None]:
        """None when the call needs no record."""
        tool, rules = self._tool, self.rules
        dry_run = bool(rules.writes and self._policy.dry_run)
        if not tool.scope.run.id:
            if not (rules.approval or dry_run):
                return None
            tool.scope = yield from self._guard.place(tool.scope)  # a run of its own, for the person to find it by
        try:
            arguments = values.canonical(values.plain(self._arguments))
        except ValueError as error:
            if not (rules.writes or rules.approval):
                return None
            cure = "pass its id, or list the parameter in @tailstop.tool(ignore=...)"
            return self._refuse("write", f"a call of {self.name} cannot be recorded, since {error}; {cure}")
        shown = operations.for_a_person(arguments) if rules.writes or rules.approval else ""
        if len(shown) > MAX_ARGUMENT_CHARS and rules.approval:
            return self._refuse("approval", f"arguments of over {MAX_ARGUMENT_CHARS:,} characters cannot be approved")
        scope = tool.scope
        operation_id = operations.operation_id(scope.run.id, self.name, arguments, self._salt + scope.repeat)
        return Claim(
            scope.run,
            source=self._guard.name,
            operation_id=operation_id,
            attempt=operations.attempt(tool.id),
            tool=self.name,
            rules=rules,
            arguments=shown[:MAX_ARGUMENT_CHARS],
            dry_run=dry_run,
            agents=scope.agents,
            remember=scope.notes,
        )

    def _await_ruling(self, claim: Claim, on_wait: Callable[[float], None]) -> Flow[Ruling | Refusal | None]:
        """Polls while a person or another attempt is in the way. None when a read may go on without the ledger."""
        began = heard = time.monotonic()
        approval_id = ""
        while True:
            try:
                ruling: Ruling = yield claim
            except (LedgerUnreachable, NotAllowed) as error:
                if not (self.rules.writes or self.rules.approval):
                    return None
                # A call that waits for a person rides out an outage for as long as the answer may take.
                patience = max(OUTAGE_SECONDS, self.rules.approval_seconds if approval_id else 0)
                if isinstance(error, NotAllowed) or time.monotonic() - heard >= patience:
                    return self._refuse(
                        "ledger", f"{self.name} was not run, since it could not be recorded", str(error)
                    )
            else:
                heard = time.monotonic()
                if ruling.refusal:
                    return (yield from self._guard.describe_refusal(self._tool.scope, ruling.refusal))
                if ruling.kind not in ("busy", "waiting"):
                    return ruling
                if ruling.rival and operations.has_died(ruling.rival):
                    claim = structs.replace(claim, dead=ruling.rival)
                if ruling.approval and ruling.approval.id != approval_id:
                    approval_id = ruling.approval.id
                    self._announce(ruling.approval)
            seconds = min(max((time.monotonic() - began) / 10, SHORTEST_POLL_SECONDS), LONGEST_POLL_SECONDS)
            if approval_id:
                on_wait(seconds)
            yield Sleep(seconds)

    def _announce(self, approval: Approval) -> None:
        about = {attributes.ESCALATED: approval.question, attributes.ACTIONS: [f"approval: waits for {approval.id}"]}
        self._guard.emit(spans.note_span(self._tool.scope, self._guard.name, f"approval of {approval.tool}", about))

    def _follow(self, claim: Claim, ruling: Ruling) -> Answer | Refusal | None:
        name, rules, actions = self.name, self.rules, self._tool.actions
        if ruling.kind == "go":
            self._granted, self.operation_id = claim, claim.operation_id if rules.writes else None
            if approval := ruling.approval:
                actions.append(f"approval: {approval.id} approved by {approval.by}")
            actions += [f"write: operation {claim.operation_id}"] * rules.writes
            return None
        if ruling.approval:
            return self._refuse("approval", _declined(ruling.approval), ruling.approval.reason)
        if ruling.kind == "dry_run":
            actions.append(f"dry run: operation {claim.operation_id} was recorded and not applied")
            return Answer(f"Dry run: {name} was recorded and not applied.", recorded=False)
        result = json.loads(ruling.result) if ruling.result else None
        if ruling.kind == "failed":
            reason = f"{name} failed earlier with these arguments and may have been applied, so it is not tried again"
            return self._refuse("write", reason, str(result or "")[:1000])
        if rules.repeats == "block":
            return self._refuse("repeat", f"{name} was already called with these arguments; use its earlier result")
        actions.append(
            f"write: operation {claim.operation_id} was applied earlier" if rules.writes else "repeat: result reused"
        )
        return Answer(result) if ruling.result else Answer(f"{name} was already applied.", recorded=False)

    def _refuse(self, rule: str, reason: str, detail: str = "") -> Refusal:
        """`detail` may quote arguments, so only the model gets it."""
        self._tool.actions.append(f"{rule}: {reason}")
        reason += f": {detail}" if detail else ""
        return Refusal(self._tool.scope.run.id, rule, reason)


def _declined(approval: Approval) -> str:
    what = f"{approval.tool} was not run"
    if approval.cause == "unfinished":
        what = f"an earlier attempt at {approval.tool} never finished and may have been applied. It was not repeated"
    if approval.status == "denied":
        return f"{what}, since {approval.by} denied it"
    allowed = approval.expires_at - approval.requested_at
    return f"{what}, since nobody approved it in {duration(allowed.total_seconds())}"


def _kept(result: object) -> bytes | None:
    try:
        encoded = values.encode(result)
    except Exception:  # an application's object can fail in any way, and the ending must still be recorded
        return None
    return encoded if len(encoded) <= MAX_RESULT_BYTES else None
