"""The part of a chart that is selected. The URL holds it as `pick=<measure>_<low>_<high>`, the high end left out."""

import math
from datetime import UTC, datetime
from typing import NamedTuple

import altair as alt
import polars as pl
import streamlit as st
from polars import col

from tailstop.core.format import money
from tailstop_dashboard import clock, links
from tailstop_dashboard.charts.tail import bin_name
from tailstop_dashboard.links import Query, decimal

LATEST_MS = 2**42


class Pick(NamedTuple):
    measure: str  # steps, usd, or time in Unix milliseconds
    low: float
    high: float

    def query(self) -> Query:
        if self.measure == "time":
            return {"since": _time(self.low).isoformat(), "until": _time(self.high).isoformat()}
        fact = "steps" if self.measure == "steps" else "cost_usd"
        below = f" and {fact} < {decimal(self.high)}" if math.isfinite(self.high) else ""
        return {"where": f"{fact} >= {decimal(self.low)}{below}", "order": f"-{fact}"}

    def __str__(self) -> str:
        if self.measure == "time":
            return f"that started from {clock.moment(_time(self.low))} to {clock.moment(_time(self.high))}"
        if self.measure == "steps":
            return f"of {bin_name(self.low, self.high, dollars=False)} steps"
        return f"that cost {money(self.low)} " + (f"to {money(self.high)}" if math.isfinite(self.high) else "or more")


def current() -> Pick | None:
    try:
        measure, low, high = st.query_params.get("pick", "").split("_")
        pick = Pick(measure, float(low), float(high))
    except ValueError:
        return None
    most = {"steps": 1e18, "usd": math.inf, "time": LATEST_MS}.get(measure, -1)
    return pick if 0 <= pick.low < pick.high <= most else None


def marked(bins: pl.DataFrame, measure: str, *, otherwise: bool = True) -> pl.DataFrame:
    """Adds `picked`, which is `otherwise` throughout unless this measure is selected."""
    pick = current()
    if pick is None or pick.measure != measure:
        return bins.with_columns(picked=otherwise)
    return bins.with_columns(picked=(col("high") > pick.low) & (col("low") < pick.high))


def selectable(name: str, chart: alt.LayerChart, bins: pl.DataFrame, measure: str, description: str) -> None:
    """A selection is widened to whole bins. A chart forgets its own when it gets a new key."""
    key = st.session_state.setdefault("chart_keys", {}).setdefault(name, f"{name}-{st.session_state.get('picks', 0)}")

    def write() -> None:
        selection = st.session_state[key].selection
        ranges = [(point["low"], point["high"]) for point in selection.get("click") or []]
        if dragged := list(selection.get("drag", {}).values()):
            ranges = (
                bins.filter(col("high") > min(dragged[0]), col("low") < max(dragged[0])).select("low", "high").rows()
            )
        clear()
        st.session_state["chart_keys"][name] = key
        if ranges:
            low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
            links.change(pick=f"{measure}_{decimal(low)}_{decimal(high if high < 1e17 else math.inf)}")

    st.altair_chart(chart, key=key, on_select=write, width="stretch", alt=description)


def clear() -> None:
    st.session_state.update(chart_keys={}, picks=st.session_state.get("picks", 0) + 1)
    links.change(pick=None)


def _time(unix_ms: float) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, UTC)
