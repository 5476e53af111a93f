"""Moves between a policy's states: the conditions run here, and the ledger judges the rest."""

import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from msgspec import structs

from tailstop.core.attributes import ACTIONS
from tailstop.core.policies import Policy, State
from tailstop.core.refusal import Refusal
from tailstop.errors import log
from tailstop.guard.driver import Flow
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.guard.spans import note_span
from tailstop.ledger import LedgerUnreachable, Move, NotAllowed, Origins
from tailstop.ledger.moves import REFUSED_MOVE, TOO_MANY_REFUSED

MAX_REFUSED_MOVES = 3


def move(
    guard: Guard, scope: Scope, policy: Policy, to: str, origin: str = "", turn: str = "", data: object = None
) -> Flow[tuple[str, Refusal | None]]:
    """The state that the mover is now in. With no `origin` it moves from wherever the run went last."""
    states = policy.states or {}
    bare = {name: State(next=state.next, max_visits=state.max_visits) for name, state in states.items()}
    most, worker = policy.max_refused_moves or MAX_REFUSED_MOVES, scope.worker or scope.agent
    operation = Move(scope.run, bare, to, most, origin, turn, worker=worker)
    try:
        if any(state.precondition or state.postcondition for state in states.values()):
            origins = [origin] if origin else (yield Origins(scope.run.id, turn)) or [policy.state_of("")]
            operation.objection = _objection(states, origins, to, data)
        moved = yield operation
    except (LedgerUnreachable, NotAllowed) as error:
        reason = f"the move to {to} could not be checked: {error}"
        return origin, Refusal(scope.run.id, "ledger", reason)
    if moved.refusal and moved.refusal.rule in (REFUSED_MOVE, TOO_MANY_REFUSED):
        stayed = structs.replace(scope, state=moved.state)
        guard.emit(
            note_span(stayed, guard.name, f"refused move to {to}", {ACTIONS: [f"state: {moved.refusal.reason}"]})
        )
    return moved.state, (yield from guard.describe_refusal(scope, moved.refusal)) if moved.refusal else None


def latest(scope: Scope, policy: Policy) -> Flow[str]:
    """Where the run went last. While the ledger is away, that is taken to be the first state."""
    try:
        return policy.state_of("".join((yield Origins(scope.run.id))[-1:]))
    except (LedgerUnreachable, NotAllowed):
        return policy.state_of("")


def follow(guard: Guard, scope: Scope) -> Flow[Scope]:
    """For a proxy, whose callers name a state in a header or say nothing. A refused move leaves the run in place."""
    if not (policy := guard.policy(scope)) or not policy.states:
        return scope
    if scope.state:
        state, _ = yield from move(guard, scope, policy, scope.state)
    else:
        state = yield from latest(scope, policy)
    return structs.replace(scope, state=state)


def _objection(states: dict[str, State], origins: list[str], to: str, data: object) -> str:
    if to in origins or to not in states:
        return ""
    for origin in origins:
        if fault := _fault(states.get(origin, State()).postcondition, data):
            return f"{origin} is not finished ({fault})"
    fault = _fault(states[to].precondition, data)
    return fault and f"its precondition does not hold ({fault})"


def _fault(condition: str | Callable[..., Any] | None, data: object) -> str:
    """What a condition that does not hold has to say: its docstring, else its name."""
    if condition is None:
        return ""
    try:
        check = pkgutil.resolve_name(condition) if isinstance(condition, str) else condition
        if check(data) if inspect.signature(check).parameters else check():
            return ""
    except Exception as error:  # its message may quote the data, and the reason goes into spans and webhooks
        log.exception("A state's condition failed, so it does not hold")
        return f"it raised {type(error).__name__}"
    return (inspect.getdoc(check) or str(getattr(check, "__name__", ""))).partition("\n")[0].rstrip(".")
