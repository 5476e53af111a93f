from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec import Meta, Struct

from tailstop.core.budgets import Count, Number
from tailstop.core.runs import Run
from tailstop.ledger import Ceilings, GetRuns, Resume, ResumeRule
from tailstop_collector.api.plumbing import Parts, answer, body_of, returns
from tailstop_collector.api.runs import find

router = APIRouter(tags=["runs"])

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


@router.post("/runs/{run_id:path}/kill", openapi_extra=returns(Run, takes=Decision))
def kill(parts: Parts, run_id: str, body: Annotated[Decision, body_of(Decision)]) -> Response:
    """Refuse the run's next call and send `run.killed`."""
    parts.take_spooled()
    parts.ingest.kill(run_id, body.by, body.reason or "killed by hand")
    return answer(find(parts, run_id))


@router.post("/runs/{run_id:path}/resume", openapi_extra=returns(Run, takes=Resumption))
def resume(parts: Parts, run_id: str, body: Annotated[Resumption, body_of(Resumption)]) -> Response:
    """Lift the kill. A ceiling that was spent must be raised."""
    parts.take_spooled()
    find(parts, run_id)
    ceilings = Ceilings(body.max_usd, body.max_tokens, body.max_steps, body.max_seconds, body.max_tool_calls)
    parts.ledger.do(Resume(run_id, by=body.by, reason=body.reason, ceilings=ceilings))
    parts.ingest.sync_ledger()
    return answer(find(parts, run_id))


@router.post("/resume", openapi_extra=returns(dict[str, list[str]], takes=RuleResumption))
def resume_rule(parts: Parts, body: Annotated[RuleResumption, body_of(RuleResumption)]) -> Response:
    """Lift every kill that one rule made."""
    resumed = parts.ledger.do(ResumeRule(body.rule, by=body.by, reason=body.reason))
    parts.ingest.sync_ledger()
    return answer({"resumed": resumed})


@router.get("/ceilings")
def ceilings(parts: Parts, id: Annotated[list[str], Query(max_length=1000)]) -> Response:
    """The ledger's view of these runs: ceilings, spending, holds, and who resumed them and why."""
    return answer(parts.ledger.do(GetRuns(id)))
