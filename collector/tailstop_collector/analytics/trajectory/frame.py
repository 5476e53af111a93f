"""A run's spans as a frame, with each call tied to its step and to its earlier copies."""

import polars as pl
from polars import col

from tailstop_collector.store import Store

COLUMNS = """position, step, span_id, kind, name, start_ns, end_ns, agent, worker, depth, model, tool, state, failed,
    context_tokens, cost_usd, cost_estimated, arguments, result, reply, actions"""

IS_STEP = col("kind") == "step"
IS_TOOL = col("kind") == "tool"


def load(store: Store, run_id: str) -> pl.DataFrame:
    """Adds `call`, which is equal for the same call with the same result, and `repeat`: it has been made before."""
    shown = "counted AND (kind != 'other' OR len(actions) > 0)"  # such as a refused move, or a wait for approval
    spans = pl.DataFrame(store.query_run(run_id, f"SELECT {COLUMNS} FROM trajectory WHERE {shown} ORDER BY position"))
    if spans.select(IS_STEP.any()).item():
        # Where workers run side by side, the latest step of the run may be another worker's.
        own_step = pl.when(IS_STEP).then("step").forward_fill().over("agent", "worker")
        step = own_step.fill_null(col("step"))
    else:
        step = IS_TOOL.cum_sum()  # a run seen only from its tools, as an MCP server sees it
    return spans.with_columns(step=step.clip(1).cast(pl.Int64), call=_call()).with_columns(
        repeat=col("call").is_not_null() & ~col("call").is_first_distinct()
    )


def _call() -> pl.Expr:
    """Null when content is missing, which equals nothing. The same error is the same call whatever the arguments."""
    has_result = IS_TOOL & (col("result") != "")
    parts = (
        pl.when(has_result & col("failed"))
        .then(pl.concat_str("result", "tool", separator=" "))
        .when(has_result & (col("arguments") != ""))
        .then(pl.concat_str("arguments", "result", "tool", separator=" "))
        .when(IS_STEP & col("failed"))
        .then(pl.concat_str(pl.lit("failed"), "model", separator=" "))
        .when(IS_STEP & (col("reply") != ""))
        .then("reply")
    )
    return pl.when(parts.is_not_null()).then(parts.hash())


def deeds(spans: pl.DataFrame) -> pl.DataFrame:
    """What each step did: its tool calls, or else the model call itself, whose `tool` is empty."""
    return spans.filter(IS_TOOL | (IS_STEP & ~IS_TOOL.any().over("step"))).with_columns(
        tool=pl.when(IS_TOOL).then("tool").otherwise(pl.lit(""))
    )
