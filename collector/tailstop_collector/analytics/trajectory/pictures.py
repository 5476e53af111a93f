"""Binned rows for the strip, the series, the waterfall and the graph of moves."""

from typing import Any

import polars as pl
from polars import col

from tailstop_collector.analytics.trajectory.frame import IS_STEP, IS_TOOL, deeds

Rows = list[dict[str, Any]]

MAX_BINS = 120
MAX_TOOL_LANES = 8
MAX_WORKER_LANES = 14
MAX_NODES = 10
MAX_MOVES = 24
OTHERS = "(others)"


def strip(spans: pl.DataFrame, first: int, last: int) -> Rows:
    """A cell for each lane and bin of steps. `call` numbers its most repeated call from 1, and is 0 if it has none."""
    made = deeds(spans).with_columns(times=pl.when(col("call").is_not_null()).then(pl.len().over("call")).otherwise(1))
    made = made.filter(col("step").is_between(first, last))
    ranks = (
        made.filter(col("times") > 1).unique("call", keep="first").sort("times", "position", descending=[True, False])
    )
    made = made.join(ranks.select("call").with_row_index("rank", 1), on="call", how="left", maintain_order="left")
    width = -(-(last - first + 1) // MAX_BINS)
    # A long run has few pixels a step, and one stray repeat must not colour a bin of new calls.
    repeats = col("rank").is_not_null().mean() >= 0.5
    return (
        made.group_by(
            lane=_commonest(col("tool"), MAX_TOOL_LANES),
            first=(col("step") - first) // width * width + first,
            maintain_order=True,
        )
        .agg(
            calls=pl.len(),
            failed=col("failed").sum(),
            call=pl.when(repeats).then(col("rank").min()).otherwise(0),
            times=pl.when(repeats).then(col("times").max()).otherwise(1),
        )
        .with_columns(last=(col("first") + width - 1).clip(upper_bound=last))
        .to_dicts()
    )


def series(spans: pl.DataFrame) -> Rows:
    """The cost so far and the largest context, at the last step of each bin."""
    width = -(-last_step(spans) // MAX_BINS)
    return (
        spans.filter(IS_STEP | IS_TOOL)
        .group_by(bin=(col("step") - 1) // width)
        .agg(col("step", "context_tokens").max(), col("cost_usd").sum(), estimated=col("cost_estimated").any())
        .sort("bin")
        .with_columns(col("cost_usd").cum_sum())
        .drop("bin")
        .to_dicts()
    )


def waterfall(spans: pl.DataFrame) -> Rows:
    """A lane for each worker, in seconds from the start. Calls of a kind that start close together share a bar."""
    calls = spans.filter(IS_STEP | IS_TOOL).with_columns((col("start_ns", "end_ns") - col("start_ns").min()) / 1e9)
    if calls.is_empty():
        return []
    return (
        calls.join(_lanes(calls), on=["agent", "worker"], maintain_order="left")
        .group_by(
            "kind",
            lane=_commonest(col("lane"), MAX_WORKER_LANES),
            bin=(col("start_ns") * MAX_BINS / (col("end_ns").max() + 1e-9)).floor(),
            maintain_order=True,
        )
        .agg(
            start=col("start_ns").min(),
            end=col("end_ns").max(),
            calls=pl.len(),
            failed=col("failed").sum(),
            cost_usd=col("cost_usd").sum(),
            step=col("step").first(),
            name=pl.when(IS_TOOL).then("tool").otherwise("model").first(),
        )
        .drop("bin")
        .to_dicts()
    )


def moves(spans: pl.DataFrame) -> dict[str, Rows]:
    """How often one tool, state or agent followed another, in the order in which the moves first happened."""
    worker = ["agent", "worker"]
    entered = pl.when(col("kind") == "state").then("name").otherwise("state")
    in_state = spans.with_columns(state=entered).filter((col("state") != "") & (col("kind") != "other"))
    steps = spans.filter(IS_STEP & (col("agent") != ""))
    return {
        "tools": _moves(spans.filter(IS_TOOL), "tool", worker),
        "states": _moves(in_state.filter((col("kind") == "state") | _changed("state").over(worker)), "state", worker),
        "agents": _moves(steps.filter(_changed("agent")), "agent", ["kind"]),
    }


def last_step(spans: pl.DataFrame) -> int:
    return int(spans.select(col("step").max()).item() or 1)


def _lanes(calls: pl.DataFrame) -> pl.DataFrame:
    """Agents that take turns get a new worker each time, and read best as one lane. Parallel or nested ones do not."""
    workers = calls.group_by("agent", "worker", maintain_order=True).agg(
        col("start_ns").min(), col("end_ns", "depth").max()
    )
    apart = ((col("start_ns") < col("end_ns").shift()).any() | (col("depth").n_unique() > 1)).over("agent")
    name = col("agent").replace("", "agent")
    numbered = pl.format("{} {}", name, pl.int_range(1, pl.len() + 1).over("agent"))
    return workers.select("agent", "worker", lane=pl.when(apart).then(numbered).otherwise(name))


def _moves(visits: pl.DataFrame, node: str, within: list[str]) -> Rows:
    return (
        visits.with_columns(target=_commonest(col(node), MAX_NODES))
        .with_columns(source=col("target").shift().over(within))
        .drop_nulls("source")
        .group_by("source", "target", maintain_order=True)
        .agg(times=pl.len())
        .filter(col("times").rank("ordinal", descending=True) <= MAX_MOVES)
        .to_dicts()
    )


def _changed(name: str) -> pl.Expr:
    return col(name).ne_missing(col(name).shift())


def _commonest(names: pl.Expr, most: int) -> pl.Expr:
    distinct = names.unique(maintain_order=True)
    kept = distinct.sort_by(names.unique_counts(), descending=True, maintain_order=True).head(most)
    return pl.when(names.is_in(kept.implode())).then(names).otherwise(pl.lit(OTHERS))
