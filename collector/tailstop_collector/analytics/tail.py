"""The tail figures. Percentiles are nearest-rank, so each is a real run."""

from typing import Any

import msgspec
from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store import Store


class Spread(Struct):
    """Each is null when no run matches."""

    p50: int | float | None
    p95: int | float | None
    p99: int | float | None
    max: int | float | None


class Cost(Spread):
    total: float
    mean: float | None
    variance: float | None  # of the sample; 0 for a single run


class Tail(Struct):
    runs: int
    spans: int
    killed: int
    kills_requested: int  # those of the killed that had no guard to stop them
    estimated_runs: int  # whose cost is partly an estimate
    steps: Spread
    seconds: Spread
    cost_usd: Cost
    loop_rate: float
    ceiling_rate: float
    escalation_rate: float
    notional_usd: float  # the part of the total that subscriptions cover
    billed_usd: float  # the rest


class TaskTail(Tail):
    task: str


FIGURES = """
    count(*) AS run_count,
    CAST(coalesce(sum(spans), 0) AS BIGINT) AS span_count,
    count(*) FILTER (status = 'killed') AS killed_count,
    count(*) FILTER (status = 'killed' AND NOT kill_enforced) AS requested_count,
    count(*) FILTER (cost_estimated) AS estimated_count,
    count(*) FILTER (looped) AS loop_count,
    count(*) FILTER (hit_ceiling) AS ceiling_count,
    count(*) FILTER (escalated) AS escalation_count,
    quantile_disc(steps, [0.5, 0.95, 0.99, 1.0]) AS steps_spread,
    quantile_disc(seconds, [0.5, 0.95, 0.99, 1.0]) AS seconds_spread,
    quantile_disc(cost_usd, [0.5, 0.95, 0.99, 1.0]) AS cost_spread,
    CAST(coalesce(sum(cost_nanos), 0) AS DOUBLE) AS total_nanos,
    CAST(coalesce(sum(cost_nanos) FILTER (labels['billing'] = 'subscription'), 0) AS DOUBLE) AS notional_nanos,
    var_samp(cost_usd) AS cost_variance
"""


def tail(store: Store, selection: Selection) -> Tail:
    where, parameters = selection.where()
    return _tail(store.query(f"SELECT {FIGURES} FROM runs WHERE {where}", parameters).to_pylist()[0])


def tails_by_task(store: Store, selection: Selection, limit: int) -> list[TaskTail]:
    """The costliest tasks first."""
    where, parameters = selection.where()
    sql = (
        f"SELECT task, {FIGURES} FROM runs WHERE {where} GROUP BY task ORDER BY total_nanos DESC, task LIMIT {limit:d}"
    )
    rows = store.query(sql, parameters).to_pylist()
    return [TaskTail(task=row["task"], **msgspec.structs.asdict(_tail(row))) for row in rows]


def _tail(row: dict[str, Any]) -> Tail:
    runs, total = row["run_count"], row["total_nanos"] / NANOS_PER_USD
    steps, seconds, (p50, p95, p99, most) = (
        row[f"{name}_spread"] if runs else [None] * 4 for name in ("steps", "seconds", "cost")
    )
    variance = row["cost_variance"] if runs > 1 else 0.0 if runs else None
    return Tail(
        runs=runs,
        spans=row["span_count"],
        killed=row["killed_count"],
        kills_requested=row["requested_count"],
        estimated_runs=row["estimated_count"],
        steps=Spread(*steps),
        seconds=Spread(*seconds),
        cost_usd=Cost(p50, p95, p99, most, total, total / runs if runs else None, variance),
        loop_rate=row["loop_count"] / max(runs, 1),
        ceiling_rate=row["ceiling_count"] / max(runs, 1),
        escalation_rate=row["escalation_count"] / max(runs, 1),
        notional_usd=row["notional_nanos"] / NANOS_PER_USD,
        billed_usd=(row["total_nanos"] - row["notional_nanos"]) / NANOS_PER_USD,
    )
