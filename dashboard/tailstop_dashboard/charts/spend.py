"""The charts of where money went. Each has a selection named `click`, which gives the `link` of the mark."""

import altair as alt
import polars as pl
from polars import col

from tailstop.core.format import money, percent, short
from tailstop_dashboard.charts.style import (
    BLUE,
    GRAY,
    GREEN,
    INK,
    MONEY_LABELS,
    ORANGE,
    PALETTE,
    colours,
    layers,
    tooltips,
    worded,
)

CLICK = alt.selection_point("click", fields=["link"])
GROUP_COLOURS = [BLUE, *PALETTE]
PARTS = {
    "prompt": ("Prompt", BLUE),
    "tool_results": ("Tool results", ORANGE),
    "replies": ("Replies", "#cc79a7"),
    "messages": ("Messages", "#56b4e9"),
    "output": ("Output", GREEN),
    "other": ("Other", GRAY),
}
PART_NAMES = {kind: name for kind, (name, _) in PARTS.items()}
PART_COLOURS = dict(PARTS.values())
LABELLED_SHARE = 0.055  # a smaller block has no room for a line of text


def over_time(stacks: pl.DataFrame, group_colours: dict[str, str]) -> alt.LayerChart:
    """Columns: low and high (Unix milliseconds), when, group, usd and link."""
    place = col("group").replace_strict({name: place for place, name in enumerate(group_colours)})
    stacks = stacks.sort("low", place).with_columns(top=col("usd").cum_sum().over("low"))
    stacks = stacks.with_columns(bottom=col("top") - col("usd"), dollars=worded(stacks["usd"], money))
    time = alt.Axis(title=None, grid=False, format={"hours": "%H:%M", "minutes": "%H:%M", "seconds": "%H:%M:%S"})
    bars = (
        alt.Chart(stacks)
        .mark_rect(cursor="pointer", x2Offset=-2)
        .encode(
            x=alt.X("low:T", axis=time),
            x2="high:T",
            y=alt.Y("top:Q", title=None).axis(tickCount=4, labelExpr=MONEY_LABELS),
            y2="bottom:Q",
            color=colours("group", group_colours),
            tooltip=tooltips(group="Group", when="From", dollars="Spent"),
        )
    )
    return layers(bars.add_params(CLICK), height=300)


def icicle(parts: pl.DataFrame) -> alt.LayerChart:
    """Columns: kind, tool, usd and link. A kind's tools stand to its right."""
    parts = parts.with_columns(
        part=col("kind").replace_strict(PART_NAMES),
        share=col("usd") / col("usd").sum(),
        whole=col("usd").sum().over("kind"),
    ).sort(-col("whole"), "kind", -col("usd"))
    parts = parts.with_columns(high=col("share").cum_sum()).with_columns(low=col("high") - col("share"))
    has_tools = col("kind") == "tool_results"
    kinds = parts.group_by("kind", "part", maintain_order=True).agg(
        col("usd", "share").sum(), col("low").min(), col("high").max(), col("link").first()
    )
    kinds = kinds.with_columns(name="part", left=0.0, right=pl.when(has_tools).then(0.5).otherwise(1.0))
    tools = parts.filter(has_tools).with_columns(name=col("tool").fill_null("(not known)"), left=0.5, right=1.0)
    blocks = pl.concat([kinds, tools.select(kinds.columns)], how="vertical_relaxed")
    blocks = blocks.with_columns(dollars=worded(blocks["usd"], money), percent=worded(blocks["share"], percent))
    blocks = blocks.with_columns(
        middle=(col("low") + col("high")) / 2, label=pl.format("{}  {} ({})", "name", "dollars", "percent")
    )
    across, down = alt.Scale(domain=[0, 1]), alt.Scale(domain=[0, 1], reverse=True)
    base = alt.Chart(blocks).encode(
        x=alt.X("left:Q", axis=None, scale=across), tooltip=tooltips(name="Part", dollars="Cost", percent="Share")
    )
    colour = colours("part", PART_COLOURS).legend(None)
    boxes = base.mark_rect(cursor="pointer", fillOpacity=0.4, cornerRadius=3, x2Offset=-2, y2Offset=-1).encode(
        x2="right:Q", y=alt.Y("low:Q", axis=None, scale=down), y2="high:Q", color=colour
    )
    labels = base.mark_text(color=INK, align="left", dx=8, limit=230, fontSize=12, cursor="pointer").encode(
        y=alt.Y("middle:Q", axis=None, scale=down), text="label:N"
    )
    return layers(boxes.add_params(CLICK), labels.transform_filter(alt.datum.share >= LABELLED_SHARE), height=300)


def context(parts: pl.DataFrame, misses: pl.DataFrame) -> alt.LayerChart:
    """`parts` has step, until (the next step shown), kind, tool and tokens. `misses` has step, tokens and why."""
    place = col("kind").replace_strict({kind: place for place, kind in enumerate(PARTS)})
    parts = parts.sort("step", place, "tool").with_columns(top=col("tokens").cum_sum().over("step"))
    parts = parts.with_columns(
        bottom=col("top") - col("tokens"),
        left=col("step") - 0.5,
        right=col("until") - 0.5,
        part=col("kind").replace_strict(PART_NAMES),
        size=worded(parts["tokens"], short),
    ).with_columns(name=pl.coalesce(pl.format("Results of {}", "tool"), "part"))
    shown = {name: colour for name, colour in PART_COLOURS.items() if name in parts["part"]}
    colour = colours("part", shown | ({"Cache miss": "#e5484d"} if len(misses) else {}))
    steps = alt.Scale(nice=False, zero=False)
    bars = (
        alt.Chart(parts.select("step", "left", "right", "top", "bottom", "part", "name", "size"))
        .mark_rect(opacity=0.85)
        .encode(
            x=alt.X("left:Q", title="step", scale=steps).axis(format="d", tickMinStep=1, grid=False),
            x2="right:Q",
            y=alt.Y("top:Q", title=None).axis(tickCount=4, format="~s"),
            y2="bottom:Q",
            color=colour,
            tooltip=tooltips(step="Step", name="Part", size="Tokens"),
        )
    )
    marks = (
        alt.Chart(misses.with_columns(part=pl.lit("Cache miss")))
        .mark_point(shape="triangle-down", filled=True, size=70, opacity=1, yOffset=-6)
        .encode(x="step:Q", y="tokens:Q", color=colour, tooltip=tooltips(step="Step", why="Cache miss"))
    )
    return layers(bars, marks, height=220)
