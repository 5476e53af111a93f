"""The Spend page: why did the bill change, where did the money go, and what was wasted?"""

from datetime import UTC, datetime
from typing import Any

import altair as alt
import polars as pl
import streamlit as st

from tailstop.core.format import count, marked_money, money, percent, plural
from tailstop_dashboard import api, clock, filters, links, live, widgets
from tailstop_dashboard.charts import spend as charts
from tailstop_dashboard.charts.style import GRAY
from tailstop_dashboard.links import Query
from tailstop_dashboard.pages import spend_change
from tailstop_dashboard.table import Cell, Column, paged, table

REFRESH_SECONDS = 30
PAGE_SIZE = 10
SHOWN_ROWS = 500  # of the table by month; its CSV has all
NONE, OTHERS = "(none)", "(all others)"
ICICLE = {"kind": pl.String, "tool": pl.String, "usd": pl.Float64, "link": pl.String}


def show() -> None:
    if filters.store_is_empty():
        return
    with filters.bar() as query:
        labels = filters.choices()["labels"]
        versus = filters.one_of("versus", "Compare with", labels, "The period before", typed="label")
    _figures(query, versus)


@live.every(REFRESH_SECONDS)
def _figures(query: Query, versus: str | None) -> None:
    spend, found = api.get("spend", **query), spend_change.explained(query, versus)
    if not (spend["runs"] or found):
        filters.nothing_matches()
        return
    _heading(spend, found, versus)
    with st.card("Why it changed"):
        if found:
            spend_change.causes_table(found, query, versus)
        elif query["since"] or versus:
            widgets.quiet(f"There are no other runs in `{versus}`." if versus else "The period before has no runs.")
        else:
            widgets.quiet("Choose a period, or a label to compare with.")
    if spend["cost_usd"]:
        left, right = st.columns([3, 2])
        with left:
            _over_time(query)
        with right.card("Where it went"):
            parts = pl.DataFrame([part | {"link": _runs(query)} for part in spend["parts"]], ICICLE)
            _linked("parts", charts.icicle(parts), "The cost by what put the tokens there")
        _waste(spend["waste"], query)
    _statement(query)
    for note in _notes(spend, found):
        widgets.quiet(note)


def _heading(spend: api.Json, found: api.Json | None, versus: str | None) -> None:
    usd, runs = (found["after_usd"], found["after_runs"]) if found else (spend["cost_usd"], spend["runs"])
    title = f"Spent {marked_money(usd, spend['estimated_runs'])}"
    note = f"{plural(runs, 'run')}."
    if spend["cache_rate"] is not None:
        note += f" {percent(spend['cache_rate'])} of the input was read from the cache."
    if spend["estimated_runs"]:
        note += f" ~ The cost of {plural(spend['estimated_runs'], 'run')} is partly an estimate."
    widgets.heading(f"{title}, {spend_change.change_of(found, versus)}" if found else title, note)


def _notes(spend: api.Json, found: api.Json | None) -> list[str]:
    """Both answers count the runs that lack a thing. Of two such sentences, the one for this period is kept."""
    notes = [*(found["not_known"] if found else []), *spend["not_known"]]
    return list({note[:12]: note for note in notes}.values())


def _runs(query: Query, **changes: Any) -> str:
    return links.link("runs", filters.shared(query) | changes, order="-cost_usd")


def _groupings() -> list[str]:
    names = dict.fromkeys(label.partition("=")[0] for label in filters.choices()["labels"])
    return ["task", "model", *(f"label:{name}" for name in names)]


def _title(by: str) -> str:
    return by.removeprefix("label:") if by.startswith("label:") else by.capitalize()


def _within(query: Query, by: str, group: str | None) -> Query:
    """No filter chooses the runs that have no group, so those lead to all."""
    if not group:
        return query
    if by.startswith("label:"):
        return query | {"label": [*query["label"], f"{by.removeprefix('label:')}={group}"]}
    return query | {by: group}


class _Period:
    """The query's period. Only the collector can read every form that its ends may have."""

    def __init__(self, query: Query) -> None:
        before = {end: api.get("charts/period-before", since=query[end]) for end in ("since", "until") if query[end]}
        self.ends = {end: datetime.fromisoformat(period["until"]) for end, period in before.items()}

    def during(self, start: datetime, end: datetime) -> Query:
        since, until = max(start, self.ends.get("since", start)), min(end, self.ends.get("until", end))
        return {"since": since.isoformat(), "until": until.isoformat()}


def _linked(key: str, chart: alt.LayerChart, description: str) -> None:
    clicked = st.altair_chart(chart, key=key, on_select="rerun", width="stretch", alt=description)
    if points := clicked["selection"].get("click"):
        links.follow(points[0]["link"])


def _over_time(query: Query) -> None:
    by = st.query_params.get("stack") or "task"
    with st.card("Over time") as card:
        card.header_extras.selectbox(
            "Stack by",
            dict.fromkeys([*_groupings(), by]),
            format_func=_title,
            label_visibility="collapsed",
            width=160,
            **links.bound("stack", by, resets=()),
        )
        found = api.get("spend/over-time", by=by, **query)
        period, rows = _Period(query), []
        for stack in found["stacks"]:
            start, end, group = (
                datetime.fromisoformat(stack["start"]),
                datetime.fromisoformat(stack["end"]),
                stack["group"],
            )
            rows.append(
                {
                    "low": start.timestamp() * 1000,
                    "high": end.timestamp() * 1000,
                    "when": clock.moment(start),
                    "group": OTHERS if group is None else group or NONE,
                    "usd": stack["usd"],
                    "link": _runs(_within(query, by, group), **period.during(start, end)),
                }
            )
        if rows:
            colours = dict(zip((group or NONE for group in found["groups"]), charts.GROUP_COLOURS, strict=False))
            colours |= {OTHERS: GRAY} if any(row["group"] == OTHERS for row in rows) else {}
            _linked("over-time", charts.over_time(pl.DataFrame(rows), colours), "Spend over time, stacked")


def _waste(waste: list[api.Json], query: Query) -> None:
    with st.card("What was wasted", help="Money that a change would probably have saved. The kinds can overlap."):
        if not waste:
            widgets.quiet("No waste was found.")
            return
        most = waste[0]["usd"] or 1
        columns: list[Column[api.Json]] = [
            Column("Cost", lambda row: Cell(money(row["usd"]), bar=row["usd"] / most, tone="orange"), 170, True),
            Column("Kind", lambda row: Cell(row["kind"].replace("_", " ").capitalize(), f"most in {row['task']}"), 190),
            Column("Runs", lambda row: count(row["runs"]), width=80, numeric=True),
            Column("What to do", lambda row: row["advice"], wrap=True, code=True),
        ]
        table("waste", waste, columns, link=lambda row: _runs(query, waste=row["kind"]))
        if policies := [row for row in waste if row["yaml"]]:
            with st.expander("Policies that would help"):
                for row in policies:
                    st.code(f"# For {row['kind']}\n{row['yaml']}", language="yaml")


def _statement(query: Query) -> None:
    by = list(dict.fromkeys(st.query_params.get_all("by"))) or ["task"]
    with st.card("By month", help="Months are in UTC. Only runs in the chosen period count."):
        with st.container(horizontal=True, vertical_alignment="bottom"):
            options = dict.fromkeys([*_groupings(), *by])
            binding = links.bound("by", by, resets=("months_page",))
            st.multiselect("Group by", options, format_func=_title, select_all=False, **binding)
            client = api.client()
            st.download_button(
                "Download CSV",
                lambda: client.request("GET", "spend/statement", by=by, format="csv", **query).data,
                "spend.csv",
                "text/csv",
                on_click="ignore",
                icon=":material/download:",
            )
        answer, period = api.get("spend/statement", by=by, limit=SHOWN_ROWS, **query), _Period(query)
        rows = [dict(zip(answer["columns"], row, strict=True)) for row in answer["rows"]]

        def link(row: api.Json) -> str:
            year, month = map(int, row["month"].split("-"))
            start, end = (
                datetime(year, month, 1, tzinfo=UTC),
                datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC),
            )
            chosen = query
            for name in by:
                chosen = _within(chosen, name, row[name])
            return _runs(chosen, **period.during(start, end))

        def group(name: str) -> Column[api.Json]:
            return Column(_title(name), lambda row: row[name] or NONE)

        columns: list[Column[api.Json]] = [
            Column("Month", lambda row: row["month"], width=110),
            *map(group, by),
            Column("Runs", lambda row: count(row["runs"]), width=100, numeric=True),
            Column("Cost", lambda row: marked_money(row["cost_usd"], row["estimated_runs"]), width=120, numeric=True),
        ]
        if rows:
            paged("months", rows, columns, PAGE_SIZE, link=link)
        if len(rows) == SHOWN_ROWS:
            widgets.quiet(f"These are the first {SHOWN_ROWS} rows. The CSV has all.")
