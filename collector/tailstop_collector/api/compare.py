"""The release gate."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from tailstop_collector.analytics.compare import Comparison, compare
from tailstop_collector.api.plumbing import Parts, Selected, answer, returns

router = APIRouter(tags=["runs"])


@router.get("/compare", openapi_extra=returns(Comparison))
def get_comparison(
    parts: Parts, selection: Selected, first: str, second: str, worse_by: Annotated[float, Query(ge=0, le=1000)] = 0.1
) -> Response:
    """The tail figures of the runs with two labels, such as `release=v2`, and whether the first are surely worse."""
    parts.take_spooled()
    parts.writer.sync_ledger()
    return answer(compare(parts.store, selection, first, second, worse_by))
