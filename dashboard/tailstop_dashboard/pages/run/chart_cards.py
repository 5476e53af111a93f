"""The Run page's charts, each in a card."""

import altair as alt
import polars as pl
import streamlit as st

from tailstop.core.format import money, short
from tailstop.core.runs import RunSummary
from tailstop.core.transcript import flag_name
from tailstop_dashboard import api, ceilings, links, widgets
from tailstop_dashboard.charts import run as charts

FARTHEST_LIMIT = 4  # a line more than this many times above the run would flatten it
UNFILTERED = ("page", "span", "search", "agent", "versus")  # dropped on the way to a step


def strip(run: RunSummary, drawn: api.Json) -> None:
    cells = pl.DataFrame(drawn["strip"])
    binned = any(cell["first"] < cell["last"] for cell in drawn["strip"])
    hint = "A colour is one call with one result, and a cross a failure. Click to "
    hint += "zoom in." if binned else "open a step."
    with st.card("Calls by step") as card:
        card.header_extras.caption(hint, width="content")
        if "first" in st.query_params:
            card.header_extras.button("Whole run", on_click=links.change, kwargs={"first": None, "last": None})
        chart = charts.strip(cells, _marks(run), drawn["first"], drawn["last"])
        _clickable(f"strip-{run.id}-{drawn['first']}", chart, "The calls of each step, by tool")


def growth(run: RunSummary, series: list[api.Json], used: list[ceilings.CeilingUse], task: api.Json) -> None:
    if not run.steps:
        return
    points = pl.DataFrame(series)
    ceiling = next((use.most for use in used if use.ceiling == "max_usd"), None)
    panels = [
        ("Cost so far", "cost_usd", money, {"task p99": task.get("p99_cost_usd"), "ceiling": ceiling}),
        ("Context size, in tokens", "context_tokens", short, {"task p99": task.get("p99_context_tokens")}),
    ]
    for column, (title, field, word, known) in zip(st.columns(2), panels, strict=True):
        reach = FARTHEST_LIMIT * max(point[field] for point in series)
        limits = {name: value for name, value in known.items() if value}
        notes = [f"{name} {word(value)} is far above" for name, value in limits.items() if value > reach]
        if field == "cost_usd" and run.cost_estimated:
            notes.append("▲ estimated")
        with column.card(title) as card:
            if notes:
                card.header_extras.caption(" · ".join(notes).replace("$", r"\$"), width="content")
            near = {name: value for name, value in limits.items() if value <= reach}
            st.altair_chart(charts.growth(points, field, near, _marks(run)), width="stretch", alt=title)


def structure(run: RunSummary, drawn: api.Json) -> None:
    left, right = st.columns(2)
    with left.card("Waterfall by agent"):
        _clickable(
            f"waterfall-{run.id}", charts.waterfall(pl.DataFrame(drawn["waterfall"])), "Calls over time, by agent"
        )
    kinds = [kind for kind in ("agents", "states", "tools") if drawn["moves"][kind]]
    kind = links.choice("moves", kinds or ["tools"])
    with right.card(f"Moves between {kind}") as card:
        if len(kinds) > 1:
            with card.header_extras:
                links.switch("moves", kinds)
        if kinds:
            st.altair_chart(
                charts.move_graph(pl.DataFrame(drawn["moves"][kind])), width="stretch", alt=f"Moves between {kind}"
            )
        else:
            widgets.quiet("No agent of this run made more than one tool call.")


def _marks(run: RunSummary) -> pl.DataFrame:
    rows = [(flag.step, flag_name(run, flag), flag.rule) for flag in run.flags]
    if run.kill:
        rows.append((run.kill.step, "killed" if run.kill.enforced else "kill requested", run.kill.rule))
    return pl.DataFrame(rows, schema={"step": pl.Int64, "label": pl.String, "rule": pl.String}, orient="row")


def _clickable(key: str, chart: alt.LayerChart, description: str) -> None:
    """A click opens the step, and zooms in on a bin of several."""

    # A new key drops the chart's selection, or a second click on the same cell would change nothing.
    clicks = st.session_state.get("chart_clicks", 0)
    key = f"{key}-{clicks}"

    def open_step() -> None:
        for point in st.session_state[key].selection.get("click") or []:
            step = point.get("step") or point["first"]
            view = {"step": step, **dict.fromkeys(UNFILTERED)}
            if point.get("last", step) > step:
                margin = max(0, 20 - (point["last"] - step) // 2)
                view |= {"first": max(1, step - margin), "last": point["last"] + margin}
            links.change(**view)
        st.session_state["chart_clicks"] = clicks + 1

    st.altair_chart(chart, key=key, on_select=open_step, width="stretch", alt=description)
