"""Kills, loops and failures, grouped by signature."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tailstop.core.problems import Problem, ProblemChange, ProblemStatus
from tailstop_collector.analytics import problems
from tailstop_collector.api.plumbing import Asker, NotFound, Parts, Selected, answer, body_of, returns

router = APIRouter(tags=["problems"])


@router.get("/problems", openapi_extra=returns(problems.Problems))
def list_problems(
    parts: Parts,
    selection: Selected,
    state: ProblemStatus | None = None,
    limit: Annotated[int, Query(ge=0, le=500)] = 50,
) -> Response:
    """The problems of the matching runs: open ones first, and then those with the most runs."""
    parts.writer.sync_ledger()
    return answer(problems.problems(parts.store, parts.ledger, *selection.where(), state=state, limit=limit))


@router.post("/problems/{id}", openapi_extra=returns(Problem, takes=ProblemChange))
def change_problem(
    parts: Parts, caller: Asker, id: str, body: Annotated[ProblemChange, body_of(ProblemChange)]
) -> Response:
    """Mute a problem, resolve it, or open it again."""
    parts.writer.sync_ledger()
    body.by = caller.signed(body.by)
    try:
        return answer(problems.change(parts.store, parts.ledger, id, body))
    except problems.UnknownProblem as error:
        raise NotFound(str(error)) from error
