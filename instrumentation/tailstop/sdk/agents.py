"""`tailstop.agent`: a worker inside a run. Frameworks' agents are opened the same way."""

import time
from collections.abc import Mapping
from contextlib import suppress

from msgspec import structs

from tailstop.errors import TailstopError
from tailstop.export import Span, new_span_id
from tailstop.guard.driver import Flow
from tailstop.guard.scope import Scope
from tailstop.guard.spans import scope_attributes, trace_id_of
from tailstop.ledger import Agent, Ceilings, FollowThread, LedgerUnreachable, NotAllowed, RunInfo
from tailstop.sdk import otel
from tailstop.sdk.blocks import Block, ceilings, describe
from tailstop.sdk.context import Frame
from tailstop.sdk.errors import RunKilled, kill_in
from tailstop.sdk.runs import Run, RunBlock, checked_name, mark, placed
from tailstop.sdk.runtime import runtime


class AgentBlock(Block[Run]):
    """Outside any run it starts one, which is how a framework's invocation becomes a run with no change to the program.

    With no name it does only that. `pauses` are the exceptions by which a framework leaves without failing.
    `thread` names a framework's saved thread, and says whether this resumes it, in the run that it was in.
    `metadata` is the framework's, and may label the run. With `joins_job`, the run is that of an enclosing span.
    """

    def __init__(
        self,
        name: str | None,
        limits: Ceilings | None = None,
        *,
        session: object = None,
        pauses: tuple[type[BaseException], ...] = (),
        thread: tuple[str, bool] | None = None,
        metadata: Mapping[str, object] | None = None,
        joins_job: bool = False,
    ) -> None:
        self._metadata, self._joins_job = metadata, joins_job
        self._name, self._limits, self._pauses = name, limits or Ceilings(), pauses
        self._session, self._thread = None if session is None else str(session), thread

    def open(self, outer: Frame) -> Flow[Run]:
        self._own_run = None if outer.scope.run.id else RunBlock((yield from self._run_info(outer)))
        if self._own_run:
            yield from self._own_run.open(outer)
            outer, self.seconds_left = self._own_run.frame, self._own_run.seconds_left
        self._outer_frame, self._start_ns = outer, time.time_ns()
        self.frame = Frame(outer.scope, stops=True, outer=outer.outer if self._own_run else outer)
        if self._name is not None:
            worker = new_span_id()
            agents = [*outer.scope.agents, Agent(self._name, worker, self._limits)]
            self.frame.scope = structs.replace(
                outer.scope, agents=agents, depth=outer.scope.depth + 1, parent_id=worker
            )
            try:
                yield from mark(self.frame, "agent", self._name)
            except GeneratorExit:
                raise
            except BaseException as error:
                raise (yield from self._leave(error)) or error from None
        if self._limits.max_seconds is not None:
            _, self.seconds_left = yield from runtime().guard.check(self.frame.scope)
        return Run(self.frame)

    def close(self, error: BaseException | None) -> Flow[BaseException | None]:
        if isinstance(error, self._pauses):
            self._emit(None)
            return (yield from self._leave(None)) or error
        self._emit(describe(error))
        return (yield from self._leave(error))

    def _run_info(self, outer: Frame) -> Flow[RunInfo]:
        scope = Scope(RunInfo("", "", session=self._session))
        info = yield from otel.describe_run(scope, keep_task=False, metadata=self._metadata, joins_job=self._joins_job)
        if self._thread and not info.id:
            (name, resumes), info = self._thread, placed(info, outer.scope.run)
            with suppress(LedgerUnreachable, NotAllowed):
                info.id = yield FollowThread(f"{outer.scope.run.task}\n{self._name}\n{name}", info, resumes)
        return info

    def _emit(self, error: str | None) -> None:
        if self._name is None:
            return
        scope, parent_id = self.frame.scope, self._outer_frame.scope.parent_id
        fields = {**scope_attributes(scope, "sdk"), "gen_ai.operation.name": "invoke_agent"}
        fields["gen_ai.agent.name"] = self._name
        name, times = f"invoke_agent {self._name}", (self._start_ns, time.time_ns())
        runtime().exporter.emit(Span(name, trace_id_of(scope), scope.parent_id, parent_id, *times, fields, error))

    def _leave(self, error: BaseException | None) -> Flow[BaseException | None]:
        if self._own_run:
            return (yield from self._own_run.close(error))
        if (kill := kill_in(error)) and not self._outer_frame.signals_kill():
            return RunKilled(kill)
        return error


def agent(
    name: str,
    *,
    max_usd: float | None = None,
    max_tokens: int | None = None,
    max_steps: int | None = None,
    max_seconds: float | None = None,
) -> AgentBlock:
    """A block or decorated function that works for the run under this name. Passing its ceiling kills the run."""
    if not isinstance(name, str):
        raise TailstopError(f'An agent needs a name, as in tailstop.agent("researcher"), not {name!r}')
    limits = ceilings(max_usd=max_usd, max_tokens=max_tokens, max_steps=max_steps, max_seconds=max_seconds)
    return AgentBlock(checked_name("name", name), limits, joins_job=True)


def hand_off(frame: Frame, to: str) -> Flow[None]:
    """The frame's agent gives way to another, which keeps its place and its ceilings."""
    yield from mark(frame, "handoff", to)
    *outer, last = frame.scope.agents
    frame.scope = structs.replace(frame.scope, agents=[*outer, structs.replace(last, name=to)])
