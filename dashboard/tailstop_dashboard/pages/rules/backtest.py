"""What a draft would have done to the stored runs."""

import glob

import streamlit as st

from tailstop.core.format import count, marked_money, money, percent, plural, short
from tailstop_dashboard import api, filters, run_columns, widgets
from tailstop_dashboard.period import ALL_TIME, NAMES
from tailstop_dashboard.table import Cell, Column, paged
from tailstop_dashboard.widgets import Figure

ROWS = 8
DONE = {"kill": "killed", "nudge": "nudged", "alert": "alerted on"}
Columns = list[Column[api.Json]]
Named = tuple[str, str]  # "rule" or "budget", and its name


def period() -> str | None:
    """Which runs to replay, as the API's `since`."""
    options = ["24h", "7d", "30d", ALL_TIME]
    default = options.index("7d" if filters.recent_period() != ALL_TIME else ALL_TIME)
    since = st.selectbox(
        "Runs to replay",
        options,
        default,
        NAMES.__getitem__,
        width=150,
        label_visibility="collapsed",
        key="replayed",
        persist_state="session",
    )
    return None if since == ALL_TIME else since


def button(text: str | None, named: Named | None = None, task: str = "*") -> api.Json | None:
    """The report on this very text, once it has been asked for. `named` is the rule or budget to report on."""
    runs = {"since": period(), "task": None if glob.has_magic(task) else task}
    question = (text, named, runs)
    asked, report = st.session_state.get("backtest", (None, None))
    if (
        st.button("Backtest", icon=":material/history:", type="secondary" if asked == question else "primary")
        and text is not None
    ):
        with st.spinner("Replaying"):
            st.session_state["backtest"] = (
                question,
                api.post(
                    "rules/backtest", {"text": text, "kind": named and named[0], "name": named and named[1]}, **runs
                ),
            )
        st.rerun()
    return report if asked == question else None


def show(report: api.Json, named: Named | None = None) -> None:
    entry = next((entry for entry in report["entries"] if (entry["kind"], entry["name"]) == named), None)
    replayed = f"Replayed {plural(report['runs'], 'run')} and {plural(report['steps'], 'step')}."
    if entry:
        replayed += f" Those are the runs that this {entry['kind']} applies to."
    if assumed := report["assumed_successes"]:
        replayed += f" {count(assumed)} finished with no outcome, and count as successes."
    with st.card("Backtest", caption=replayed):
        if entry and entry["note"]:
            widgets.notice("orange", widgets.sentence(entry["note"]))
        _figures(report, entry)
        if not entry:
            _entries(report["entries"])
        if report["hits"]:
            _hits(report, named=not entry)


def _figures(report: api.Json, entry: api.Json | None) -> None:
    effect, action = (entry["alone"], entry["action"]) if entry else (report["killed"], "kill")
    runs, successes, estimated = effect["runs"], effect["successes"], report["estimated_runs"]
    tiles = [
        Figure(
            f"Would have {DONE[action]}",
            plural(runs, "run"),
            f"{percent(runs / max(report['runs'], 1))} of those replayed",
        ),
        Figure(
            "Of which had succeeded",
            count(successes),
            f"{percent(successes / max(report['successes'], 1))} of {plural(report['successes'], 'successful run')}",
            "red" if successes else "gray",
        ),
    ]
    if action == "kill":
        note = f"of {marked_money(report['cost_usd'], estimated)} · {short(effect['saved_tokens'])} tokens"
        tiles.append(
            Figure(
                "Dollars saved",
                marked_money(effect["saved_usd"], estimated),
                note,
                hint="What runs that did not succeed spent after the kill.",
            )
        )
    if entry and action == "kill":
        added = entry["added"]
        note = f"{plural(added['runs'], 'more run')}, {count(added['successes'])} successful"
        tiles.append(Figure("Beyond the other rules", marked_money(added["saved_usd"], estimated), note))
    widgets.tiles(tiles)


def _entries(entries: list[api.Json]) -> None:
    columns: Columns = [
        Column("Each by itself", lambda entry: Cell(entry["name"], entry["note"] or ""), wrap=True),
        Column("Then", lambda entry: Cell(entry["action"], "in shadow" if entry["shadow"] else ""), 100),
        Column("Runs", lambda entry: count(entry["alone"]["runs"]), 90, numeric=True),
        Column("Had succeeded", lambda entry: count(entry["alone"]["successes"]), 130, numeric=True),
        Column("Spent after", lambda entry: money(entry["alone"]["saved_usd"]), 110, numeric=True),
    ]
    paged("entries", entries, columns, ROWS)


def _hits(report: api.Json, *, named: bool) -> None:
    def outcome(hit: api.Json) -> Cell:
        return Cell(
            hit["outcome"] or ("finished" if hit["success"] else "unfinished"),
            badge="red" if hit["success"] else "gray",
        )

    columns: Columns = [
        Column("Run", lambda hit: Cell(hit["task"], hit["id"]), 190),
        Column("Outcome", outcome, 110),
        Column("Why", lambda hit: Cell(hit["reason"], hit["rule"] if named else ""), wrap=True, code=True),
        Column("At step", lambda hit: f"{hit['step']:,} of {hit['steps']:,}", 110, numeric=True),
        Column("Cost", lambda hit: money(hit["cost_usd"]), 90, numeric=True),
        Column("Spent after", lambda hit: money(hit["after_usd"]), 110, numeric=True),
    ]
    paged(
        "hits", report["hits"], columns, ROWS, link=lambda hit: run_columns.link_to(hit["id"], step=hit["step"] or None)
    )
    if report["hits_total"] > len(report["hits"]):
        widgets.quiet(f"These are {len(report['hits']):,} of {report['hits_total']:,}.")
