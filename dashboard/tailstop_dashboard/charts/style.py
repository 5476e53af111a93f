"""Colours that hold on a light and a dark page, and that colour-blind eyes can tell apart."""

from collections.abc import Callable
from typing import Any, cast

import altair as alt
import polars as pl

BLUE, ORANGE, GREEN, GRAY = "#4585e6", "#e8772e", "#009e73", "#8791a1"
INK = "currentColor"
# Okabe and Ito's palette, warm colours first, as these mark trouble.
PALETTE = [ORANGE, "#cc79a7", GREEN, "#56b4e9", "#d9b600", "#0072b2"]

TIMES = "\N{MULTIPLICATION SIGN}"
PADDING = {"left": 2, "top": 2, "right": 8, "bottom": 2}
COMPACT = {
    "axis": {"labelPadding": 5, "titlePadding": 3, "titleFontSize": 12, "labelSeparation": 2},
    "legend": {"padding": 0, "labelFontSize": 12, "symbolSize": 70},
}
LANES = alt.Axis(title=None, labelLimit=190, ticks=False, domain=False, labelOverlap=False)
MONEY_LABELS = (
    "format(datum.value, datum.value >= 1000 ? '$~s' : datum.value % 1 == 0 ? '$d'"
    " : abs(datum.value * 100 - round(datum.value * 100)) < 1e-9 ? '$.2f' : '$.2~r')"
)


def colours(field: str, by_name: dict[str, str], gap: int = 6) -> alt.Color:
    legend = alt.Legend(orient="top", title=None, labelLimit=300, symbolOpacity=1, offset=gap)
    return alt.Color(f"{field}:N", scale=alt.Scale(domain=list(by_name), range=list(by_name.values())), legend=legend)


def layers(*charts: alt.Chart, height: int) -> alt.LayerChart:
    return cast(alt.LayerChart, alt.layer(*charts, height=height, config=COMPACT, padding=PADDING))


def worded(values: pl.Series, word: Callable[[Any], str]) -> pl.Series:
    """Tooltips are worded in Python, so that they agree with the tables."""
    return pl.Series([word(value) for value in values], dtype=pl.String)


def tooltips(**fields: str) -> list[alt.Tooltip]:
    return [alt.Tooltip(f"{field}:N", title=title) for field, title in fields.items()]
