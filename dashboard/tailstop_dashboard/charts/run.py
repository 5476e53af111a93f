"""The charts of the Run page."""

import altair as alt
import polars as pl
from polars import col

from tailstop.core.wording import duration, money, short
from tailstop_dashboard.charts.style import BLUE, INK, MONEY_LABELS, ORANGE, PALETTE, colours, layers, tooltips, worded

NO_TOOL = "(model only)"
NEW_CALL, OTHER_REPEATS = "made once", "other repeats"
LANE_PIXELS = 24
LANES = alt.Axis(title=None, labelLimit=190, ticks=False, domain=False, labelOverlap=False)


def strip(cells: pl.DataFrame, marks: pl.DataFrame, first: int, last: int, chosen: int) -> alt.LayerChart:
    """Cells have lane, first, last, calls, failed, call and times. Marks have step and label."""
    cells = cells.with_columns(col("lane").replace("", NO_TOOL), start=col("first") - 0.5, end=col("last") + 0.5)
    named = cells.filter(col("call").is_between(1, len(PALETTE) - 1)).unique("call", keep="first").sort("call")
    names = {
        call: f"{lane[:28]} ×{times:,}" + "\u200b" * call  # noqa: RUF001  # two calls of one tool need two names
        for call, lane, times in named.select("call", "lane", "times").rows()
    }
    cells = cells.with_columns(
        name=col("call").replace_strict({0: NEW_CALL} | names, default=OTHER_REPEATS),
        steps=pl.Series([step_range(*pair) for pair in cells.select("first", "last").rows()]),
        middle=(col("first") + col("last")) / 2,
        chosen=pl.lit(chosen).is_between("first", "last"),
    )
    palette = {NEW_CALL: "#8791a166"} | dict(zip(names.values(), PALETTE, strict=False))
    if OTHER_REPEATS in cells["name"]:
        palette[OTHER_REPEATS] = PALETTE[-1]
    lanes = cells["lane"].unique(maintain_order=True).to_list()
    x = _step_axis("start", first - 0.5, last + 0.5)
    y = alt.Y("lane:N", sort=lanes, axis=LANES, scale=alt.Scale(paddingInner=0.18))
    tooltip = tooltips(steps="Where", lane="Tool", calls="Calls", failed="Failed", times="Times made in this run")
    boxes = (
        alt.Chart(cells)
        .mark_bar(xOffset=0.75, x2Offset=-0.75, cornerRadius=2, cursor="pointer")
        .encode(x=x, x2="end:Q", y=y, color=colours("name", palette, gap=24), tooltip=tooltip)
        .encode(stroke=alt.when(alt.datum.chosen).then(alt.value(INK)).otherwise(alt.value(None)))
        .add_params(alt.selection_point("click", fields=["first", "last"]))
    )
    crosses = (
        alt.Chart(cells.filter(col("failed") * 2 >= col("calls")))
        .mark_point(shape="M-1,-1L1,1M-1,1L1,-1", color=INK, size=22, strokeWidth=1.3, cursor="pointer")
        .encode(x="middle:Q", y=y, tooltip=tooltip)
    )
    return layers(boxes, crosses, *_step_marks(marks, first, last), height=len(lanes) * LANE_PIXELS + 105)


def growth(points: pl.DataFrame, field: str, limits: dict[str, float], marks: pl.DataFrame) -> alt.LayerChart:
    """One field of points that have step, cost_usd, context_tokens and estimated, under a line for each limit."""
    dollars = field == "cost_usd"
    word = money if dollars else short
    points = points.with_columns(text=worded(points[field], word))
    last = points.select(col("step").max()).item()
    y = alt.Y(f"{field}:Q", title=None).axis(
        tickCount=4, format="~s", labelExpr=MONEY_LABELS if dollars else "datum.label"
    )
    line = alt.Chart(points).encode(x=_step_axis("step", 0.5, last + 0.5), y=y)
    levels = alt.Chart(
        pl.DataFrame(
            [
                (float(value), f"{name} {word(value)}", 4 + 120 * index)
                for index, (name, value) in enumerate(limits.items())
            ],
            schema={field: pl.Float64, "label": pl.String, "x": pl.Int64},
            orient="row",
        )
    ).encode(y=y)
    return layers(
        line.mark_area(color=BLUE, opacity=0.15, line=alt.OverlayMarkDef(color=BLUE, opacity=1)),
        line.mark_point(size=28, filled=True).encode(
            shape=alt.when(alt.datum.estimated).then(alt.value("triangle")).otherwise(alt.value("circle")),
            color=alt.when(alt.datum.estimated).then(alt.value(ORANGE)).otherwise(alt.value(BLUE)),
            opacity=alt.when(alt.datum.estimated).then(alt.value(1)).otherwise(alt.value(int(len(points) < 50))),
            tooltip=tooltips(step="Step", text="Cost so far" if dollars else "Tokens", estimated="Estimated"),
        ),
        levels.mark_rule(color=INK, strokeDash=[3, 3], opacity=0.7),
        levels.mark_text(color=INK, align="left", dy=-8).encode(x=alt.X("x:Q", scale=None), text="label:N"),
        *_step_marks(marks, 1, last),
        height=210,
    )


def waterfall(bars: pl.DataFrame) -> alt.Chart:
    """From lane, kind, start, end, name, calls, failed, cost_usd and step."""
    kinds = {"model call": BLUE, "tool call": PALETTE[2], "failed": ORANGE}
    seconds = bars.select(col("end").max()).item() or 1e-3
    unit, size = next(
        unit
        for unit in [("hours", 3600), ("minutes", 60), ("seconds", 1), ("ms", 1e-3), ("ms", 1e-9)]
        if seconds >= 2 * unit[1]
    )
    size = max(size, 1e-3)
    bars = bars.with_columns(
        group=pl.when(col("failed") * 2 >= col("calls"))
        .then(pl.lit("failed"))
        .otherwise(col("kind").replace({"step": "model call", "tool": "tool call"})),
        took=worded(bars["end"] - bars["start"], duration),
        cost=worded(bars["cost_usd"], money),
        start=col("start") / size,
        end=pl.max_horizontal("end", col("start") + seconds / 250) / size,
    )
    lanes = bars["lane"].unique(maintain_order=True).to_list()
    chart: alt.Chart = (
        alt.Chart(bars)
        .mark_bar(cornerRadius=1, x2Offset=-0.4, cursor="pointer")
        .encode(
            x=alt.X("start:Q", title=f"{unit} from the start").scale(nice=False).axis(tickCount=6),
            x2="end:Q",
            y=alt.Y("lane:N", sort=lanes, axis=LANES, scale=alt.Scale(paddingInner=0.25)),
            yOffset=alt.YOffset("kind:N", sort=["step", "tool"]),
            color=colours("group", kinds),
            tooltip=tooltips(lane="Agent", step="Step", name="Call", calls="Calls", took="Took", cost="Cost"),
        )
        .add_params(alt.selection_point("click", fields=["step"]))
        .properties(height=max(len(lanes) * LANE_PIXELS, 60) + 90)
    )
    return chart


def step_range(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def _step_axis(field: str, low: float, high: float) -> alt.X:
    axis = alt.Axis(tickMinStep=1, format=",d", grid=False, tickCount=min(12, max(1, round(high - low))))
    return alt.X(f"{field}:Q", title="step", scale=alt.Scale(domain=[low, high], nice=False, zero=False), axis=axis)


def _step_marks(marks: pl.DataFrame, first: int, last: int) -> list[alt.Chart]:
    """A line after the step at which each rule tripped. A label too near the next one is left to the tooltip."""
    marks = marks.filter(col("step").is_between(first, last)).sort("step", maintain_order=True)
    if marks.is_empty():
        return []
    crowded = (col("step").shift(-1) - col("step")) < (last - first + 1) * 0.1
    marks = marks.with_columns(at=col("step") + 0.5, text=pl.when(crowded).then(pl.lit("")).otherwise("label"))
    base = alt.Chart(marks).encode(x="at:Q", tooltip=tooltips(label="What", rule="Rule", step="After step"))
    return [
        base.mark_rule(color=INK, strokeWidth=1.5).encode(y=alt.value(-14), y2=alt.value("height")),
        base.mark_text(color=INK, align="right", dx=-4, fontWeight=600).encode(y=alt.value(-8), text="text:N"),
    ]
