"""Rules and ceilings learned from the stored runs."""

import streamlit as st

from tailstop.core.format import NOTHING, count, money, percent, plural
from tailstop_dashboard import api, widgets
from tailstop_dashboard.pages.rules import backtest
from tailstop_dashboard.pages.rules.section import save
from tailstop_dashboard.pages.rules.yaml_editor import changes
from tailstop_dashboard.table import Column, paged
from tailstop_dashboard.widgets import Figure

FALSE_KILL_RATES = [0.001, 0.005, 0.01, 0.02, 0.05]


def show(state: api.Json) -> None:
    caption = (
        "Learns each task's ceilings and loop thresholds, and scores them on runs that they were not learned from."
    )
    with st.card("Suggestions", caption=caption):
        with st.container(horizontal=True, vertical_alignment="center"):
            rate = st.selectbox(
                "False kills",
                FALSE_KILL_RATES,
                2,
                lambda rate: f"Kill at most {rate * 100:g}% of good runs",
                width=280,
                label_visibility="collapsed",
            )
            since = backtest.period()
            question = (state["version"], rate, since)
            if st.button("Suggest", type="primary", icon=":material/lightbulb:"):
                with st.spinner("Learning"):
                    st.session_state["suggested"] = (
                        question,
                        api.post("rules/suggest", {"false_kills": rate}, since=since),
                    )
        asked, suggestion = st.session_state.get("suggested", (None, None))
        if asked == question:
            _scores(suggestion)
            _apply(suggestion, state)


def _scores(suggestion: api.Json) -> None:
    score = suggestion["overall"]
    widgets.tiles(
        [
            Figure(
                "Learned from",
                plural(score["runs"], "run"),
                f"{count(score['successes'])} successful, {count(score['assumed_successes'])} of them with no outcome",
            ),
            Figure(
                "Good runs killed",
                percent(score["false_kill_rate"]),
                f"{plural(score['false_kills'], 'run')}; the present rules kill {count(score['false_kills_now'])}",
            ),
            Figure(
                "Failed runs' spend saved",
                percent(score["saved_share"]),
                f"{money(score['saved_usd'])}; the present rules save {percent(score['saved_share_now'])}",
            ),
        ]
    )
    columns: list[Column[api.Json]] = [
        Column("Task", lambda row: str(row["task"]), 190),
        Column("Ceilings", lambda row: row["ceilings"] or NOTHING, 190),
        Column("Kill when", lambda row: row["rule"] or NOTHING, wrap=True),
        Column("Runs", lambda row: count(row["score"]["runs"]), 80, numeric=True),
        Column("Good runs killed", lambda row: count(row["score"]["false_kills"]), 135, numeric=True),
        Column("Saved", lambda row: percent(row["score"]["saved_share"]), 80, numeric=True),
    ]
    if suggestion["tasks"]:
        paged("tasks", suggestion["tasks"], columns, 15)
    for note in suggestion["notes"]:
        widgets.quiet(note)


def _apply(suggestion: api.Json, state: api.Json) -> None:
    if not suggestion["rules"] and not suggestion["budgets"]:
        return
    with st.expander("The change to the file"):
        st.code(changes(state["text"], suggestion["text"]), language="diff", wrap_lines=True)
    with st.container(horizontal=True):
        if st.button(
            "Save in shadow",
            help="The rules only record what they would do, and the budgets stop nothing and notify nobody.",
        ):
            text = suggestion["text"]  # as in the preview, which drops the earlier suggestions
            for section, harmless in ("rules", {"shadow": True}), ("budgets", {"then": "alert", "notify": []}):
                entries = [entry | harmless for entry in suggestion[section]]
                text = api.post("config/edit", {"text": text, "section": section, "entries": entries})["text"]
            save(text, state["version"], "Saved the suggestions in shadow.", "rules")
        if st.button("Save and enforce"):
            save(suggestion["text"], state["version"], "Saved the suggestions.", "rules")
