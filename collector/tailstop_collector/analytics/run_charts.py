"""One run, cut down to what a chart or a page of rows can show, however many spans it has.

`load` gives its spans as a Polars frame, with each call tied to its step and to its earlier copies. The rest bins that.
"""

from typing import Any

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
            estimated=col("cost_estimated").any(),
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
