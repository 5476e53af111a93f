"""`tailstop.run`: one attempt at a job, with its ceilings."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import structs

from tailstop.core import attributes, fingerprints
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.policies import Policy
from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError
from tailstop.export import Span, new_span_id, new_trace_id
from tailstop.guard.driver import Flow
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.guard.spans import note_span, scope_attributes, trace_id_of
from tailstop.ledger import Amount, Check, RunInfo
from tailstop.sdk import context, otel, progress
from tailstop.sdk.blocks import Block, ceilings, describe
from tailstop.sdk.context import Frame
from tailstop.sdk.errors import KillSignal, RunKilled, kill_in
from tailstop.sdk.runtime import drive, runtime

LONGEST_NAME = 256
MOST_LABELS = 32


class Run:
    """What the application can say about its run, from any thread or process, and after the block too."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        info = frame.scope.run
        self.id, self.task, self.session, self.labels = info.id, info.task, info.session, dict(info.labels)

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.task}>"

    @property
    def steps(self) -> int:
        """The model calls so far. This and the next two ask the ledger, and take in every process and inner run."""
        return self._spent().steps

    @property
    def tokens(self) -> int:
        return self._spent().tokens

    @property
    def cost_usd(self) -> float:
        return self._spent().nanos / NANOS_PER_USD

    def outcome(self, outcome: Literal["success", "failure"]) -> None:
        if outcome not in ("success", "failure"):
            raise TailstopError(f'An outcome is "success" or "failure", not {outcome!r}')
        note(self._frame.scope, f"outcome {outcome}", {attributes.OUTCOME: outcome})

    def escalate(self, reason: str) -> None:
        """Marks the run as handed over to a person. It does not end it."""
        note(self._frame.scope, "escalate", {attributes.ESCALATED: str(reason)[:1000] or "escalated"})

    def progress(self, value: Any) -> None:
        """Reports how far the job has got. A value that stays the same tells the loop rules that it is stuck."""
        drive(mark(self._innermost(), "progress", value=fingerprints.of_arguments([value])))

    @contextmanager
    def blocked(self, reason: str) -> Iterator[None]:
        """Calls inside this block may use the stronger model of the task's routing policy, for this recorded reason."""
        frame = self._innermost().within(blocker=checked_name("a blocker", reason))
        with context.inside(frame, tied_to=context.enclosing_generator(sys._getframe())):
            yield

    def enter(self, state: str, data: object = None) -> None:
        """Moves to a state. The policy's conditions get `data`. Raises Refused if the move is not allowed."""
        drive(progress.enter(self._innermost(), checked_name("a state", state), data))

    def checkpoint(self, state: object) -> None:
        """Saves JSON, which `restored` gives back when a run with this id starts again."""
        drive(progress.checkpoint(self._innermost(), state))

    @property
    def restored(self) -> Any:
        """The last checkpoint from before this start of the run, or None."""
        return drive(progress.restored(self._innermost()))

    def _spent(self) -> Amount:
        return runtime().ledger.do(Check(self.id)).spent

    def _innermost(self) -> Frame:
        frame = context.current()
        return frame if frame.scope.run.id == self.id else self._frame


class RunEntry:
    """One stay in a run, from its start span to its end span. A supervisor makes one for the program that it runs."""

    def __init__(self, guard: Guard, info: RunInfo, policy: Policy | None = None) -> None:
        self._guard = guard
        self._above = otel.under_span(Scope(info, policy=policy))
        self.scope = structs.replace(self._above, parent_id=new_span_id())
        self._start_ns, self._began = time.time_ns(), time.monotonic_ns()

    def start(self) -> Flow[tuple[Refusal | None, float | None]]:
        """Why the run may not start, and the seconds that it has."""
        refusal, seconds_left = yield from self._guard.start(self.scope, self.scope.parent_id)
        if refusal is None:
            self._emit("start", new_span_id(), self.scope.parent_id, self._start_ns, None)
        return refusal, seconds_left

    def end(self, error: str | None = None, abandon_holds: bool = False) -> Flow[Refusal | None]:
        """The kill, if the run was killed."""
        kill = yield from self._guard.end(self.scope, self.scope.parent_id, abandon_holds, error)
        # If the clock was set back, the end must still follow the steps, or they would reopen the run.
        end_ns = max(time.time_ns(), self._start_ns + time.monotonic_ns() - self._began)
        self._emit("end", self.scope.parent_id, self._above.parent_id, end_ns, "RunKilled" if kill else error)
        return kill

    def _emit(self, boundary: str, span_id: str, parent_id: str, end_ns: int, error: str | None) -> None:
        fields = {**scope_attributes(self.scope, self._guard.name), attributes.BOUNDARY: boundary}
        if boundary == "end":
            fields["gen_ai.operation.name"] = "invoke_workflow"
        name = f"{'run' if boundary == 'end' else 'start'} {self.scope.run.task}"
        self._guard.emit(Span(name, trace_id_of(self.scope), span_id, parent_id, self._start_ns, end_ns, fields, error))


class RunBlock(Block[Run]):
    def __init__(self, info: RunInfo, policy: Policy | None = None) -> None:
        self.info, self._policy = info, policy

    def open(self, outer: Frame) -> Flow[Run]:
        self._outer_frame = outer
        scope, keep_task = Scope(placed(self.info, outer.scope.run)), bool(self.info.task or outer.scope.run.id)
        info = yield from otel.describe_run(scope, keep_task=keep_task)
        self._entry = RunEntry(runtime().guard, info, self._policy)
        refusal, self.seconds_left = yield from self._entry.start()
        if refusal:
            raise self._leaving(refusal)
        self.frame = Frame(self._entry.scope, stops=True, outer=outer)
        yield from progress.begin(self.frame)
        return Run(self.frame)

    def close(self, error: BaseException | None) -> Flow[BaseException | None]:
        kill = yield from self._entry.end(describe(error))
        if isinstance(error, KillSignal | BaseExceptionGroup):
            kill = kill or kill_in(error)
        elif error is not None and not isinstance(error, Exception):
            return error  # an interrupt, an exit or a cancellation
        return self._leaving(kill) if kill else error

    def _leaving(self, refusal: Refusal) -> BaseException:
        """An outer run's kill goes on to that run's block, past any handler around this one."""
        is_outer = refusal.run_id != self._entry.scope.run.id
        goes_on = refusal.killed and is_outer and self._outer_frame.signals_kill()
        return KillSignal(refusal) if goes_on else RunKilled(refusal)


def run(
    task: str | None = None,
    *,
    id: object = None,
    session: object = None,
    labels: Mapping[str, object] | None = None,
    max_usd: float | None = None,
    max_tokens: int | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    policy: Policy | None = None,
) -> RunBlock:
    """A block or decorated function whose model and tool calls form one run. Raises RunKilled if that is killed."""
    if task is not None and not isinstance(task, str):
        raise TailstopError(f'A task is a name, as in tailstop.run("refund"), not {task!r}')
    if labels is not None and (not isinstance(labels, Mapping) or len(labels) > MOST_LABELS):
        raise TailstopError(f"labels must be a mapping of at most {MOST_LABELS} names to values")
    if policy is not None and not isinstance(policy, Policy):
        raise TailstopError(f"policy must be a tailstop.Policy, not {policy!r}")
    info = RunInfo(
        "" if id is None else checked_name("id", id),
        "" if task is None else checked_name("task", task),
        session=None if session is None else checked_name("session", session),
        labels={
            checked_name("a label's name", name): checked_name(f"the label {name}", value)
            for name, value in (labels or {}).items()
            if value not in (None, "")
        },
        ceilings=ceilings(max_usd=max_usd, max_tokens=max_tokens, max_steps=max_steps, max_seconds=max_seconds),
    )
    return RunBlock(info, policy)


def current_run() -> Run | None:
    frame = context.current()
    return Run(frame) if frame.scope.run.id else None


def mark(frame: Frame, kind: Any, name: str = "", value: int = 0) -> Flow[None]:
    """Records an agent, a handoff, a state or progress. Raises if the guard refuses it."""
    if refusal := (yield from runtime().guard.mark(frame.scope, kind, name, value)):
        raise frame.error_for(refusal)


def note(scope: Scope, name: str, fields: dict[str, Any]) -> None:
    runtime().exporter.emit(note_span(scope, "sdk", name, fields))


def checked_name(what: str, value: object) -> str:
    text = str(value).encode(errors="replace").decode()
    if not text.strip() or len(text) > LONGEST_NAME or "\0" in text:
        raise TailstopError(f"{what} must be text of 1 to {LONGEST_NAME} characters, not {text[:40]!r}")
    return text


def placed(info: RunInfo, outer: RunInfo) -> RunInfo:
    """A run inside another takes its session and labels, and is charged to it too."""
    return structs.replace(
        info,
        id=info.id or new_trace_id(),
        task=info.task or outer.task,
        session=info.session or outer.session,
        labels={**outer.labels, **info.labels},
        parent_id=outer.parent_id if info.id and info.id == outer.id else outer.id or None,
    )
