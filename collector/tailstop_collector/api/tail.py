from typing import Annotated

from fastapi import APIRouter, Query, Response

from tailstop_collector.analytics.tail import Tail, tail, tails_by_task
from tailstop_collector.api.plumbing import Parts, Selected, answer, returns

router = APIRouter(tags=["tail"])


@router.get("/tail", openapi_extra=returns(Tail))
def get_tail(parts: Parts, selection: Selected) -> Response:
    """Percentiles, cost variance and rates over all matching runs."""
    return answer(tail(parts.store, selection))


@router.get("/tasks")
def list_tasks(parts: Parts, selection: Selected, limit: Annotated[int, Query(ge=1, le=1000)] = 200) -> Response:
    """The tail figures of each task, costliest first."""
    return answer({"tasks": tails_by_task(parts.store, selection, limit)})
