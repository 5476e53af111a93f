"""Spend over time and by month, in groups: `task`, `model` or `label:NAME`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD
from tailstop.errors import TailstopError
from tailstop_collector.analytics.charts import bucket_seconds
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store import Store

MAX_STACKED = 7
MAX_GROUPINGS = 8


class Stack(Struct):
    start: datetime
    end: datetime
    group: str | None  # empty for runs that have none, and null for all groups beyond the costliest
    usd: float


class SpendOverTime(Struct):
    groups: list[str]  # the costliest first
    stacks: list[Stack]


def over_time(store: Store, selection: Selection, by: str) -> SpendOverTime:
    rows, params = _grouped(selection, [by])
    sql = f"SELECT group_0 FROM {rows} GROUP BY group_0 ORDER BY sum(nanos) DESC, group_0 LIMIT {MAX_STACKED}"
    if not (groups := store.query(sql, params)["group_0"].to_pylist()):
        return SpendOverTime([], [])
    width = bucket_seconds(store, *selection.where())
    sql = f"""SELECT floor(epoch(started_at) / {width}) * {width} AS start,
            CASE WHEN list_contains($groups, group_0) THEN group_0 END AS shown, CAST(sum(nanos) AS DOUBLE) AS spent
        FROM {rows} GROUP BY start, shown ORDER BY start, shown"""
    stacks = []
    for row in store.query(sql, params | {"groups": groups}).to_pylist():
        start, end = (datetime.fromtimestamp(row["start"] + later, UTC) for later in (0, width))
        stacks.append(Stack(start, end, row["shown"], row["spent"] / NANOS_PER_USD))
    return SpendOverTime(groups, stacks)


def statement(store: Store, selection: Selection, by: Sequence[str], limit: int | None) -> pa.Table:
    """The latest month first, and in it the costliest group."""
    by = list(dict.fromkeys(by))
    rows, params = _grouped(selection, by)
    keys = ", ".join(["started_in", *(f"group_{place}" for place in range(len(by)))])
    sql = f"""SELECT strftime(started_at, '%Y-%m') AS {keys}, CAST(count(*) AS BIGINT) AS run_count,
            CAST(count(*) FILTER (cost_estimated) AS BIGINT) AS estimated,
            CAST(sum(nanos) AS DOUBLE) / {NANOS_PER_USD} AS usd
        FROM {rows} GROUP BY {keys} ORDER BY started_in DESC, usd DESC, {keys} {f"LIMIT {limit:d}" if limit else ""}"""
    return store.query(sql, params).rename_columns(["month", *by, "runs", "estimated_runs", "cost_usd"])


def _grouped(selection: Selection, by: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """A table with `group_0` and so on. It has a row for each run, or for each model of each run."""
    if len(by) > MAX_GROUPINGS:
        raise TailstopError(f"`by` can be given at most {MAX_GROUPINGS} times")
    where, params = selection.where()
    columns, source, nanos = ["started_at", "cost_estimated"], f"runs WHERE {where}", "cost_nanos"
    for place, name in enumerate(by):
        if name == "task":
            value = "task"
        elif name == "model":
            listed = f"SELECT started_at, cost_estimated, task, labels, unnest(model_use) AS one FROM {source}"
            value, source, nanos = "one.name", f"({listed}) AS listed", "one.cost_nanos"
        elif name.startswith("label:") and (label := name.removeprefix("label:")):
            value, params[f"by_{place}"] = f"coalesce(labels[$by_{place}], '')", label
        else:
            raise TailstopError(f'cannot group by "{name}"; give task, model or label:NAME')
        columns.append(f"{value} AS group_{place}")
    return f"(SELECT {', '.join(columns)}, {nanos} AS nanos FROM {source}) AS grouped", params
