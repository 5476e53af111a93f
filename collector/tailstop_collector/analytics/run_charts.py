"""One run, cut down to what a chart can show, however many spans it has.

`load` gives its outline as a Polars frame, with a row for each step and each call. The rest bins that.
"""

from typing import Any

import polars as pl
from polars import col

from tailstop.core.events import NANOS_PER_USD, Step
from tailstop_collector.transcript.agents import tree_of
from tailstop_collector.transcript.outline import Outline

IS_STEP = col("kind") == "step"
IS_TOOL = col("kind") == "tool"
SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["kind", "name"], pl.String),
        **dict.fromkeys(["step", "agent", "start_ns", "end_ns", "cost_nanos", "context_tokens", "call"], pl.Int64),
        **dict.fromkeys(["failed", "cost_estimated"], pl.Boolean),
    }
)


def drawn(outline: Outline, first: int | None, last: int | None) -> dict[str, Any]:
    """The strip from step `first` to `last`, and the other charts of the whole run."""
    if "charts" not in outline.cache:
        spans = load(outline)
        whole = {"series": series(spans), "waterfall": waterfall(spans, outline), "moves": moves(spans, outline)}
        outline.cache["charts"] = spans, whole
    spans, whole = outline.cache["charts"]
    last = min(last or 10**9, last_step(spans))
    first = min(first or 1, last)
    return {"first": first, "last": last, "strip": strip(spans, first, last), **whole}


def load(outline: Outline) -> pl.DataFrame:
    """`call` is equal for the same call with the same result, and `agent` is a place in the tree of agents."""
    places = tree_of(outline).places
    rows: list[tuple[object, ...]] = []
    for step in outline.steps:
        where = step.number, places[step.lane]
        if isinstance(one := step.event, Step):
            figures = one.start_ns, one.end_ns, one.cost_nanos, one.context_tokens
            rows.append(("step", one.model, *where, *figures, step.key, one.failed, one.estimated))
        for call in step.calls:
            figures = call.event.start_ns, call.event.end_ns, call.event.cost_nanos, 0
            rows.append(("tool", call.event.tool, *where, *figures, call.key, call.failed, False))
    # Polars reads columns several times as fast as rows.
    columns = dict(zip(SCHEMA, zip(*rows, strict=True), strict=False))
    spans = pl.DataFrame(columns or None, SCHEMA).with_row_index("position")
    return spans.with_columns(cost_usd=col("cost_nanos") / NANOS_PER_USD)


def deeds(spans: pl.DataFrame) -> pl.DataFrame:
    """What each step did: its tool calls, or else the model call itself, whose `tool` is empty."""
    return spans.filter(IS_TOOL | (IS_STEP & ~IS_TOOL.any().over("step"))).with_columns(
        tool=pl.when(IS_TOOL).then("name").otherwise(pl.lit(""))
    )


Rows = list[dict[str, Any]]

MAX_BINS = 120
MAX_TOOL_LANES = 8
MAX_WORKER_LANES = 14
MAX_SLOTS = 4  # bars of one agent, one above the other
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
        spans.group_by(bin=(col("step") - 1) // width)
        .agg(col("step", "context_tokens").max(), col("cost_usd").sum(), estimated=col("cost_estimated").any())
        .sort("bin")
        .with_columns(col("cost_usd").cum_sum())
        .drop("bin")
        .to_dicts()
    )


def waterfall(spans: pl.DataFrame, outline: Outline) -> Rows:
    """A lane for each agent, in seconds from the start. Calls of a kind that start close together share a bar.

    `slot` is 0 for model calls. Tool calls that overlap get different slots, from 1.
    """
    if spans.is_empty():
        return []
    names = [agent.name for agent in tree_of(outline).agents]
    overlaps = IS_TOOL & IS_TOOL.shift() & (col("step").diff() == 0) & (col("start_ns") < col("end_ns").shift())
    first_of_them = pl.when(overlaps).then(None).otherwise("position").forward_fill()
    slot = (col("position") - first_of_them) % MAX_SLOTS + IS_TOOL.cast(pl.UInt32)
    calls = spans.with_columns(
        (col("start_ns", "end_ns") - col("start_ns").min()) / 1e9,
        slot=slot,
        lane=col("agent").replace_strict(dict(enumerate(names))),
    )
    return (
        calls.group_by(
            "kind",
            "slot",
            "failed",
            lane=_commonest(col("lane"), MAX_WORKER_LANES),
            bin=(col("start_ns") * MAX_BINS / (col("end_ns").max() + 1e-9)).floor(),
            maintain_order=True,
        )
        .agg(
            start=col("start_ns").min(),
            end=col("end_ns").max(),
            calls=pl.len(),
            cost_usd=col("cost_usd").sum(),
            estimated=col("cost_estimated").any(),
            step=col("step").first(),
            name=col("name").unique(maintain_order=True).head(3).str.join(", "),
        )
        .drop("bin")
        .to_dicts()
    )


def moves(spans: pl.DataFrame, outline: Outline) -> dict[str, Rows]:
    """How often one tool or state followed another, and one agent started another or passed the work on."""
    tools = spans.filter(IS_TOOL).select(source=col("name").shift().over("agent"), target="name")
    states, latest = [], dict[tuple[str, str], str]()
    for mark in (mark for marks in outline.marks.values() for mark in marks if mark.kind == "state"):
        states.append((latest.get((mark.agent, mark.worker)), mark.name))
        latest[mark.agent, mark.worker] = mark.name
    pairs = {"source": pl.String, "target": pl.String}
    return {
        "tools": _moves(tools),
        "states": _moves(pl.DataFrame(states, pairs, orient="row")),
        "agents": _moves(pl.DataFrame(tree_of(outline).moves, pairs, orient="row")),
    }


def last_step(spans: pl.DataFrame) -> int:
    return int(spans.select(col("step").max()).item() or 1)


def _moves(pairs: pl.DataFrame) -> Rows:
    """In the order in which they first happened."""
    pairs = pairs.drop_nulls()
    kept = pl.concat(pairs.get_columns()).to_frame("name").select(_commonest(col("name"), MAX_NODES)).to_series()
    return (
        pl.DataFrame({"source": kept[: len(pairs)], "target": kept[len(pairs) :]})
        .group_by("source", "target", maintain_order=True)
        .agg(times=pl.len())
        .filter(col("times").rank("ordinal", descending=True) <= MAX_MOVES)
        .to_dicts()
    )


def _commonest(names: pl.Expr, most: int) -> pl.Expr:
    distinct = names.unique(maintain_order=True)
    kept = distinct.sort_by(names.unique_counts(), descending=True, maintain_order=True).head(most)
    return pl.when(names.is_in(kept.implode())).then(names).otherwise(pl.lit(OTHERS))
