"""The Tail page's charts, and the worst runs: of all runs, or of the part of a chart that is selected.

The URL holds the selected part as `pick=<measure>_<low>_<high>`, the high end left out.
"""

import math
from datetime import UTC, datetime
from typing import NamedTuple

import altair as alt
import polars as pl
import streamlit as st
from polars import col

from tailstop.core.format import money, plural
from tailstop_dashboard import api, clock, filters, links, widgets
from tailstop_dashboard import run_columns as columns
from tailstop_dashboard.charts import tail as charts
from tailstop_dashboard.links import Query, decimal
from tailstop_dashboard.table import table

LATEST_MS = 2**42
WORST_RUNS = 5
NO_LIMIT = 1e18  # a chart cannot carry infinity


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
            return f"of {charts.bin_name(self.low, self.high, dollars=False)} steps"
        return f"that cost {money(self.low)} " + (f"to {money(self.high)}" if math.isfinite(self.high) else "or more")


def _current_pick() -> Pick | None:
    try:
        measure, low, high = st.query_params.get("pick", "").split("_")
        pick = Pick(measure, float(low), float(high))
    except ValueError:
        return None
    most = {"steps": 1e18, "usd": math.inf, "time": LATEST_MS}.get(measure, -1)
    return pick if 0 <= pick.low < pick.high <= most else None


def _marked(bins: pl.DataFrame, measure: str, *, otherwise: bool = True) -> pl.DataFrame:
    """Adds `picked`, which is `otherwise` throughout unless this measure is selected."""
    pick = _current_pick()
    if pick is None or pick.measure != measure:
        return bins.with_columns(picked=otherwise)
    return bins.with_columns(picked=(col("high") > pick.low) & (col("low") < pick.high))


def _selectable(name: str, chart: alt.LayerChart, bins: pl.DataFrame, measure: str, description: str) -> None:
    """A selection is widened to whole bins. A chart forgets its own when it gets a new key."""
    key = st.session_state.setdefault("chart_keys", {}).setdefault(name, f"{name}-{st.session_state.get('picks', 0)}")

    def write() -> None:
        selection = st.session_state[key].selection
        ranges = [(point["low"], point["high"]) for point in selection.get("click") or []]
        if dragged := list(selection.get("drag", {}).values()):
            ranges = (
                bins.filter(col("high") > min(dragged[0]), col("low") < max(dragged[0])).select("low", "high").rows()
            )
        _clear_pick()
        st.session_state["chart_keys"][name] = key
        if ranges:
            low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
            links.change(pick=f"{measure}_{decimal(low)}_{decimal(high if high < 1e17 else math.inf)}")

    st.altair_chart(chart, key=key, on_select=write, width="stretch", alt=description)


def _clear_pick() -> None:
    st.session_state.update(chart_keys={}, picks=st.session_state.get("picks", 0) + 1)
    links.change(pick=None)


def _time(unix_ms: float) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, UTC)


def show(query: Query, tail: api.Json, shares: list[api.Json]) -> None:
    distributions = {of: api.get("charts/distribution", of=of, **query) for of in ("steps", "cost_usd")}
    _charts_and_runs(query, tail, distributions, api.get("charts/trend", **query)["buckets"], shares)


@st.fragment
@api.errors_shown()
def _charts_and_runs(
    query: Query, tail: api.Json, distributions: api.Json, buckets: list[api.Json], shares: list[api.Json]
) -> None:
    left, right = st.columns(2)
    with left:
        _distribution("Runs by steps", distributions["steps"], tail["steps"], "steps")
    with right:
        _distribution("Runs by cost", distributions["cost_usd"], tail["cost_usd"], "usd")
    _worst_runs(query, "-cost_usd" if tail["cost_usd"]["total"] else "-steps")
    left, middle, right = st.columns([3, 3, 2])
    with left.card("Steps a run, over time"):
        _trend(buckets, "steps")
    with middle.card("Cost a run, over time"):
        _trend(buckets, "cost_usd")
    with right.card("Share of spend"):
        _spend(shares)


def _distribution(title: str, distribution: api.Json, figures: api.Json, measure: str) -> None:
    hint = "Both scales are logarithmic. Click a bar, or drag across several, to list those runs."
    with st.card(title, help=hint) as card:
        if zero := distribution["zero"]:
            card.header_extras.caption(f"and {plural(zero, 'run')} at zero", width="content")
        if distribution["bins"]:
            bins = _marked(pl.DataFrame(distribution["bins"]), measure)
            marks = {name: figures[name] for name in charts.PERCENTILES}
            _selectable(measure, charts.distribution(bins, marks, dollars=measure == "usd"), bins, measure, title)


def _worst_runs(query: Query, order: str) -> None:
    pick = _current_pick()
    listed = query | {"order": order} | (pick.query() if pick else {})
    total, runs = api.runs(**listed, limit=WORST_RUNS)
    title = f"{plural(total, 'run')} {pick}".replace("$", r"\$") if pick else "The worst runs"
    with st.card(title) as card:
        with card.header_extras:
            if pick:
                st.button("Clear selection", on_click=_clear_pick, type="tertiary")
            else:
                st.caption("Select part of a chart to list its runs here.", width="content")
            links.button("See all", links.link("runs", filters.shared(listed)))
        table(
            "worst-runs",
            runs,
            [columns.RUN, columns.STATUS, columns.STORY, columns.STEPS, columns.COST, columns.TIME, columns.STARTED],
            link=lambda run: columns.link_to(run.id, listed, runs.index(run)),
        )


def _trend(buckets: list[api.Json], of: str) -> None:
    rows = []
    for bucket in buckets:
        start, end = datetime.fromisoformat(bucket["start"]), datetime.fromisoformat(bucket["end"])
        times = {"low": start.timestamp() * 1000, "high": end.timestamp() * 1000, "when": clock.moment(start)}
        rows.append(times | {"runs": bucket["runs"]} | dict(zip(charts.PERCENTILES, bucket[of], strict=True)))
    if rows:
        frame = _marked(pl.DataFrame(rows), "time", otherwise=False)
        _selectable(
            f"trend-{of}", charts.trend(frame, dollars=of == "cost_usd"), frame, "time", "Percentiles over time"
        )


def _spend(shares: list[api.Json]) -> None:
    if not shares or not shares[-1]["cost_usd"]:
        widgets.quiet("These runs cost nothing.")
        return
    groups = pl.DataFrame(shares).with_columns(
        col("runs", "cost_usd") - col("runs", "cost_usd").shift(fill_value=0),
        low=col("least_usd"),
        high=pl.max_horizontal(col("least_usd").shift(fill_value=NO_LIMIT), col("least_usd") + 1e-9),
    )
    groups = _marked(groups.filter(col("runs") > 0), "usd")
    _selectable("spend", charts.spend(groups), groups, "usd", "The share of spend by group of runs")
