"""Where the money went, and why that changed."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from tailstop_collector.analytics.breakdown import SpendOverTime, over_time, statement
from tailstop_collector.analytics.explain import Explanation, explain
from tailstop_collector.analytics.spend import RunContext, Spend, of_run, run_context, spend
from tailstop_collector.api.data import download
from tailstop_collector.api.plumbing import Parts, Selected, answer, returns
from tailstop_collector.api.runs import find
from tailstop_collector.store.exports import MEDIA_TYPES, Format, export_table

router = APIRouter(tags=["spend"])


@router.get("/spend", openapi_extra=returns(Spend))
def get_spend(parts: Parts, selection: Selected) -> Response:
    """The cost of the matching runs by what put the tokens there, and what was wasted."""
    parts.writer.sync_ledger()
    return answer(spend(parts.store, *selection.where()))


@router.get("/explain", openapi_extra=returns(Explanation))
def get_explanation(
    parts: Parts,
    selection: Selected,
    versus: Annotated[str | None, Query(description="label=value: compare with these runs")] = None,
) -> Response:
    """Why the matching runs cost more or less than those of the equally long period before."""
    parts.writer.sync_ledger()
    return answer(explain(parts.store, selection, versus))


@router.get("/spend/over-time", openapi_extra=returns(SpendOverTime))
def get_spend_over_time(parts: Parts, selection: Selected, by: str = "task") -> Response:
    """Spend in buckets of time, by `task`, `model` or `label:NAME`."""
    return answer(over_time(parts.store, selection, by))


@router.get("/spend/statement", openapi_extra=returns(dict[str, list[Any]]))
def get_statement(
    parts: Parts,
    selection: Selected,
    by: Annotated[list[str] | None, Query(description="task, model or label:NAME; may be repeated")] = None,
    limit: Annotated[int | None, Query(ge=1, le=10**9)] = None,
    format: Format = "json",
) -> Response:
    """Spend by month (UTC) and by these groups."""
    parts.writer.sync_ledger()

    def write(path: Path) -> None:
        export_table(statement(parts.store, selection, by or [], limit), path, format)

    return download(parts, f"spend.{format}", MEDIA_TYPES[format], write)


@router.get("/runs/{run_id:path}/spend", openapi_extra=returns(Spend))
def get_run_spend(parts: Parts, run_id: str) -> Response:
    parts.writer.sync_ledger()
    return answer(spend(parts.store, *of_run(find(parts, run_id).id)))


@router.get("/runs/{run_id:path}/context", openapi_extra=returns(RunContext))
def get_run_context(parts: Parts, run_id: str) -> Response:
    """Each step's prompt by part, and its cache miss if it had one."""
    return answer(run_context(parts.store, find(parts, run_id).id))
