"""The charts of one run: by step, over time, and as a graph of its moves.

`marks` have the step, label and rule of each rule that tripped.
"""

import math

import altair as alt
import polars as pl
from polars import col

from tailstop.core.format import duration, marked_money, money, short
from tailstop_dashboard.charts.style import (
    BLUE,
    GREEN,
    INK,
    LANES,
    MONEY_LABELS,
    ORANGE,
    PALETTE,
    TIMES,
    colours,
    layers,
    tooltips,
    worded,
)

NO_TOOL = "(model only)"
MADE_ONCE, OTHER_REPEATS = "made once", "other repeats"
CROSS = "M-1,-1L1,1M-1,1L1,-1"
LANE_PIXELS = 28
MOST_POINTS_DRAWN = 50
LABEL_WIDTH = 0.2  # as a share of the chart
LEFT_PART = 0.4  # in which a label stands to the right of its line, and so towards the next label
CALL_GROUPS = {"model call": BLUE, "tool call": GREEN, "failed": ORANGE}
SECONDS_PER = {"hours": 3600, "minutes": 60, "seconds": 1, "milliseconds": 0.001}
SLOT_PIXELS = 12
BOX_HALF_WIDTH = 0.4  # the chart runs from -1 to 1
NAME_LETTERS = 24
ARC_POINTS = 17
ROW_PIXELS = 40


def strip(cells: pl.DataFrame, marks: pl.DataFrame, first: int, last: int) -> alt.LayerChart:
    """Columns: lane, first, last, calls, failed, call and times."""
    cells, palette = _with_call_names(cells.with_columns(col("lane").replace("", NO_TOOL)))
    cells = cells.with_columns(
        start=col("first") - 0.5,
        middle=(col("first") + col("last")) / 2,
        end=col("last") + 0.5,
        steps=pl.Series([step_range(*pair) for pair in cells.select("first", "last").rows()]),
    )
    lanes = cells["lane"].unique(maintain_order=True).to_list()
    y = alt.Y("lane:N", sort=lanes, axis=LANES, scale=alt.Scale(paddingInner=0.18))
    tooltip = tooltips(steps="Steps", lane="Tool", calls="Calls", failed="Failed", times="Times made in this run")
    boxes = alt.Chart(cells).mark_bar(xOffset=0.75, x2Offset=-0.75, cornerRadius=2, cursor="pointer")
    boxes = boxes.encode(
        x=_step_axis("start", first, last),
        x2="end:Q",
        y=y,
        color=colours("name", palette, gap=6 if marks.is_empty() else 22),
        tooltip=tooltip,
    )
    failed = alt.Chart(cells.filter(col("failed") * 2 >= col("calls")))
    crosses = failed.mark_point(shape=CROSS, color=INK, size=26, strokeWidth=1.3, cursor="pointer")
    return layers(
        boxes.add_params(alt.selection_point("click", fields=["first", "last"])),
        crosses.encode(x="middle:Q", y=y, tooltip=tooltip),
        *_marks(marks, first, last),
        height=len(lanes) * LANE_PIXELS + (70 if marks.is_empty() else 86),
    )


def growth(points: pl.DataFrame, field: str, limits: dict[str, float], marks: pl.DataFrame) -> alt.LayerChart:
    """One field of points that have step, cost_usd, context_tokens and estimated, with a line for each limit."""
    dollars = field == "cost_usd"
    word = money if dollars else short
    last = points.select(col("step").max()).item()
    labels = MONEY_LABELS if dollars else "format(datum.value, '~s')"
    y = alt.Y(f"{field}:Q", title=None, axis=alt.Axis(tickCount=4, labelExpr=labels))
    line = alt.Chart(points.with_columns(text=worded(points[field], word))).encode(x=_step_axis("step", 1, last), y=y)
    estimated = alt.when(alt.datum.estimated)
    dots = line.mark_point(size=30, filled=True).encode(
        shape=estimated.then(alt.value("triangle")).otherwise(alt.value("circle")),
        color=estimated.then(alt.value(ORANGE)).otherwise(alt.value(BLUE)),
        opacity=estimated.then(alt.value(1)).otherwise(alt.value(int(len(points) <= MOST_POINTS_DRAWN))),
        tooltip=tooltips(step="Step", text="Cost so far" if dollars else "Tokens", estimated="Estimated"),
    )
    area = line.mark_area(color=BLUE, opacity=0.15, line=alt.OverlayMarkDef(color=BLUE, opacity=1))
    named = {f"{name} {word(value)}": value for name, value in limits.items()}
    levels = _levels(named, field, left=not (marks["step"] < last * 0.25).any())
    return layers(area, dots, *levels, *_marks(marks, 1, last), height=190)


def step_range(first: int, last: int) -> str:
    return f"{first:,}" if first == last else f"{first:,} to {last:,}"


def _with_call_names(cells: pl.DataFrame) -> tuple[pl.DataFrame, dict[str, str]]:
    """Adds `name`, and gives each name's colour. Zero-width spaces keep two calls of one tool distinct."""
    named = cells.filter(col("call").is_between(1, len(PALETTE) - 1)).unique("call", keep="first").sort("call")
    names = {
        call: f"{lane[:24]} {TIMES}{times:,}" + "\u200b" * call
        for call, lane, times in named.select("call", "lane", "times").rows()
    }
    cells = cells.with_columns(name=col("call").replace_strict({0: MADE_ONCE} | names, default=OTHER_REPEATS))
    palette = {MADE_ONCE: "#8791a166"} | dict(zip(names.values(), PALETTE, strict=False))
    return cells, palette | ({OTHER_REPEATS: PALETTE[-1]} if OTHER_REPEATS in cells["name"] else {})


def _step_axis(field: str, first: int, last: int) -> alt.X:
    axis = alt.Axis(tickMinStep=1, format=",d", grid=False, tickCount=min(12, last - first + 1))
    scale = alt.Scale(domain=[first - 0.5, last + 0.5], nice=False, zero=False)
    return alt.X(f"{field}:Q", title="step", scale=scale, axis=axis)


def _levels(values: dict[str, float], field: str, *, left: bool) -> list[alt.Chart]:
    """A level line for each value, named at the left end or at the right."""
    if not values:
        return []
    frame = pl.DataFrame({field: map(float, values.values()), "label": list(values)}).with_row_index()
    base = alt.Chart(frame).encode(y=f"{field}:Q")
    x = alt.expr("4 + 120 * datum.index" if left else "width - 4 - 120 * datum.index")
    return [
        base.mark_rule(color=INK, strokeDash=[3, 3], opacity=0.7),
        base.mark_text(color=INK, align="left" if left else "right", x=x, dy=-8).encode(text="label:N"),
    ]


def _marks(marks: pl.DataFrame, first: int, last: int) -> list[alt.Chart]:
    """A line after the step at which each rule tripped. Lines that are close together share a label."""
    marks = marks.filter(col("step").is_between(first, last)).sort("step", maintain_order=True)
    if marks.is_empty():
        return []
    marks = marks.with_columns(at=col("step") + 0.5, place=(col("step") - first + 1) / (last - first + 1))
    room = pl.when(col("place").shift() < LEFT_PART).then(3 * LABEL_WIDTH).otherwise(LABEL_WIDTH)
    labels = marks.group_by((col("place").diff().fill_null(1) > room).cum_sum().alias("group")).agg(
        col("at", "place").last(), text=col("label").unique(maintain_order=True).tail(2).str.join(", then ")
    )
    lines = alt.Chart(marks).mark_rule(color=INK, strokeWidth=1.5)
    align = alt.expr(f"datum.place < {LEFT_PART} ? 'left' : 'right'")
    words = alt.Chart(labels).mark_text(color=INK, align=align, y=-9, fontWeight=600)
    return [
        lines.encode(x="at:Q", tooltip=tooltips(label="What", rule="Rule", step="After step")),
        words.encode(x="at:Q", text="text:N"),
    ]


def waterfall(bars: pl.DataFrame) -> alt.LayerChart:
    """Columns: lane, kind, slot, start and end (seconds), name, calls, failed, cost_usd and step."""
    seconds = bars.select(col("end").max()).item() or 0.001
    unit = next((name for name, size in SECONDS_PER.items() if seconds >= 2 * size), "milliseconds")
    kind = col("kind").replace({"step": "model call", "tool": "tool call"})
    bars = bars.with_columns(
        group=pl.when("failed").then(pl.lit("failed")).otherwise(kind),
        took=worded(bars["end"] - bars["start"], duration),
        cost=pl.Series([marked_money(*pair) for pair in bars.select("cost_usd", "estimated").rows()]),
        start=col("start") / SECONDS_PER[unit],
        end=pl.max_horizontal("end", col("start") + seconds / 250) / SECONDS_PER[unit],  # an instant must show
    )
    lanes = bars["lane"].unique(maintain_order=True).to_list()
    boxes = alt.Chart(bars).mark_bar(cornerRadius=1, x2Offset=-0.4, cursor="pointer")
    boxes = boxes.encode(
        x=alt.X("start:Q", title=f"{unit} from the start", scale=alt.Scale(nice=False), axis=alt.Axis(tickCount=6)),
        x2="end:Q",
        y=alt.Y("lane:N", sort=lanes, axis=LANES, scale=alt.Scale(paddingInner=0.25)),
        yOffset=alt.YOffset("slot:O"),
        color=colours("group", CALL_GROUPS),
        tooltip=tooltips(lane="Agent", step="Step", name="Call", calls="Calls", took="Took", cost="Cost"),
    )
    click = alt.selection_point("click", fields=["step"])
    lane_pixels = max(bars["slot"].n_unique(), 2) * SLOT_PIXELS
    return layers(boxes.add_params(click), height=max(len(lanes) * lane_pixels, 64) + 70)


def move_graph(moves: pl.DataFrame) -> alt.LayerChart:
    """Columns: source, target and times. Names are listed in the order in which they first appear."""
    names = list(dict.fromkeys(name for pair in moves.select("source", "target").rows() for name in pair))
    again = dict(moves.filter(col("source") == col("target")).select("source", "times").rows())
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[-1.05, 1.05], nice=False))
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[len(names) - 0.5, -0.5], nice=False, zero=False))
    most = moves.select(col("times").max()).item()
    colour = colours("way", {"onward": BLUE, "back": ORANGE})
    width = alt.StrokeWidth("times:Q", legend=None, scale=alt.Scale(type="sqrt", domain=[0, most], range=[0.3, 3.5]))
    arcs = alt.Chart(_arcs(moves, names)).encode(x=x, y=y, tooltip=tooltips(source="From", target="To", times="Times"))
    tips = arcs.transform_filter(alt.datum.point == ARC_POINTS - 1).mark_point(filled=True, size=110, opacity=1)
    counts = arcs.transform_filter(alt.datum.point == ARC_POINTS // 2).mark_text(color=INK, fontWeight=600)
    labels = [_label(name, again.get(name, 0)) for name in names]
    nodes = alt.Chart(pl.DataFrame({"name": names, "label": labels, "y": range(len(names))})).encode(y=y)
    boxes = nodes.mark_bar(color="#8791a12e", cornerRadius=5, height=ROW_PIXELS - 12, orient="horizontal")
    return layers(
        arcs.mark_line(opacity=0.75).encode(order="point:Q", detail="move:N", color=colour, strokeWidth=width),
        tips.encode(color=colour, shape=alt.Shape("tip:N", scale=None)),
        counts.encode(x="label_x:Q", text=alt.Text("times:Q", format=".3~s")),
        boxes.encode(x=alt.datum(0.02 - BOX_HALF_WIDTH), x2=alt.datum(BOX_HALF_WIDTH - 0.02)),
        nodes.mark_text(color=INK, fontSize=13).encode(x=alt.datum(0), text="label:N", tooltip=tooltips(name="Name")),
        height=max(len(names) * ROW_PIXELS, 100) + 34,
    )


def _label(name: str, again: int) -> str:
    shown = name if len(name) <= NAME_LETTERS else name[: NAME_LETTERS - 1] + "…"
    return f"{shown}, again {TIMES}{again:,}" if again else shown


def _arcs(moves: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    """Half an ellipse for each move, which leaves a name on one side of its middle and arrives on the other."""
    rows = {name: index for index, name in enumerate(names)}
    source, target = col("source").replace_strict(rows), col("target").replace_strict(rows)
    side = (target - source).sign()
    start, end = source + side * 0.12, target - side * 0.12
    angle = col("point") * math.pi / (ARC_POINTS - 1)
    reach = 0.04 + 0.52 * ((target - source).abs() / max(len(names) - 1, 4)) ** 0.9
    x = side * (BOX_HALF_WIDTH + reach * angle.sin())
    return (
        moves.filter(side != 0)
        .with_row_index("move")
        .join(pl.DataFrame({"point": range(ARC_POINTS)}), how="cross")
        .with_columns(
            x=x,
            y=start + (end - start) * (1 - angle.cos()) / 2,
            label_x=x + side * 0.04,
            way=side.replace_strict({1: "onward", -1: "back"}, return_dtype=pl.String),
            tip=side.replace_strict({1: "triangle-left", -1: "triangle-right"}, return_dtype=pl.String),
        )
    )
