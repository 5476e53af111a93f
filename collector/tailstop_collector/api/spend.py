"""Where the money went."""

from fastapi import APIRouter, Response

from tailstop_collector.analytics.spend import RunContext, Spend, of_run, run_context, spend
from tailstop_collector.api.plumbing import Parts, Selected, answer, returns
from tailstop_collector.api.runs import find

router = APIRouter(tags=["spend"])


@router.get("/spend", openapi_extra=returns(Spend))
def get_spend(parts: Parts, selection: Selected) -> Response:
    """The cost of the matching runs by what put the tokens there, and what was wasted."""
    parts.writer.sync_ledger()
    return answer(spend(parts.store, *selection.where()))


@router.get("/runs/{run_id:path}/spend", openapi_extra=returns(Spend))
def get_run_spend(parts: Parts, run_id: str) -> Response:
    parts.writer.sync_ledger()
    return answer(spend(parts.store, *of_run(find(parts, run_id).id)))


@router.get("/runs/{run_id:path}/context", openapi_extra=returns(RunContext))
def get_run_context(parts: Parts, run_id: str) -> Response:
    """Each step's prompt by part, and its cache miss if it had one."""
    return answer(run_context(parts.store, find(parts, run_id).id))
