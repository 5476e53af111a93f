"""A run's way through its states, and the checkpoint from which another process goes on."""

import json
from contextlib import suppress
from typing import Any

from msgspec import UNSET, structs

from tailstop.core.attributes import ACTIONS
from tailstop.core.policies import Policy
from tailstop.errors import TailstopError
from tailstop.guard import states
from tailstop.guard.driver import Flow
from tailstop.guard.spans import note_span
from tailstop.ledger import Checkpoint, LedgerUnreachable, LoadCheckpoint, NotAllowed, Origins, SaveCheckpoint
from tailstop.policies import values
from tailstop.sdk.context import Frame
from tailstop.sdk.runtime import runtime

MAX_CHECKPOINT_BYTES = 4 << 20


def policy_with_states(frame: Frame) -> Policy | None:
    policy = runtime().guard.policy(frame.scope)
    return policy if policy and policy.states else None


def begin(frame: Frame) -> Flow[None]:
    """A run with states starts in the first, or in that of its checkpoint."""
    if policy := policy_with_states(frame):
        guard = runtime().guard
        with suppress(LedgerUnreachable, NotAllowed):
            if not (yield Origins(frame.scope.run.id)):
                yield from guard.mark(frame.scope, "state", policy.state_of(""))
            yield from _found(frame)


def enter(frame: Frame, state: str, data: object = None, turn: str = "") -> Flow[None]:
    """A graph's node gives its `turn`, and comes from where the ledger saw the graph last."""
    guard = runtime().guard
    scope = yield from guard.place(frame.scope)
    if policy := policy_with_states(frame):
        origin = "" if turn else policy.state_of(scope.state)
        if refusal := (yield from states.move(guard, scope, policy, state, origin, turn, data))[1]:
            raise frame.error_for(refusal)
    _put_in(frame, state)
    if refusal := (yield from guard.mark(frame.scope, "state", state)):
        raise frame.error_for(refusal)


def checkpoint(frame: Frame, state: object) -> Flow[None]:
    try:
        data = values.encode(state)
    except ValueError as error:
        raise TailstopError(f"A checkpoint must be JSON, but {error}") from None
    if len(data) > MAX_CHECKPOINT_BYTES:
        raise TailstopError(f"A checkpoint of {len(data):,} bytes is past the limit, {MAX_CHECKPOINT_BYTES >> 20} MiB")
    yield from _found(frame)
    guard = runtime().guard
    scope = yield from guard.place(frame.scope)
    yield SaveCheckpoint(scope.run, Checkpoint(data, scope.state))
    guard.emit(note_span(frame.scope, guard.name, f"checkpoint of {len(data):,} bytes", {}))


def restored(frame: Frame) -> Flow[Any]:
    found = yield from _found(frame)
    return json.loads(found.data) if found else None


def _found(frame: Frame) -> Flow[Checkpoint | None]:
    """The checkpoint that this stay in the run began with. It is read at first need, as most runs have none."""
    *_, top = _frames_of_run(frame)
    if top.found is UNSET:
        guard = runtime().guard
        top.found = found = yield LoadCheckpoint(frame.scope.run.id)
        if found:
            _put_in(frame, frame.scope.state or found.state)
            guard.emit(
                note_span(frame.scope, guard.name, "restore", {ACTIONS: ["checkpoint: the run started again from one"]})
            )
    return top.found


def _put_in(frame: Frame, state: str) -> None:
    """The state outlasts the tool or the worker that entered it."""
    for one in _frames_of_run(frame):
        one.scope = structs.replace(one.scope, state=state)


def _frames_of_run(frame: Frame) -> list[Frame]:
    return [one for one in frame.outwards() if one.scope.run.id == frame.scope.run.id]
