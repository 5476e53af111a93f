"""The graph of moves, drawn as arcs: onward moves pass to the right of the names and moves back to their left."""

import math

import altair as alt
import polars as pl
from polars import col

from tailstop_dashboard.charts.style import BLUE, INK, ORANGE, colours, layers, tooltips

NAME_HALF_WIDTH = 0.36  # the chart runs from -1 to 1
NAME_LETTERS = 24
ARC_POINTS = 17
ROW_PIXELS = 38


def graph(moves: pl.DataFrame) -> alt.LayerChart:
    """From source, target and times. Names are listed in the order in which they first appear."""
    names = list(dict.fromkeys(name for pair in moves.select("source", "target").rows() for name in pair))
    rows = {name: index for index, name in enumerate(names)}
    moves = moves.with_row_index("move").with_columns(
        start=col("source").replace_strict(rows), end=col("target").replace_strict(rows)
    )
    points = _arcs(moves, len(names))
    x = alt.X("x:Q", axis=None, scale=alt.Scale(domain=[-1.05, 1.05], nice=False))
    y = alt.Y("y:Q", axis=None, scale=alt.Scale(domain=[len(names) - 0.5, -0.5], nice=False, zero=False))
    colour = colours("way", {"onward": BLUE, "back, or again": ORANGE})
    arcs = alt.Chart(points).encode(x=x, y=y, tooltip=tooltips(source="From", target="To", times="Times"))
    width = alt.StrokeWidth("times:Q", legend=None, scale=alt.Scale(type="sqrt", domainMin=0, range=[0.3, 4]))
    tips = arcs.transform_filter(alt.datum.point == ARC_POINTS - 1).mark_point(filled=True, size=90, opacity=1)
    shown = [name if len(name) <= NAME_LETTERS else name[: NAME_LETTERS - 1] + "…" for name in names]
    nodes = alt.Chart(pl.DataFrame({"name": names, "shown": shown, "y": range(len(names))})).encode(y=y)
    return layers(
        arcs.mark_line(opacity=0.75).encode(order="point:Q", detail="move:N", color=colour, strokeWidth=width),
        tips.encode(color=colour, shape=alt.Shape("tip:N", scale=None)),
        arcs.transform_filter(alt.datum.point == ARC_POINTS // 2)
        .mark_text(color=INK, fontSize=11, fontWeight=600)
        .encode(x="label_x:Q", text=alt.Text("times:Q", format="~s")),
        nodes.mark_bar(color="#8791a12e", cornerRadius=5, height=ROW_PIXELS - 12, orient="horizontal").encode(
            x=alt.datum(0.03 - NAME_HALF_WIDTH), x2=alt.datum(NAME_HALF_WIDTH - 0.03)
        ),
        nodes.mark_text(color=INK, fontSize=12).encode(x=alt.datum(0), text="shown:N", tooltip=tooltips(name="Name")),
        height=len(names) * ROW_PIXELS + 45,
    )


def _arcs(moves: pl.DataFrame, names: int) -> pl.DataFrame:
    """Half an ellipse for each move, which leaves a name on one side of its middle and arrives on the other."""
    onward = col("end") > col("start")
    side = pl.when(onward).then(1).otherwise(-1)
    distance = (col("end") - col("start")).abs()
    inset = pl.when(distance == 0).then(-0.2).otherwise(side * 0.12)
    start, end = col("start") + inset, col("end") - inset
    angle = col("point") * math.pi / (ARC_POINTS - 1)
    reach = 0.08 + 0.48 * (distance / max(names - 1, 3)) ** 0.8
    return (
        moves.join(pl.DataFrame({"point": range(ARC_POINTS)}), how="cross")
        .with_columns(
            x=side * (NAME_HALF_WIDTH + reach * angle.sin()),
            y=start + (end - start) * (1 - angle.cos()) / 2,
            way=pl.when(onward).then(pl.lit("onward")).otherwise(pl.lit("back, or again")),
            tip=pl.when(onward).then(pl.lit("triangle-left")).otherwise(pl.lit("triangle-right")),
        )
        .with_columns(label_x=col("x") + side * 0.045)
    )
