"""The charts of the Tail page. Each has a selection named `click`, and those with an axis of values also `drag`."""

import math

import altair as alt
import polars as pl
from polars import col

from tailstop.core.format import count, money, percent
from tailstop_dashboard.charts.style import BLUE, GRAY, INK, MONEY_LABELS, ORANGE, colours, layers, tooltips, worded

PERCENTILES = {"p50": GRAY, "p95": BLUE, "p99": ORANGE}
RUNAWAYS = "the share that looped, hit a ceiling or was killed"
SPEND_GROUPS = {1: "worst 1%", 5: "next 4%", 50: "next 45%", 100: "cheaper half"}
CLICK = alt.selection_point("click", fields=["low", "high"])
DRAG = alt.selection_interval("drag", encodings=["x"])
DIMMED = alt.when(alt.datum.picked).then(alt.value(1)).otherwise(alt.value(0.3))


def distribution(bins: pl.DataFrame, marks: dict[str, float], *, dollars: bool) -> alt.LayerChart:
    """Columns: low, high, runs, runaways and picked. Both axes are logarithmic, so that one run in the tail shows."""
    least, most, tallest = bins.select(col("low").min(), col("high").max(), col("runs").max()).row(0)
    spans = [bin_name(low, high, dollars=dollars) for low, high in bins.select("low", "high").rows()]
    whole = bins.with_columns(span=pl.Series(spans), height=col("runs").cast(pl.Float64), group=pl.lit("runs"))
    # The runaways fill the same share of the bar's height as they have of its runs, despite the log scale.
    part = whole.with_columns(height=(1.0 + col("runs")) ** (col("runaways") / col("runs")) - 1, group=pl.lit(RUNAWAYS))
    ticks = alt.Axis(values=_ticks(least, most), labelExpr=MONEY_LABELS if dollars else "datum.label", format=",")
    x = alt.X("low:Q", title=None, scale=alt.Scale(type="log", domain=[least, most], nice=False), axis=ticks)
    powers = alt.Axis(values=[10**power for power in range(len(str(tallest)))], labelExpr="format(datum.value, '~s')")
    headroom = alt.Scale(type="symlog", domain=[0, (1 + tallest) ** 1.15 - 1], nice=False)
    bars = alt.Chart(pl.concat([whole, part])).mark_bar(xOffset=0.5, x2Offset=-0.5, cursor="pointer", orient="vertical")
    bars = bars.encode(
        x=x,
        x2="high:Q",
        y=alt.Y("height:Q", title=None, stack=None, scale=headroom, axis=powers),
        y2=alt.datum(0),
        color=colours("group", {"runs": BLUE, RUNAWAYS: ORANGE}, gap=16),
        opacity=DIMMED,
        tooltip=tooltips(span="Cost" if dollars else "Steps", runs="Runs", runaways="Runaways"),
    )
    shown = {name: value for name, value in marks.items() if value >= least}
    return layers(bars.add_params(CLICK, DRAG), *_percentile_marks(shown, x, most / least, dollars=dollars), height=200)


def _percentile_marks(marks: dict[str, float], x: alt.X, ratio: float, *, dollars: bool) -> list[alt.Chart]:
    """p99 is named right of its line and the others left of theirs. p50 moves up when it is near p95."""
    word = money if dollars else count
    crowded = "p50" in marks and marks["p95"] / marks["p50"] < ratio**0.16
    rows = [(value, name, f"{name}: {word(value)}", -12 * (crowded and name == "p50")) for name, value in marks.items()]
    schema = {"low": pl.Float64, "name": pl.String, "label": pl.String, "y": pl.Int64}
    lines = alt.Chart(pl.DataFrame(rows, schema, orient="row")).encode(x=x, y=alt.Y("y:Q", scale=None))
    align, dx = alt.expr("datum.name == 'p99' ? 'left' : 'right'"), alt.expr("datum.name == 'p99' ? 4 : -4")
    return [
        lines.mark_rule(color=INK, strokeDash=[3, 3], opacity=0.7).encode(y2=alt.value("height")),
        lines.mark_text(color=INK, align=align, dx=dx, baseline="top", fontSize=12, fontWeight=600).encode(
            text="label:N"
        ),
    ]


def bin_name(low: float, high: float, *, dollars: bool) -> str:
    if dollars:
        return f"{money(low)} to {money(high)}"
    return count(low) if high - low == 1 else f"{count(low)} to {count(high - 1)}"


def trend(buckets: pl.DataFrame, *, dollars: bool) -> alt.LayerChart:
    """Columns: low and high (Unix milliseconds), when, runs, picked, p50, p95 and p99."""
    word = money if dollars else count
    buckets = buckets.with_columns(
        middle=(col("low") + col("high")) / 2, **{f"{name}_text": worded(buckets[name], word) for name in PERCENTILES}
    )
    time = alt.Axis(title=None, tickCount=5, format={"hours": "%H:%M", "minutes": "%H:%M", "seconds": "%H:%M:%S"})
    columns = (
        alt.Chart(buckets)
        .mark_rect(color=BLUE, cursor="pointer")
        .encode(
            x=alt.X("low:T", axis=time),
            x2="high:T",
            opacity=alt.when(alt.datum.picked).then(alt.value(0.15)).otherwise(alt.value(0.001)),
            tooltip=tooltips(when="From", runs="Runs", p99_text="p99", p95_text="p95", p50_text="p50"),
        )
        .add_params(CLICK, DRAG)
    )
    lines = (
        alt.Chart(buckets.unpivot(list(PERCENTILES), index="middle").cast({"value": pl.Float64}))
        .mark_line(point=alt.OverlayMarkDef(size=18), strokeWidth=1.8)
        .encode(
            x="middle:T",
            y=alt.Y("value:Q", title=None).axis(tickCount=4, labelExpr=MONEY_LABELS if dollars else "datum.label"),
            color=colours("variable", PERCENTILES),
            strokeDash=alt.when(alt.datum.variable == "p99").then(alt.value([4, 3])).otherwise(alt.value([1, 0])),
        )
    )
    return layers(lines, columns, height=175)


def spend(groups: pl.DataFrame) -> alt.LayerChart:
    """Columns: worst_percent, runs, cost_usd and picked, where each row leaves out the runs of the rows before it."""
    groups = groups.with_columns(
        name=col("worst_percent").replace_strict(SPEND_GROUPS),
        share=(col("cost_usd") / col("cost_usd").sum()).fill_nan(0),
    )
    groups = groups.with_columns(label=worded(groups["share"], percent), dollars=worded(groups["cost_usd"], money))
    base = alt.Chart(groups).encode(
        x=alt.X(
            "share:Q", axis=None, scale=alt.Scale(domain=[0, (groups.select(col("share").max()).item() or 1) * 1.2])
        ),
        y=alt.Y("name:N", sort=list(SPEND_GROUPS.values()), title=None, scale=alt.Scale(paddingInner=0.3)),
        tooltip=tooltips(name="Runs", runs="How many", dollars="Spent", label="Share of spend"),
    )
    bars = base.mark_bar(cornerRadiusEnd=3, cursor="pointer").encode(
        color=alt.when(alt.datum.worst_percent <= 5).then(alt.value(ORANGE)).otherwise(alt.value(BLUE)), opacity=DIMMED
    )
    labels = base.mark_text(color=INK, align="left", dx=5, fontWeight=600).encode(text="label:N")
    return layers(bars.add_params(CLICK), labels, height=175)


def _ticks(least: float, most: float) -> list[float]:
    decades = math.log10(most / least)
    powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
    return [float(f"{digit}e{power}") for power in powers for digit in ((1, 2, 5) if decades < 3.2 else (1,))]
