"""A run's steps in pages, where a stretch of steps that only repeat earlier calls is one row."""

from typing import Any

import polars as pl
from polars import col

from tailstop_collector.analytics.trajectory.frame import IS_STEP, IS_TOOL, deeds

MAX_TOOLS_NAMED = 6
MAX_SPANS_OF_STEP = 40


def page(spans: pl.DataFrame, *, fold: bool, size: int, number: int | None, step: int | None) -> dict[str, Any]:
    """Page `number`, else the one that holds `step`, else the first. `spans` are those of `step`."""
    made = deeds(spans).with_columns(first_made=col("step").first().over("call"))
    steps = made.group_by("step").agg(col("repeat").all()).sort("step")
    continues = col("repeat") & col("repeat").shift(fill_value=False) & fold
    steps = steps.with_columns(row=(~continues).cum_sum().cast(pl.Int64) - 1)
    total = steps["row"].n_unique()
    if number is None:
        number = (steps.filter(col("step") <= (step or 1)).select(col("row").max()).item() or 0) // size + 1
    number = max(1, min(number, -(-total // size)))
    shown = steps.filter(col("row") // size == number - 1).rename({"repeat": "repeats"})
    rows = _totals(spans.join(shown, on="step", maintain_order="left")).join(
        _calls(made.join(shown, on="step", maintain_order="left")), on="row"
    )
    chosen = spans.filter(col("step") == (step or 0)).head(MAX_SPANS_OF_STEP)
    return {
        "total": total,
        "page": number,
        "rows": rows.sort("row").drop("row").to_dicts(),
        "spans": chosen.select("span_id", "kind", "name", "tool", "model", "failed").to_dicts(),
    }


def _totals(spans: pl.DataFrame) -> pl.DataFrame:
    is_call = IS_STEP | IS_TOOL
    leads = IS_STEP | (IS_TOOL & ~IS_STEP.any())  # a tool's result may reach the next agent
    return spans.group_by("row").agg(
        first=col("step").min(),
        last=col("step").max(),
        repeats=col("repeats").first(),
        agents=col("agent").filter(leads & (col("agent") != "")).unique(maintain_order=True).head(3),
        model=col("model").filter(IS_STEP).first(),
        context_tokens=col("context_tokens").max(),
        cost_usd=col("cost_usd").filter(is_call).sum(),
        estimated=col("cost_estimated").any(),
        seconds=(col("end_ns").filter(is_call).max() - col("start_ns").filter(is_call).min()) / 1e9,
        actions=col("actions").explode().drop_nulls().unique(maintain_order=True).head(6),
    )


def _calls(made: pl.DataFrame) -> pl.DataFrame:
    tools = made.group_by("row", "tool", maintain_order=True).agg(
        col("first_made").min(), times=pl.len(), failed=col("failed").sum()
    )
    return tools.group_by("row").agg(
        first_made=col("first_made").min(),  # means something only in a row of repeats
        calls=pl.struct("tool", "times", "failed").head(MAX_TOOLS_NAMED),
        tools=pl.len(),
    )
