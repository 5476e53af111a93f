"""The graph of moves, drawn as arcs: onward moves pass to the right of the names and moves back to their left."""

import math

import altair as alt
import polars as pl
from polars import col

from tailstop_dashboard.charts.style import BLUE, INK, ORANGE, TIMES, colours, layers, tooltips

BOX_HALF_WIDTH = 0.4  # the chart runs from -1 to 1
NAME_LETTERS = 24
ARC_POINTS = 17
ROW_PIXELS = 40


def graph(moves: pl.DataFrame) -> alt.LayerChart:
    """From source, target and times. Names are listed in the order in which they first appear."""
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
