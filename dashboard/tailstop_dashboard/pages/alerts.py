"""What fired, what waits for a person, how full the budgets are, and what the webhooks were told."""

from datetime import datetime
from urllib.parse import quote

import streamlit as st

from tailstop.core.format import count, percent
from tailstop.core.runs import RunSummary
from tailstop_dashboard import api, ceilings, clock, controls, links, live, widgets
from tailstop_dashboard import run_columns as columns
from tailstop_dashboard.table import Cell, Column, paged, table
from tailstop_dashboard.widgets import Tone

REFRESH_SECONDS = 5
ROWS = 8
TRIPS_SINCE = "24h"
DELIVERY_TONES: dict[str, Tone] = {"delivered": "green", "pending": "orange", "failed": "red"}
Columns = list[Column[api.Json]]


def show() -> None:
    if run_id := st.session_state.pop("to_resume", None):
        controls.resume(api.run(run_id))
    _live()


@live.every(REFRESH_SECONDS)
def _live() -> None:
    with st.container():
        controls.approvals()
    left, right = st.columns([3, 2])
    with left.card("Alerts"):
        _alerts()
    with right.card("Rules that tripped in the last 24 hours"):
        _trips()
    _waiting()
    with st.card("Shared budgets"):
        _budgets()
    _deliveries()


def _alerts() -> None:
    def state(alert: api.Json) -> Cell:
        note = "in shadow" if alert["shadow"] else ""
        return Cell("resolved", note, badge="gray") if alert["resolved_at"] else Cell("firing", note, badge="red")

    def fired(alert: api.Json) -> Cell:
        return Cell(_ago(alert["fired_at"]), f"until {_ago(alert['resolved_at'])}" if alert["resolved_at"] else "")

    shown: Columns = [
        Column("State", state, 90),
        Column("Rule", lambda alert: Cell(alert["rule"], alert["group"]), 150),
        Column("Why", lambda alert: str(alert["reason"]), wrap=True, code=True),
        Column("Fired", fired, 135, numeric=True),
    ]
    if alerts := api.get("alerts")["alerts"]:
        paged("alerts", alerts, shown, ROWS)
    else:
        widgets.quiet("None has fired. A rule over a window of time, or a shared budget, fires here.")


def _trips() -> None:
    shown: Columns = [
        Column("Rule", lambda row: str(row["rule"])),
        Column("Runs", lambda row: count(row["runs"]), 55, numeric=True),
        Column("Killed", lambda row: count(row["killed"]), 55, numeric=True),
        Column("Latest", lambda row: _ago(row["latest"]), 90, numeric=True),
    ]
    if trips := api.get("charts/rules", since=TRIPS_SINCE)["rules"]:
        paged("trips", trips, shown, ROWS, link=lambda row: links.link("runs", rule=row["rule"], since=TRIPS_SINCE))
    else:
        widgets.quiet("No rule or ceiling tripped on a run.")


def _waiting() -> None:
    listed = {"status": "killed", "order": "-updated_at"}
    total, runs = api.runs(**listed, limit=5)
    with st.card("Waiting for a person", caption="A killed run stays killed until someone resumes it.") as card:
        if not runs:
            widgets.quiet("Nothing is waiting.")
            return
        with card.header_extras:
            links.button(f"See all {total:,}", links.link("runs", listed))
        resume: Column[RunSummary] = Column("", lambda run: Cell("Resume", action=run.id), 95)
        shown = [columns.RUN, columns.STATUS, columns.STORY, columns.STEPS, columns.COST, columns.STARTED, resume]
        if run_id := table("waiting", runs, shown, link=lambda run: columns.link_to(run.id, listed, runs.index(run))):
            st.session_state["to_resume"] = run_id
            st.rerun()


def _budgets() -> None:
    def gone(use: api.Json) -> Cell:
        return Cell(percent(use["used"]), bar=use["used"], tone="orange" if use["used"] >= 0.8 else "blue")

    def spent(use: api.Json) -> str:
        amounts = {name: use["cost_usd" if name == "max_usd" else name.removeprefix("max_")] for name in ceilings.KINDS}
        return ", ".join(map(str, ceilings.uses(amounts, use["ceilings"])))

    shown: Columns = [
        Column("Budget", lambda use: str(use["budget"]), 190),
        Column("For", lambda use: f"{use['per']} {use['value']}", 190),
        Column("Gone", gone, 160),
        Column("Spent", spent),
        Column("When full", lambda use: "refuses calls" if use["stops"] else "alerts", 120),
        Column("Starts again", lambda use: _ago(use["resets_at"]) or "never", 115, numeric=True),
    ]
    if uses := api.get("budgets")["budgets"]:
        paged("budgets", uses, shown, ROWS, link=lambda use: links.link("rules", tab="budgets", edit=use["budget"]))
    else:
        widgets.quiet("Nothing has been charged to a budget that runs share, such as a team's daily one.")


def _deliveries() -> None:
    def state(delivery: api.Json) -> Cell:
        again = f"next try {clock.moment(datetime.fromisoformat(at))}" if (at := delivery["next_attempt_at"]) else ""
        return Cell(delivery["state"], badge=DELIVERY_TONES.get(delivery["state"], "gray"), hint=again)

    shown: Columns = [
        Column("State", state, 100),
        Column("Event", lambda row: str(row["type"]), 150),
        Column("Webhook", lambda row: str(row["webhook"]), 150),
        Column(
            "Run",
            lambda row: Cell(row["run_id"] or "", link=(row["run_id"] and columns.link_to(row["run_id"])) or ""),
            200,
        ),
        Column("Answer", lambda row: str(row["error"] or row["status"] or ""), wrap=True),
        Column("Tries", lambda row: count(row["attempts"]), 60, numeric=True),
        Column("Made", lambda row: _ago(row["created_at"]), 115, numeric=True),
        Column("", lambda row: Cell("Cancel", action=f"{row['id']}/cancel") if row["state"] == "pending" else "", 90),
        Column(
            "", lambda row: Cell("Resend" if row["state"] == "delivered" else "Retry", action=f"{row['id']}/retry"), 90
        ),
    ]
    names = [webhook["name"] for webhook in api.get("config")["config"].get("webhooks", [])]
    with st.card("Webhook deliveries") as card:
        with card.header_extras:
            if not names:
                links.button("Add a webhook", links.link("rules", tab="webhooks", new=1), ":material/add:")
            elif name := st.menu_button("Send a test", names, format_func=widgets.literal):
                api.post(f"webhooks/{quote(name, safe='')}/test")
        deliveries = api.get("deliveries", limit=200)["deliveries"]
        if not deliveries:
            widgets.quiet(
                "Nothing has been sent yet." if names else "There is no webhook, so nobody is told of a kill."
            )
        elif action := paged("deliveries", deliveries, shown, ROWS):
            api.post(f"deliveries/{quote(action)}")
            st.toast("It will not be sent." if action.endswith("/cancel") else "It will be sent again now.")


def _ago(time: str | None) -> str:
    return clock.ago(datetime.fromisoformat(time)) if time else ""
