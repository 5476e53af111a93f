"""What a job in any language can say and ask about its own run, with an agent's token."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Response
from msgspec import Meta, Struct

from tailstop.core import attributes, fingerprints
from tailstop.core.events import NANOS_PER_USD, Mark
from tailstop.core.identity import owner_in
from tailstop.core.runs import KillRecord, Outcome, RunSummary
from tailstop.core.tokens import Token
from tailstop.errors import TailstopError
from tailstop.export import Span, otlp
from tailstop.guard.scope import Scope
from tailstop.guard.spans import mark_span, note_span
from tailstop.ledger import End, GetRuns, Observe, RunInfo, RunState
from tailstop_collector.api.plumbing import Asker, NotFound, Parts, answer, body_of, on_ledger_threads, returns
from tailstop_collector.api.runs import find
from tailstop_collector.collector import Collector
from tailstop_collector.ingest.write_queue import wait_until_stored
from tailstop_collector.runs.state import kill_of

router = APIRouter(tags=["agents"])

MAX_ERROR_CHARS = 2000


class JobStatus(Struct):
    id: str
    kill: KillRecord | None
    steps: int
    tokens: int
    cost_usd: float


class NewOutcome(Struct, forbid_unknown_fields=True):
    outcome: Outcome | None  # null takes back what a person has said


class Ending(Struct, forbid_unknown_fields=True):
    outcome: Outcome | None = None
    error: Annotated[str, Meta(min_length=1)] | None = None  # makes the run `failed`


class Progress(Struct, forbid_unknown_fields=True):
    value: Any


class Job:
    """A run as the ledger knows it, or else the store."""

    def __init__(self, parts: Collector, run_id: str) -> None:
        self._parts, self._id = parts, run_id
        state = self._state()
        self.guarded = bool(state and state.guarded)
        self._stored = None if self.guarded else parts.store.run(run_id)
        if (run := self._stored or state) is None:
            raise NotFound(f'there is no run "{run_id}"; one begins with its first model call')
        self.scope = Scope(RunInfo(run.id, run.task, run.session, run.labels))

    def status(self) -> JobStatus:
        state, run = self._state(), self._stored
        kill = kill_of(state.kill) if state and state.kill else None
        if run:
            return JobStatus(run.id, kill, run.steps, run.input_tokens + run.output_tokens, run.cost_usd)
        assert state
        return JobStatus(state.id, kill, state.spent.steps, state.spent.tokens, state.spent.nanos / NANOS_PER_USD)

    def note(self, name: str, fields: dict[str, Any]) -> Span:
        return note_span(self.scope, "gateway", name, fields)

    def store(self, span: Span) -> None:
        if not self.guarded:  # a guard's mark would take the run out of the collector's judgement
            del span.attributes[attributes.GUARD]
        owner = owner_in(self.scope.run.labels)  # whoever tells it, the span must count as the owner's
        sender = Token(owner, "agent", created_at=datetime.now(UTC)) if owner else None
        body = otlp.request_of({}, [span])
        wait_until_stored(self._parts.ingest.receive(body, "application/x-protobuf", "traces", sender=sender)[0])

    def _state(self) -> RunState | None:
        return self._parts.ledger.do(GetRuns([self._id])).get(self._id)


@router.get("/runs/{run_id:path}/status", openapi_extra=returns(JobStatus))
@on_ledger_threads
def status(parts: Parts, run_id: str) -> Response:
    """Whether the run is killed, and what it has spent."""
    return answer(Job(parts, run_id).status())


@router.post("/runs/{run_id:path}/progress", openapi_extra=returns(JobStatus, takes=Progress))
def progress(parts: Parts, run_id: str, body: Annotated[Progress, body_of(Progress)]) -> Response:
    """Report how far the job has got. A value that stays the same tells the loop rules that it is stuck."""
    job, now = Job(parts, run_id), time.time_ns()
    mark = Mark(now, now, "progress", value=fingerprints.of_arguments([body.value]))
    if job.guarded:
        parts.ledger.do(Observe(job.scope.run, [mark]))
    job.store(mark_span(job.scope, "gateway", mark))
    return answer(job.status())


@router.post("/runs/{run_id:path}/outcome", openapi_extra=returns(RunSummary, takes=NewOutcome))
def set_outcome(parts: Parts, caller: Asker, run_id: str, body: Annotated[NewOutcome, body_of(NewOutcome)]) -> Response:
    """An admin's word overrides the job's. An agent is answered with the run's status only."""
    if caller.role == "admin":
        with suppress(NotFound):  # a job's first span may still be on its way
            parts.writer.set_outcome(find(parts, run_id).id, body.outcome)
            return answer(find(parts, run_id))
    job = Job(parts, run_id)
    if body.outcome is None:
        raise TailstopError("only a person's outcome can be taken back, with the admin token")
    job.store(job.note(f"outcome {body.outcome}", {attributes.OUTCOME: body.outcome}))
    return answer(job.status())


@router.post("/runs/{run_id:path}/end", openapi_extra=returns(JobStatus, takes=Ending))
def end(parts: Parts, run_id: str, body: Annotated[Ending, body_of(Ending)]) -> Response:
    """End the run as `finished`, or with an error as `failed`. A killed run stays killed."""
    job = Job(parts, run_id)
    parts.ledger.do(End(run_id))
    fields = {attributes.BOUNDARY: "end", attributes.OUTCOME: body.outcome, "gen_ai.operation.name": "invoke_workflow"}
    span = job.note(f"run {job.scope.run.task}", fields)
    span.error = body.error and body.error[:MAX_ERROR_CHARS]
    job.store(span)
    return answer(job.status())
