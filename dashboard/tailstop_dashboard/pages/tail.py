"""The Tail page: which runs are in the tail? Its charts are in `tail_charts`."""

from collections.abc import Callable
from typing import Any

import streamlit as st

from tailstop.core.format import NOTHING, count, duration, marked_money, money, percent, plural, short
from tailstop_dashboard import api, filters, links, live, widgets
from tailstop_dashboard.links import Query
from tailstop_dashboard.pages import spend_change, tail_charts
from tailstop_dashboard.table import Cell, Column, paged
from tailstop_dashboard.widgets import Figure, Tone

# Each rate's field, its meaning, and the condition that lists its runs.
RATES = {
    "Loop": ("loop_rate", "The share of runs on which a loop rule fired.", "looped"),
    "Ceiling": ("ceiling_rate", "The share of runs that hit a budget.", "hit_ceiling"),
    "Escalation": (
        "escalation_rate",
        "The share of runs handed to a person: killed, waiting, or marked by the application.",
        "escalated",
    ),
}
WORDS: dict[str, Callable[[Any], str]] = {
    "Steps a run": count,
    "Time a run": duration,
    "Cost a run": money,
    "Cost spread": money,
    "Rates": percent,
}
PAGE_SIZE = 10
REFRESH_SECONDS = 5
Columns = list[Column[api.Json]]


def show() -> None:
    if filters.store_is_empty():
        return
    with filters.bar() as query:
        versus = filters.one_of(
            "versus", "Compare with", filters.choices()["labels"], "The period before", typed="label"
        )
    _figures(query, versus)


@live.every(REFRESH_SECONDS)
def _figures(query: Query, versus: str | None) -> None:
    tail = api.get("tail", **query)
    if not tail["runs"]:
        filters.nothing_matches()
        return
    charted = tail_charts.data(query, tail)
    other, other_name = _compared(query, versus)
    widgets.heading(_headline(tail, charted.shares), _summary(tail, other, other_name))
    if other:
        spend_change.headline(query, versus)
    if versus and other is None:
        widgets.notice("orange", f"Under Label, choose another {versus.partition('=')[0]} to compare with {versus}.")
    _figure_cards(query, tail, other if other and other["runs"] else None, other_name)
    tail_charts.show(charted)
    _breakdowns(query)


def _compared(query: Query, versus: str | None) -> tuple[api.Json | None, str]:
    """The tail of the runs with the label `versus` in place of the filter's own, else of the period before."""
    if versus:
        name = versus.partition("=")[0]
        labels = [label for label in query["label"] if label.partition("=")[0] != name]
        if labels == query["label"] or versus in query["label"]:  # those runs would be on both sides
            return None, versus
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
    return f"{who} spent {percent(worst['cost_usd'] / total)} of {marked_money(total, tail['estimated_runs'])}"


def _summary(tail: api.Json, other: api.Json | None, other_name: str) -> str:
    requested = tail["kills_requested"]
    runs = f"{plural(tail['runs'], 'run')}, {count(tail['killed'] - requested)} killed"
    runs += f", {plural(requested, 'kill')} only requested." if requested else "."
    if tail["estimated_runs"]:
        runs += f" The cost of {plural(tail['estimated_runs'], 'run')} is partly an estimate (~)."
    if other is None:
        return runs
    if not other["runs"]:
        return f"{runs} There are no runs in {other_name} to compare them with."
    return f"{runs} Arrows compare them with {other_name}: {plural(other['runs'], 'run')}."


def _figure_cards(query: Query, tail: api.Json, other: api.Json | None, other_name: str) -> None:
    others = _values(other) if other else {}

    def figure(title: str, label: str, value: float | None) -> Figure:
        shown = _figure(title, label, value, others.get(title, {}).get(label), other_name)
        if label in RATES:
            return shown._replace(link=links.link("runs", filters.shared(query), where=RATES[label][2]))
        return shown._replace(value=f"~{shown.value}") if title.startswith("Cost") and tail["estimated_runs"] else shown

    widgets.figure_cards(
        {title: [figure(title, *each) for each in group.items()] for title, group in _values(tail).items()}
    )


def _values(tail: api.Json) -> dict[str, dict[str, float | None]]:
    steps, seconds, cost = (
        {name: tail[of][name] for name in ("p50", "p95", "p99")} for of in ("steps", "seconds", "cost_usd")
    )
    mean, variance = tail["cost_usd"]["mean"], tail["cost_usd"]["variance"]
    return {
        "Steps a run": steps,
        "Time a run": seconds,
        "Cost a run": cost,
        "Cost spread": {"Mean": mean, "Std dev": variance and variance**0.5, "Variance": variance},
        "Rates": {label: tail[name] for label, (name, *_) in RATES.items()},
    }


def _figure(title: str, label: str, value: float | None, other: float | None, other_name: str) -> Figure:
    word = _variance if label == "Variance" else WORDS[title]
    hint = RATES[label][1] if label in RATES else ""
    if value is None or other is None:
        return Figure(label, word(value), hint=hint)
    note, tone = _change(value, other, in_points=label in RATES)
    return Figure(label, word(value), note, tone, f"{hint} {word(other)} in {other_name}".strip())


def _change(value: float, other: float, *, in_points: bool) -> tuple[str, Tone]:
    """Less is better for every figure here. The arrow says the direction without the colour."""
    if abs(value - other) <= (0.0005 if in_points else 0.005 * other):
        return "same", "gray"
    if in_points:
        size = f"{abs(value - other) * 100:.1f} pt"
    elif not other:
        size = "from 0"
    else:
        size = f"{short(value / other)}x" if value >= 10 * other else f"{abs(value / other - 1):.0%}"
    return (f"▲ {size}", "orange") if value > other else (f"▼ {size}", "blue")


def _variance(square_dollars: float | None) -> str:
    if square_dollars is None:
        return NOTHING
    amount, unit = (square_dollars, "$²") if square_dollars >= 0.01 else (square_dollars * 100**2, "¢²")
    return f"{short(amount) if amount >= 1 else links.decimal(float(f'{amount:.2g}'))} {unit}"


@st.fragment
@api.errors_shown()
def _breakdowns(query: Query) -> None:
    kinds = {"task": _by_task, "model": _by_model, "tool": _by_tool}
    by = links.choice("by", list(kinds))
    with st.card(f"By {by}") as card:
        with card.header_extras:
            links.switch("by", list(kinds), resets=["breakdown_page"])
        rows = api.get("tasks" if by == "task" else f"charts/{by}s", **query)[f"{by}s"]
        if not rows:
            widgets.quiet(f"These runs used no {by}.")
            return
        paged(
            "breakdown",
            rows,
            kinds[by](rows),
            PAGE_SIZE,
            link=lambda row: "" if by == "tool" else links.changed(**dict.fromkeys(filters.RESETS), **{by: row[by]}),
        )


def _by_task(rows: list[api.Json]) -> Columns:
    most = max(row["cost_usd"]["total"] for row in rows)
    return [
        Column("Task", lambda row: str(row["task"])),
        Column("Spend", lambda row: _bar(_money(row, row["cost_usd"]["total"]), row["cost_usd"]["total"], most), 130),
        _count("Runs", "runs"),
        Column("Steps p50", lambda row: count(row["steps"]["p50"]), 85, numeric=True),
        Column("p95", lambda row: count(row["steps"]["p95"]), 60, numeric=True),
        Column("p99", lambda row: count(row["steps"]["p99"]), 60, numeric=True),
        Column("max", lambda row: count(row["steps"]["max"]), 70, numeric=True),
        Column("Cost p50", lambda row: _money(row, row["cost_usd"]["p50"]), 100, numeric=True),
        Column("p99", lambda row: _money(row, row["cost_usd"]["p99"]), 85, numeric=True),
        _rate("Loop", "loop_rate"),
        _rate("Ceiling", "ceiling_rate"),
        _rate("Escalation", "escalation_rate"),
    ]


def _by_model(rows: list[api.Json]) -> Columns:
    most = max(row["cost_usd"] for row in rows)
    return [
        Column("Model", lambda row: str(row["model"])),
        Column("Spend", lambda row: _bar(_money(row, row["cost_usd"]), row["cost_usd"], most), 130),
        _count("Runs", "runs"),
        _count("Calls", "calls"),
        Column("Failed", lambda row: percent(row["errors"] / max(row["calls"], 1)), 85, numeric=True),
        Column("Tokens", lambda row: short(row["tokens"]), 85, numeric=True),
        Column("Steps a run, p99", lambda row: count(row["p99_steps"]), 130, numeric=True),
        Column("Cost a run, p99", lambda row: _money(row, row["p99_cost_usd"]), 130, numeric=True),
        _rate("Loop", "loop_rate"),
    ]


def _by_tool(rows: list[api.Json]) -> Columns:
    most = max(row["calls"] for row in rows)
    return [
        Column("Tool", lambda row: str(row["tool"])),
        Column("Calls", lambda row: _bar(count(row["calls"]), row["calls"], most), 130),
        _count("Runs", "runs"),
        Column("Failed", lambda row: percent(row["errors"] / max(row["calls"], 1)), 85, numeric=True),
        Column("Mean time", lambda row: duration(row["seconds"] / max(row["calls"], 1)), 100, numeric=True),
        Column("Calls a run, p99", lambda row: count(row["p99_calls"]), 130, numeric=True),
        _count("max", "most_calls"),
        _rate("Loop", "loop_rate"),
    ]


def _money(row: api.Json, usd: float) -> str:
    return marked_money(usd, row["estimated_runs"])


def _bar(text: str, value: float, most: float) -> Cell:
    return Cell(text, bar=value / most if most else 0)


def _count(title: str, field: str) -> Column[api.Json]:
    return Column(title, lambda row: count(row[field]), 85, numeric=True)


def _rate(title: str, field: str) -> Column[api.Json]:
    return Column(title, lambda row: Cell(percent(row[field]), tone=None if row[field] else "gray"), 90, numeric=True)
