"""The list of budgets, the form of one, and the upload of a sheet."""

from zoneinfo import available_timezones

import msgspec
import streamlit as st

from tailstop.core.budgets import BUILT_IN_BUDGETS, Budget
from tailstop.core.format import plural
from tailstop_dashboard import api, ceilings, filters, widgets
from tailstop_dashboard.pages.rules import backtest
from tailstop_dashboard.pages.rules.section import Section, save, scope_fields, scope_of
from tailstop_dashboard.table import Cell, Column, table

SCOPES = ["run", "agent", "tool", "session", "task", "all"]
WINDOWS = ["hour", "day", "month"]
ACTIONS = ["stop", "alert"]
SHEET_COLUMNS = (
    "A CSV file with the columns `Deliverable_ID`, `Expected_LLM_Calls`, `Max_Tokens_Per_Call`, `Cost_Ceiling_USD` "
    "and `Hard_Stop_Flag`."
)
SHEET_ROWS_SHOWN = 50


OTHER_LIMITS = {
    "max_concurrent": "Calls at once",
    "max_output_tokens": "Output tokens a call",
    "expected_steps": "Expected steps",
}


def _limits_text(budget: Budget) -> str:
    limits = [ceilings.amount(name, most) for name, most in budget.ceilings.given().items()]
    limits += [f"{most:,} {label.lower()}" for name, label in OTHER_LIMITS.items() if (most := getattr(budget, name))]
    return ", ".join(limits)


def _then(budget: Budget) -> Cell:
    if not budget.enabled:
        return Cell("off", badge="gray")
    return Cell(budget.then, badge="red" if budget.then == "stop" else "blue")


COLUMNS: list[Column[Budget]] = [
    Column("Name", lambda budget: Cell(budget.name, "built in" if budget in BUILT_IN_BUDGETS else ""), 200),
    Column("At most", _limits_text),
    Column("For each", lambda budget: budget.per + (f", every {budget.every}" if budget.every else ""), 200),
    Column("Then", _then, 90),
    Column(
        "Applies to",
        lambda budget: Cell(scope_of(budget), f"deliverable {budget.deliverable}" if budget.deliverable else ""),
        240,
    ),
]


def show(state: api.Json) -> None:
    section = Section("budgets", Budget, state, BUILT_IN_BUDGETS)
    if section.is_open():
        _editor(section)
        return
    section.show_list(
        COLUMNS, "A budget is checked before each guarded call. A run's own kills it, and a shared one refuses calls."
    )
    with st.card(
        "Upload a sheet",
        caption=SHEET_COLUMNS,
    ):
        _sheet(section)


def _editor(section: Section[Budget]) -> None:
    with st.card("Edit the budget" if section.editing else "New budget", width=980):
        fields = _fields(section, section.opened())
        filled = fields["name"] and any(fields[name] is not None for name in [*ceilings.KINDS, *OTHER_LIMITS])
        if unclear := fields["every"] and not fields["per"]:
            every = f"every {fields['every']}"
            widgets.notice("orange", f"Choose under For each who has this much {every}: `all` is all runs together.")
        budget = section.checked(fields) if filled and not unclear else None
        actions = st.container(horizontal=True, vertical_alignment="center")
    of_one_run = fields["per"] in (None, "run") and not fields["every"]
    testable = budget if of_one_run else None
    text = section.text_with(testable) if testable else None
    with actions:
        report = backtest.button(text, ("budget", fields["name"]), fields["task"]) if of_one_run else None
        section.buttons(budget)
    if report and testable:
        backtest.show(report, ("budget", testable.name))


def _fields(section: Section[Budget], start: api.Json) -> api.Json:
    known = filters.choices()
    fields = section.name_and(start, "then", ACTIONS)
    for column, name in zip(st.columns(len(ceilings.KINDS)), ceilings.KINDS, strict=True):
        with column:
            fields[name] = ceilings.number_input(name, start.get(name), "No limit", **section.kept(name))
    left, middle, right = st.columns(3)
    # `run` is never the default beside `every`, as it would give each run the whole sum.
    per = start.get("per", "run" if "every" in start else None)
    scopes = list(dict.fromkeys([*SCOPES, per or "run", *(label.partition("=")[0] for label in known["labels"])]))
    fields["per"] = left.selectbox(
        "For each",
        scopes,
        scopes.index(per) if per else None,
        placeholder="run, or type a label's name",
        accept_new_options=True,
        help="`all` is one budget for all runs together. A label's name, such as `team`, gives each of its values one.",
        **section.kept("per"),
    )
    every = WINDOWS.index(start["every"]) if "every" in start else None
    fields["every"] = middle.selectbox(
        "Starts again every", WINDOWS, every, placeholder="Never", **section.kept("every")
    )
    zone = start.get("time_zone", "UTC")
    zones = sorted(available_timezones() | {zone}) if fields["every"] else [zone]
    fields["time_zone"] = right.selectbox(
        "Time zone", zones, zones.index(zone), disabled=not fields["every"], **section.kept("zone")
    )
    fields |= scope_fields(section, start, known["tasks"], known["labels"])
    fields |= _rarer_fields(section, start, fields["per"])
    return fields | {"enabled": st.toggle("On", start.get("enabled", True), **section.kept("enabled"))}


def _rarer_fields(section: Section[Budget], start: api.Json, per: str) -> api.Json:
    fields: api.Json = {"agent": None, "tool": None}
    patterns = ["deliverable", *{"agent": ["agent"], "tool": ["agent", "tool"]}.get(per, [])]
    with st.expander("More", expanded=len(patterns) > 1 or any(name in start for name in OTHER_LIMITS)), st.grid(3):
        for name, label in OTHER_LIMITS.items():
            fields[name] = st.number_input(label, 0, value=start.get(name), placeholder="Not set", **section.kept(name))
        known = start.get("warn_at", [])
        shares = ", ".join(map(str, known if isinstance(known, list) else [known]))
        if (typed := section.typed({"warn_at": shares}, "warn_at", "Warn at", "80%, 95%")) != shares:
            fields["warn_at"] = typed.replace(",", " ").split() or None
        for name in patterns:
            fields[name] = section.typed(start, name, f"Only for the {name}", "Any")
    return fields


def _sheet(section: Section[Budget]) -> None:
    # A new version of the file, as after saving the sheet, gets an empty uploader.
    upload = st.file_uploader("Budget sheet", key=f"sheet-{section.state['version']}", label_visibility="collapsed")
    if upload is None:
        return
    read = (
        api.client().request("POST", "budgets/sheet", upload.getvalue(), "text/csv", name=upload.name).json()["budgets"]
    )
    table("sheet", msgspec.convert(read[:SHEET_ROWS_SHOWN], list[Budget]), COLUMNS)
    widgets.quiet(f"{plural(len(read), 'budget')} in the sheet.")
    if replaced := [section.entries[budget["name"]] for budget in read if budget["name"] in section.entries]:
        widgets.notice("orange", f"Saving replaces {plural(len(replaced), 'budget')} of the same name:")
        table("replaced", msgspec.convert(replaced[:SHEET_ROWS_SHOWN], list[Budget]), COLUMNS)
    if st.button("Save these budgets", type="primary", disabled=not read):
        text = api.post("config/edit", {"text": section.state["text"], "section": "budgets", "entries": read})["text"]
        save(text, section.state["version"], f"Saved {plural(len(read), 'budget')}.", "budgets")
