from typing import Annotated

from fastapi import APIRouter, Query, Response

from tailstop.core.approvals import Approval, Status
from tailstop.ledger import Approvals, Decide, NothingWaits, Write, Writes
from tailstop_collector.api.kills import Decision
from tailstop_collector.api.plumbing import NotFound, Parts, answer, body_of, returns

router = APIRouter(tags=["approvals"])

Limit = Annotated[int, Query(ge=1, le=1000)]
Answer = Annotated[Decision, body_of(Decision)]


@router.get("/approvals", openapi_extra=returns(dict[str, list[Approval]]))
def list_approvals(parts: Parts, run: str | None = None, status: Status | None = None, limit: Limit = 100) -> Response:
    """The tool calls that were put to a person, newest first, with their arguments."""
    return answer({"approvals": parts.ledger.do(Approvals(run, status, limit))})


@router.post("/approvals/{id:path}/approve", openapi_extra=returns(Approval, takes=Decision))
def approve(parts: Parts, id: str, body: Answer) -> Response:
    """Let the call run. The id is an approval's, or that of a run in which just one is pending."""
    return _decide(parts, Decide(id, True, body.by, body.reason))


@router.post("/approvals/{id:path}/deny", openapi_extra=returns(Approval, takes=Decision))
def deny(parts: Parts, id: str, body: Answer) -> Response:
    """Refuse the call. The model is told the reason."""
    return _decide(parts, Decide(id, False, body.by, body.reason))


@router.get("/writes", openapi_extra=returns(dict[str, list[Write]]))
def list_writes(parts: Parts, run: str, limit: Limit = 100) -> Response:
    """A run's write operations, newest first. Those of a dry run have their arguments."""
    return answer({"writes": parts.ledger.do(Writes(run, limit))})


def _decide(parts: Parts, decision: Decide) -> Response:
    try:
        return answer(parts.ledger.do(decision))
    except NothingWaits as error:
        raise NotFound(str(error)) from error
