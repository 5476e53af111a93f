"""Binned data for the dashboard. The size of an answer depends on neither the store's size nor the run's."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response

from tailstop_collector.analytics import charts
from tailstop_collector.api.plumbing import Parts, Selected, answer
from tailstop_collector.api.runs import find

router = APIRouter(prefix="/charts", tags=["charts"])

RunId = Annotated[str, Query(alias="id")]
Ordinal = Annotated[int | None, Query(ge=1, le=10**9)]


@router.get("/choices")
def choices(parts: Parts) -> Response:
    """The commonest tasks, models and labels."""
    return answer(charts.choices(parts.store))


@router.get("/period-before")
def period_before(selection: Selected) -> Response:
    """The `since` and `until` of the equally long period before the one asked for, or null when that has no start."""
    since, until = selection.window()
    if since is None:
        return answer(None)
    start = max(0, 2 * since.timestamp() - (until or datetime.now(UTC)).timestamp())
    return answer({"since": datetime.fromtimestamp(start, UTC), "until": since})


@router.get("/distribution")
def distribution(parts: Parts, selection: Selected, of: charts.Measure = "steps") -> Response:
    """Runs in ten bins a decade."""
    return answer(charts.distribution(parts.store, selection, of))


@router.get("/trend")
def trend(parts: Parts, selection: Selected) -> Response:
    """p50, p95 and p99 of steps and cost, by the time at which runs started."""
    return answer({"buckets": charts.trend(parts.store, selection)})


@router.get("/spend")
def spend(parts: Parts, selection: Selected) -> Response:
    """What the costliest 1%, 5%, 50% and 100% of runs spent."""
    return answer({"shares": charts.spend(parts.store, selection)})


@router.get("/models")
def models(parts: Parts, selection: Selected) -> Response:
    """The 50 models that cost most."""
    return answer({"models": charts.by_model(parts.store, selection)})


@router.get("/tools")
def tools(parts: Parts, selection: Selected) -> Response:
    """The 50 tools called most."""
    return answer({"tools": charts.by_tool(parts.store, selection)})


@router.get("/rules")
def rules(parts: Parts, selection: Selected) -> Response:
    """The rules that killed or flagged these runs, the latest first."""
    return answer({"rules": charts.by_rule(parts.store, selection)})


@router.get("/yardstick")
def yardstick(parts: Parts, run_id: RunId) -> Response:
    """Percentiles of the recent ended runs of this run's task, or null when there are too few."""
    return answer(charts.yardstick(parts.store, find(parts, run_id)))


@router.get("/run")
def run(parts: Parts, run_id: RunId, first: Ordinal = None, last: Ordinal = None) -> Response:
    """A run's strip from step `first` to `last`, and its series, waterfall and moves."""
    # Polars takes a quarter of a second and 50 MB to load, which a collector that nobody looks at can spare.
    from tailstop_collector.analytics import run_charts

    return answer(run_charts.drawn(parts.outlines.of(find(parts, run_id)), first, last))
