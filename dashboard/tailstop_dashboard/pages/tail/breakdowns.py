"""The tables by task, model and tool."""

import streamlit as st

from tailstop.core.format import count, duration, money, percent, short
from tailstop_dashboard import api, blocks, filters, links
from tailstop_dashboard.links import Query
from tailstop_dashboard.table import Cell, Column, paged

PAGE_SIZE = 10
Columns = list[Column[api.Json]]


@st.fragment
@api.errors_shown()
def show(query: Query) -> None:
    kinds = {"task": _by_task, "model": _by_model, "tool": _by_tool}
    by = links.choice("by", list(kinds))
    with st.card(f"By {by}") as card:
        with card.header_extras:
            links.switch("by", list(kinds), resets=["breakdown_page"])
        rows = api.get("tasks" if by == "task" else f"charts/{by}s", **query)[f"{by}s"]
        if not rows:
            blocks.quiet(f"These runs used no {by}.")
            return
        paged(
            "breakdown",
            rows,
            kinds[by](rows),
            PAGE_SIZE,
            link=lambda row: "" if by == "tool" else links.link(".", filters.shared(query), **{by: row[by]}),
        )


def _by_task(rows: list[api.Json]) -> Columns:
    most = max(row["cost_usd"]["total"] for row in rows)
    return [
        Column("Task", lambda row: str(row["task"])),
        Column("Spend", lambda row: _bar(money(row["cost_usd"]["total"]), row["cost_usd"]["total"], most), 130),
        _count("Runs", "runs"),
        Column("Steps p50", lambda row: count(row["steps"]["p50"]), 85, numeric=True),
        Column("p95", lambda row: count(row["steps"]["p95"]), 60, numeric=True),
        Column("p99", lambda row: count(row["steps"]["p99"]), 60, numeric=True),
        Column("max", lambda row: count(row["steps"]["max"]), 70, numeric=True),
        Column("Cost p50", lambda row: money(row["cost_usd"]["p50"]), 100, numeric=True),
        Column("p99", lambda row: money(row["cost_usd"]["p99"]), 85, numeric=True),
        _rate("Loop", "loop_rate"),
        _rate("Ceiling", "ceiling_rate"),
        _rate("Escalation", "escalation_rate"),
    ]


def _by_model(rows: list[api.Json]) -> Columns:
    most = max(row["cost_usd"] for row in rows)
    return [
        Column("Model", lambda row: str(row["model"])),
        Column("Spend", lambda row: _bar(money(row["cost_usd"]), row["cost_usd"], most), 130),
        _count("Runs", "runs"),
        _count("Calls", "calls"),
        Column("Failed", lambda row: percent(row["errors"] / max(row["calls"], 1)), 85, numeric=True),
        Column("Tokens", lambda row: short(row["tokens"]), 85, numeric=True),
        Column("Steps a run, p99", lambda row: count(row["p99_steps"]), 130, numeric=True),
        Column("Cost a run, p99", lambda row: money(row["p99_cost_usd"]), 130, numeric=True),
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


def _bar(text: str, value: float, most: float) -> Cell:
    return Cell(text, bar=value / most if most else 0)


def _count(title: str, field: str) -> Column[api.Json]:
    return Column(title, lambda row: count(row[field]), 85, numeric=True)


def _rate(title: str, field: str) -> Column[api.Json]:
    return Column(title, lambda row: Cell(percent(row[field]), tone=None if row[field] else "gray"), 90, numeric=True)
