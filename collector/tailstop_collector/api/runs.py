"""Runs, their steps and spans, and their tail figures."""

import re
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.routing import APIRoute
from msgspec import Struct
from starlette.routing import Match
from starlette.types import Scope

from tailstop.core.runs import RunSummary, SpanDetail, TrajectoryEntry
from tailstop.errors import TailstopError
from tailstop_collector.analytics.tail import Tail, tail, tails_by_task
from tailstop_collector.api.plumbing import NotFound, Parts, Selected, answer, returns
from tailstop_collector.collector import Collector

router = APIRouter(tags=["runs"])

TRACE_ID = re.compile("[0-9a-fA-F]{32}")
Limit = Annotated[int, Query(ge=0, le=1000)]
Offset = Annotated[int, Query(ge=0, le=10**12)]
ORDERS = [name for name in RunSummary.__struct_fields__ if name not in ("labels", "models", "kill", "flags")] + [
    "tokens"
]
SESSION_ORDERS = ["session", "runs", "steps", "cost_usd", "killed", "updated_at"]


class RunPage(Struct):
    total: int
    runs: list[RunSummary]


class StepPage(Struct):
    total: int
    steps: list[TrajectoryEntry]


def find(parts: Collector, run_id: str) -> RunSummary:
    """A run by its id or, failing that, the first run of the trace that has this id."""
    run = parts.store.run(run_id)
    if run is None and TRACE_ID.fullmatch(run_id):
        run = next(filter(None, map(parts.store.run, parts.store.runs_of_trace(run_id.lower()))), None)
    if run is None:
        raise NotFound(f'there is no run "{run_id}"')
    return run


def _order_by(order: str, columns: list[str]) -> str:
    column = order.strip().lstrip("+-")
    if column not in columns:
        raise TailstopError(f'cannot order by "{column}"; choose from {", ".join(columns)}')
    return f"{column} {'DESC' if order.startswith('-') else 'ASC'}"


@router.get("/runs", openapi_extra=returns(RunPage))
def list_runs(
    parts: Parts, selection: Selected, order: str = "-started_at", limit: Limit = 100, offset: Offset = 0
) -> Response:
    """A page of the matching runs. `order` is a field of Run, with `-` before it for the largest first."""
    parts.writer.sync_ledger()
    where, parameters = selection.where()
    runs = parts.store.runs(where, parameters, _order_by(order, ORDERS), limit, offset)
    return answer(RunPage(parts.store.count(where, parameters), parts.usual_runs.tell(runs)))


@router.get("/sessions")
def list_sessions(
    parts: Parts, selection: Selected, order: str = "-updated_at", limit: Limit = 100, offset: Offset = 0
) -> Response:
    """The matching runs, added up by session."""
    where, parameters = selection.where()
    grouped = f"""
        SELECT session, count(*) AS runs, CAST(sum(r.steps) AS BIGINT) AS steps, sum(r.cost_usd) AS cost_usd,
               count(*) FILTER (cost_estimated) AS estimated_runs,
               count(*) FILTER (status = 'killed') AS killed, max(r.updated_at) AS updated_at
        FROM (SELECT * FROM runs WHERE session IS NOT NULL AND {where}) AS r GROUP BY session"""
    page = f"{grouped} ORDER BY {_order_by(order, SESSION_ORDERS)}, session LIMIT {limit:d} OFFSET {offset:d}"
    total = parts.store.query(f"SELECT count(*) AS total FROM ({grouped})", parameters).to_pylist()[0]
    return answer({**total, "sessions": parts.store.query(page, parameters).to_pylist()})


@router.get("/runs/{run_id:path}/steps", openapi_extra=returns(StepPage))
def list_steps(parts: Parts, run_id: str, limit: Limit = 100, offset: Offset = 0) -> Response:
    """The run's trajectory in start order: steps, tool calls, agents and ordinary spans."""
    run = find(parts, run_id)
    return answer(StepPage(run.spans, parts.store.trajectory(run.id, limit, offset)))


@router.get("/runs/{run_id:path}/spans/{span_id}", openapi_extra=returns(SpanDetail))
def get_span(parts: Parts, run_id: str, span_id: str) -> Response:
    """One span's text and raw attributes."""
    if (span := parts.store.span(run_id, span_id)) is None:
        raise NotFound(f'run "{run_id}" has no span "{span_id}"')
    return answer(span)


@router.get("/runs/{run_id:path}", openapi_extra=returns(RunSummary))
def get_run(parts: Parts, run_id: str) -> Response:
    parts.writer.sync_ledger()
    return answer(parts.usual_runs.tell([find(parts, run_id)])[0])


class EscapedId(APIRoute):
    """Paths are matched after decoding, so the id `job%2Fsteps` would be taken for the steps of the run `job`."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        escaped = b"/" not in scope.get("raw_path", b"").partition(b"/runs/")[2]
        return super().matches(scope) if escaped else (Match.NONE, {})


escaped = APIRouter(route_class=EscapedId, include_in_schema=False)
escaped.get("/runs/{run_id:path}")(get_run)


@router.get("/tail", openapi_extra=returns(Tail))
def get_tail(parts: Parts, selection: Selected) -> Response:
    """Percentiles, cost variance and rates over all matching runs."""
    return answer(tail(parts.store, selection))


@router.get("/tasks")
def list_tasks(parts: Parts, selection: Selected, limit: Annotated[int, Query(ge=1, le=1000)] = 200) -> Response:
    """The tail figures of each task, costliest first."""
    return answer({"tasks": tails_by_task(parts.store, selection, limit)})
