"""The list of rules, and the form of one."""

import glob
import re
from datetime import UTC, datetime, timedelta

import streamlit as st

from tailstop.core.format import NOTHING, plural
from tailstop.core.rules import BUILT_IN_RULES, Rule
from tailstop.core.runs import RunSummary
from tailstop_dashboard import api, filters, links, widgets
from tailstop_dashboard.pages.rules import backtest
from tailstop_dashboard.pages.rules.section import Section, parse_labels, scope_fields, scope_of
from tailstop_dashboard.table import Cell, Column, table
from tailstop_dashboard.widgets import Tone

ACTIONS: dict[str, Tone] = {"kill": "red", "nudge": "orange", "alert": "blue", "pause": "orange"}
FACT_KINDS = {"run": "A run", "loop": "Loops", "window": "A window"}


def show(state: api.Json) -> None:
    section = Section("rules", Rule, state, BUILT_IN_RULES)
    if section.is_open("when", "like"):
        _editor(section)
        return
    silent = api.get("rules/status")["silent"]
    trips = {row["rule"]: row["runs"] for row in api.get("charts/rules", since="7d")["rules"]}
    week_ago = datetime.now(UTC) - timedelta(days=7)
    alerts = [
        alert
        for alert in api.get("alerts")["alerts"]
        if alert["kind"] == "rule"
        and (not alert["resolved_at"] or datetime.fromisoformat(alert["resolved_at"]) > week_ago)
    ]

    def tripped(rule: Rule) -> Cell:
        if own := [alert for alert in alerts if alert["rule"] == rule.name and rule.over]:
            firing = any(not alert["resolved_at"] for alert in own)
            return Cell(plural(len(own), "alert"), "firing now" if firing else "", link="alerts")
        if rule.name not in trips:
            return Cell(NOTHING)
        return Cell(plural(trips[rule.name], "run"), link=links.link("runs", rule=rule.name, since="7d"))

    def when(rule: Rule) -> Cell:
        return Cell(rule.when, silent.get(rule.name) or (f"over {rule.over}" if rule.over else ""))

    section.show_list(
        [
            Column("Name", lambda rule: Cell(rule.name, "built in" if rule in BUILT_IN_RULES else ""), 200),
            Column("When", when, wrap=True),
            Column("Then", lambda rule: Cell(rule.then, badge=ACTIONS[rule.then]), 90),
            Column("Applies to", scope_of, 200),
            Column("Mode", lambda rule: "off" if not rule.enabled else "shadow" if rule.shadow else "live", 90),
            Column("Last 7 days", tripped, 110, numeric=True),
        ],
        "A rule is judged after every step and tool call. Click one to edit or backtest it.",
    )


def _editor(section: Section[Rule]) -> None:
    start = section.opened() or _draft()
    left, right = st.columns([3, 2])
    with left.card("Edit the rule" if section.editing else "New rule"):
        fields = _fields(section, start)
        rule = section.checked(fields) if fields["name"] and fields["when"] else None
        actions = st.container(horizontal=True, vertical_alignment="center")
    with right:
        _facts()
    testable = rule if rule and not rule.over else None
    text = section.text_with(testable) if testable else None
    with actions:
        report = None if fields["over"] else backtest.button(text, ("rule", fields["name"]), fields["task"])
        untested = testable and testable.then == "kill" and testable.enabled and not testable.shadow and not report
        section.buttons(rule, blocked="Backtest a rule that kills before you save it." if untested else "")
    if report and testable:
        backtest.show(report, ("rule", testable.name))


def _draft() -> api.Json:
    """A new rule from a filter, or one for runs like the run `like`."""
    if "like" in st.query_params:
        return _like(api.run(st.query_params["like"]))
    when = st.query_params.get("when", "")
    return {
        "name": "-".join(re.findall(r"\w+", when)[:4]),
        "when": when,
        "task": glob.escape(st.query_params.get("task", "")) or "*",
        "labels": parse_labels(st.query_params.get_all("label")),
    }


def _like(run: RunSummary) -> api.Json:
    """A limit that this run passed: its task's p99 if it can be, else three quarters of its own length."""
    task = api.get("charts/yardstick", id=run.id)
    if task and run.steps > task["p99_steps"]:
        name, when = "too-long", f"steps > {task['p99_steps']}"
    elif task and run.cost_usd > task["p99_cost_usd"]:
        name, when = "too-costly", f"cost_usd > {links.decimal(round(task['p99_cost_usd'], 6))}"
    else:
        fact, made = ("steps", run.steps) if run.steps else ("tool_calls", run.tool_calls)
        name, when = "too-long", f"{fact} > {made * 3 // 4}"
    return {"name": f"{run.task[:100]}-{name}", "when": when, "task": glob.escape(run.task)}


def _fields(section: Section[Rule], start: api.Json) -> api.Json:
    known = filters.choices()
    hint = "A kill refuses the run's next call. A nudge tells the model. An alert goes to the webhooks."
    fields = section.name_and(start, "then", list(ACTIONS), hint)
    box = st.text_area if len(start.get("when", "")) > 80 else st.text_input
    when = box("When", start.get("when", ""), **section.kept("when"), placeholder="steps > 1.5 * p99(steps)")
    fields |= {"when": " ".join(when.split()), "over": None, "per": None, "message": None, "for": None}
    fields |= scope_fields(section, start, known["tasks"], known["labels"])
    if fields["then"] == "nudge":
        fields["message"] = section.typed(start, "message", "What the model is told", "What it is repeating")
    if fields["then"] == "pause":
        fields["for"] = section.typed(start, "for", "Pause for", "30m, or as long as the window")
    if fields["then"] in ("alert", "pause"):
        with st.grid(2):
            fields["over"] = section.typed(start, "over", "Over a window of", "15m, or empty for one run")
            if fields["over"]:
                fields["per"] = section.typed(start, "per", "For each", "task, all, or a label's name")
    if webhooks := [webhook["name"] for webhook in section.state["config"].get("webhooks", [])]:
        named = start.get("notify")
        chosen = st.multiselect(
            "Notify",
            webhooks,
            named,
            **section.kept("notify"),
            placeholder="Nobody" if named == [] else "Every webhook",
        )
        fields["notify"] = chosen or ([] if named == [] else None)
    with st.container(horizontal=True, gap="medium"):
        fields["enabled"] = st.toggle("On", start.get("enabled", True), **section.kept("enabled"))
        fields["shadow"] = st.toggle(
            "Shadow: only record what it would do", start.get("shadow", False), **section.kept("shadow")
        )
    return fields


@st.fragment
@api.errors_shown()
def _facts() -> None:
    with st.card("Facts") as card:
        kind = card.header_extras.segmented_control(
            "Facts of",
            FACT_KINDS,
            default="run",
            required=True,
            format_func=FACT_KINDS.__getitem__,
            label_visibility="collapsed",
        )
        with st.container(height=300, border=True):
            columns: list[Column[api.Json]] = [
                Column("Name", lambda fact: f"`{fact['name']}`", 150, code=True),
                Column("Meaning", lambda fact: str(fact["meaning"]), wrap=True, code=True),
            ]
            table("facts", [fact for fact in api.get("facts")["facts"] if fact["kind"] == kind], columns)
        widgets.quiet(
            "Use arithmetic, comparisons, `and`, `or` and `not`. `p99(steps)` comes from the task's recent runs."
        )
