"""The charts, with the worst runs between them: of all runs, or of the part of a chart that is selected."""

from datetime import datetime

import polars as pl
import streamlit as st
from polars import col

from tailstop.core.format import plural
from tailstop_dashboard import api, blocks, clock, filters, links
from tailstop_dashboard import run_columns as columns
from tailstop_dashboard.charts import tail as charts
from tailstop_dashboard.links import Query
from tailstop_dashboard.pages.tail import picks
from tailstop_dashboard.table import table

WORST_RUNS = 5
NO_LIMIT = 1e18  # a chart cannot carry infinity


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
            bins = picks.marked(pl.DataFrame(distribution["bins"]), measure)
            marks = {name: figures[name] for name in charts.PERCENTILES}
            picks.selectable(measure, charts.distribution(bins, marks, dollars=measure == "usd"), bins, measure, title)


def _worst_runs(query: Query, order: str) -> None:
    pick = picks.current()
    listed = query | {"order": order} | (pick.query() if pick else {})
    total, runs = api.runs(**listed, limit=WORST_RUNS)
    title = f"{plural(total, 'run')} {pick}".replace("$", r"\$") if pick else "The worst runs"
    with st.card(title) as card:
        with card.header_extras:
            if pick:
                st.button("Clear selection", on_click=picks.clear, type="tertiary")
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
        frame = picks.marked(pl.DataFrame(rows), "time", otherwise=False)
        picks.selectable(
            f"trend-{of}", charts.trend(frame, dollars=of == "cost_usd"), frame, "time", "Percentiles over time"
        )


def _spend(shares: list[api.Json]) -> None:
    if not shares or not shares[-1]["cost_usd"]:
        blocks.quiet("These runs cost nothing.")
        return
    groups = pl.DataFrame(shares).with_columns(
        col("runs", "cost_usd") - col("runs", "cost_usd").shift(fill_value=0),
        low=col("least_usd"),
        high=pl.max_horizontal(col("least_usd").shift(fill_value=NO_LIMIT), col("least_usd") + 1e-9),
    )
    groups = picks.marked(groups.filter(col("runs") > 0), "usd")
    picks.selectable("spend", charts.spend(groups), groups, "usd", "The share of spend by group of runs")
