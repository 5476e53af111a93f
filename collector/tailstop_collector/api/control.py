"""A person's decisions: kill, resume, approve and deny. They need only the ledger."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec import Meta, Struct

from tailstop.core.approvals import Approval, Status
from tailstop.core.budgets import Count, Number
from tailstop.core.runs import RunSummary
from tailstop.ledger import Approvals, Ceilings, Decide, GetRuns, Kill, NothingWaits, Resume, ResumeRule, Write, Writes
from tailstop_collector.api.plumbing import Asker, NotFound, Parts, answer, body_of, on_ledger_threads, returns

router = APIRouter(tags=["control"])

Words = Annotated[str, Meta(max_length=2000)]


class Decision(Struct, forbid_unknown_fields=True):
    by: Words = "the API"
    reason: Words = ""


class Resumption(Decision):
    max_usd: Number | None = None
    max_tokens: Count | None = None
    max_steps: Count | None = None
    max_seconds: Number | None = None
    max_tool_calls: Count | None = None


class RuleResumption(Decision, kw_only=True):
    rule: str


@router.post("/runs/{run_id:path}/kill", openapi_extra=returns(RunSummary, takes=Decision))
@on_ledger_threads
def kill(parts: Parts, caller: Asker, run_id: str, body: Annotated[Decision, body_of(Decision)]) -> Response:
    """Refuse the run's next call and send `run.killed`."""
    return answer(parts.control.kill(Kill(run_id, reason=body.reason or "killed by hand", by=caller.signed(body.by))))


@router.post("/runs/{run_id:path}/resume", openapi_extra=returns(RunSummary, takes=Resumption))
@on_ledger_threads
def resume(parts: Parts, caller: Asker, run_id: str, body: Annotated[Resumption, body_of(Resumption)]) -> Response:
    """Lift the kill. A ceiling that was spent must be raised."""
    ceilings = Ceilings(body.max_usd, body.max_tokens, body.max_steps, body.max_seconds, body.max_tool_calls)
    return answer(
        parts.control.resume(Resume(run_id, by=caller.signed(body.by), reason=body.reason, ceilings=ceilings))
    )


@router.post("/resume", openapi_extra=returns(dict[str, list[str]], takes=RuleResumption))
@on_ledger_threads
def resume_rule(parts: Parts, caller: Asker, body: Annotated[RuleResumption, body_of(RuleResumption)]) -> Response:
    """Lift every kill that one rule made."""
    resumed = parts.control.resume_rule(ResumeRule(body.rule, by=caller.signed(body.by), reason=body.reason))
    return answer({"resumed": resumed})


@router.get("/ceilings")
@on_ledger_threads
def ceilings(parts: Parts, id: Annotated[list[str], Query(max_length=1000)]) -> Response:
    """The ledger's view of these runs: ceilings, spending, holds, and who resumed them and why."""
    return answer(parts.ledger.do(GetRuns(id)))


Limit = Annotated[int, Query(ge=1, le=1000)]
Answer = Annotated[Decision, body_of(Decision)]


@router.get("/approvals", openapi_extra=returns(dict[str, list[Approval]]))
@on_ledger_threads
def list_approvals(parts: Parts, run: str | None = None, status: Status | None = None, limit: Limit = 100) -> Response:
    """The tool calls that were put to a person, newest first, with their arguments."""
    return answer({"approvals": parts.ledger.do(Approvals(run, status, limit))})


@router.post("/approvals/{id:path}/approve", openapi_extra=returns(Approval, takes=Decision))
@on_ledger_threads
def approve(parts: Parts, caller: Asker, id: str, body: Answer) -> Response:
    """Let the call run. The id is an approval's, or that of a run in which just one is pending."""
    return _decide(parts, Decide(id, True, caller.signed(body.by), body.reason))


@router.post("/approvals/{id:path}/deny", openapi_extra=returns(Approval, takes=Decision))
@on_ledger_threads
def deny(parts: Parts, caller: Asker, id: str, body: Answer) -> Response:
    """Refuse the call. The model is told the reason."""
    return _decide(parts, Decide(id, False, caller.signed(body.by), body.reason))


@router.get("/writes", openapi_extra=returns(dict[str, list[Write]]))
@on_ledger_threads
def list_writes(parts: Parts, run: str, limit: Limit = 100) -> Response:
    """A run's write operations, newest first. Those of a dry run have their arguments."""
    return answer({"writes": parts.ledger.do(Writes(run, limit))})


def _decide(parts: Parts, decision: Decide) -> Response:
    try:
        return answer(parts.ledger.do(decision))
    except NothingWaits as error:
        raise NotFound(str(error)) from error
