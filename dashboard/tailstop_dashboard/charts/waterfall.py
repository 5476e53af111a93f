"""A run's calls over time, in a lane for each agent."""

import altair as alt
import polars as pl
from polars import col

from tailstop.core.format import duration, money
from tailstop_dashboard.charts.style import BLUE, GREEN, LANES, ORANGE, colours, layers, tooltips, worded

GROUPS = {"model call": BLUE, "tool call": GREEN, "failed": ORANGE}
SECONDS_PER = {"hours": 3600, "minutes": 60, "seconds": 1, "milliseconds": 0.001}
LANE_PIXELS = 24


def waterfall(bars: pl.DataFrame) -> alt.LayerChart:
    """From lane, kind, start and end (seconds), name, calls, failed, cost_usd and step."""
    seconds = bars.select(col("end").max()).item() or 0.001
    unit = next((name for name, size in SECONDS_PER.items() if seconds >= 2 * size), "milliseconds")
    kind = col("kind").replace({"step": "model call", "tool": "tool call"})
    bars = bars.with_columns(
        group=pl.when(col("failed") * 2 >= col("calls")).then(pl.lit("failed")).otherwise(kind),
        took=worded(bars["end"] - bars["start"], duration),
        cost=worded(bars["cost_usd"], money),
        start=col("start") / SECONDS_PER[unit],
        end=pl.max_horizontal("end", col("start") + seconds / 250) / SECONDS_PER[unit],  # an instant must show
    )
    lanes = bars["lane"].unique(maintain_order=True).to_list()
    boxes = alt.Chart(bars).mark_bar(cornerRadius=1, x2Offset=-0.4, cursor="pointer")
    boxes = boxes.encode(
        x=alt.X("start:Q", title=f"{unit} from the start", scale=alt.Scale(nice=False), axis=alt.Axis(tickCount=6)),
        x2="end:Q",
        y=alt.Y("lane:N", sort=lanes, axis=LANES, scale=alt.Scale(paddingInner=0.25)),
        yOffset=alt.YOffset("kind:N", sort=["step", "tool"]),
        color=colours("group", GROUPS),
        tooltip=tooltips(lane="Agent", step="Step", name="Call", calls="Calls", took="Took", cost="Cost"),
    )
    click = alt.selection_point("click", fields=["step"])
    return layers(boxes.add_params(click), height=max(len(lanes) * LANE_PIXELS, 64) + 70)
