"""Which runs are in the tail?"""

import streamlit as st

from tailstop.core.format import count, money, percent, plural
from tailstop_dashboard import api, blocks, filters
from tailstop_dashboard.links import Query
from tailstop_dashboard.pages.tail import breakdowns, figures, spread


def show() -> None:
    if filters.store_is_empty():
        return
    with st.container(horizontal=True):
        query = filters.show(filters.recent_period())
        versus = filters.one_of("versus", "Compare with", filters.choices()["labels"], "The period before")
    tail = api.get("tail", **query)
    if not tail["runs"]:
        blocks.heading("No run matches these filters")
        st.button("Show all runs", on_click=st.query_params.from_dict, args=[{"since": filters.ALL_TIME}])
        return
    shares = api.get("charts/spend", **query)["shares"]
    other, other_name = _compared(query, versus)
    blocks.heading(_headline(tail, shares), _summary(tail, other, other_name))
    figures.show(tail, other if other and other["runs"] else None, other_name)
    spread.show(query, tail, shares)
    breakdowns.show(query)


def _compared(query: Query, versus: str | None) -> tuple[api.Json | None, str]:
    """The tail of the runs with the label `versus` in place of the filter's own, else of the period before."""
    if versus:
        name = versus.partition("=")[0]
        labels = [label for label in query["label"] if label.partition("=")[0] != name]
        return api.get("tail", **query | {"label": [*labels, versus]}), versus
    before = api.get("charts/period-before", since=query["since"], until=query["until"])
    return before and api.get("tail", **query | before), "the period before"


def _headline(tail: api.Json, shares: list[api.Json]) -> str:
    total = tail["cost_usd"]["total"]
    if not total or tail["runs"] == 1:
        return (
            f"The longest run took {plural(tail['steps']['max'], 'step')}, and the median {count(tail['steps']['p50'])}"
        )
    worst = shares[0]
    who = "The worst 1% of runs" if tail["runs"] >= 100 else "The worst run"
    return f"{who} spent {percent(worst['cost_usd'] / total)} of {money(total)}"


def _summary(tail: api.Json, other: api.Json | None, other_name: str) -> str:
    runs = f"{plural(tail['runs'], 'run')}, {count(tail['killed'])} killed."
    if other is None:
        return runs
    if not other["runs"]:
        return f"{runs} There are no runs in {other_name} to compare them with."
    return f"{runs} Arrows compare them with {other_name}: {plural(other['runs'], 'run')}."
