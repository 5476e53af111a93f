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


class Charted(NamedTuple):
    query: Query
    tail: api.Json
    distributions: api.Json
    buckets: list[api.Json]
    shares: list[api.Json]


class Pick(NamedTuple):
    measure: str  # steps, usd, time in Unix milliseconds, or share in percent of the runs, from the costliest
    low: float
    high: float

    def query(self, charted: Charted) -> Query:
        """What narrows the page's own query to the runs that the selected marks count."""
        if self.measure == "time":  # at or beyond the chart's ends, the period's own ends hold
            start, end = _ms(charted.buckets[0]["start"]), _ms(charted.buckets[-1]["end"])
            ends = {"since": self.low > start and self.low, "until": self.high < end and self.high}
            return {name: _time(ms).isoformat() for name, ms in ends.items() if ms}
        if self.measure == "share":
            first, last = (math.ceil(charted.tail["runs"] * percent / 100) for percent in (self.low, self.high))
            return {"cost_rank": f"{first + 1}-{last}"} if first < last else {"where": "steps < 0"}
        fact = "steps" if self.measure == "steps" else "cost_usd"
        below = f" and {fact} < {decimal(self.high)}" if math.isfinite(self.high) else ""
        return {"where": f"{fact} >= {decimal(self.low)}{below}", "order": f"-{fact}"}

    def __str__(self) -> str:
        if self.measure == "time":
            return f"that started from {clock.moment(_time(self.low))} to {clock.moment(_time(self.high))}"
        if self.measure == "share":
            return f"among the costliest {self.high:g}%" + (f", after the first {self.low:g}%" if self.low else "")
        if self.measure == "steps":
            return f"of {charts.bin_name(self.low, self.high, dollars=False)} steps"
        return f"that cost {money(self.low)} " + (f"to {money(self.high)}" if math.isfinite(self.high) else "or more")


def _current_pick() -> Pick | None:
    try:
        measure, low, high = st.query_params.get("pick", "").split("_")
        pick = Pick(measure, float(low), float(high))
    except ValueError:
        return None
    most = {"steps": 1e18, "usd": math.inf, "time": LATEST_MS, "share": 100}.get(measure, -1)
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
            links.change(pick=f"{measure}_{decimal(low)}_{decimal(high)}")

    st.altair_chart(chart, key=key, on_select=write, width="stretch", alt=description)


def _clear_pick() -> None:
    st.session_state.update(chart_keys={}, picks=st.session_state.get("picks", 0) + 1)
    links.change(pick=None)


def _time(unix_ms: float) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, UTC)


def _ms(time: str) -> float:
    return datetime.fromisoformat(time).timestamp() * 1000


def data(query: Query, tail: api.Json) -> Charted:
    """Fetched again whenever the tail figures differ, so that a mark and the list of its runs are of one moment."""
    known: Charted | None = st.session_state.get("charted")
    if known is None or (known.query, known.tail) != (query, tail):
        distributions = {of: api.get("charts/distribution", of=of, **query) for of in ("steps", "cost_usd")}
        buckets, shares = api.get("charts/trend", **query)["buckets"], api.get("charts/spend", **query)["shares"]
        known = st.session_state["charted"] = Charted(query, tail, distributions, buckets, shares)
    return known


def show(charted: Charted) -> None:
    _, tail, distributions, buckets, shares = charted
    left, right = st.columns(2)
    with left:
        _distribution("Runs by steps", distributions["steps"], tail["steps"], "steps")
    with right:
        _distribution("Runs by cost", distributions["cost_usd"], tail["cost_usd"], "usd")
    _worst_runs(charted)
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


def _worst_runs(charted: Charted) -> None:
    pick = _current_pick() if charted.buckets else None
    order = "-cost_usd" if charted.tail["cost_usd"]["total"] else "-steps"
    listed = charted.query | {"order": order} | (pick.query(charted) if pick else {})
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
            room=min(WORST_RUNS, charted.tail["runs"]),
        )


def _trend(buckets: list[api.Json], of: str) -> None:
    rows = []
    for bucket in buckets:
        low, high = _ms(bucket["start"]), _ms(bucket["end"])
        times = {"low": low, "high": high, "when": clock.moment(_time(low))}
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
        low=col("worst_percent").shift(fill_value=0),
        high=col("worst_percent"),
    )
    groups = _marked(groups.filter(col("runs") > 0), "share")
    _selectable("spend", charts.spend(groups), groups, "share", "The share of spend by group of runs")
