"""The run's charts."""

import altair as alt
import polars as pl
import streamlit as st

from tailstop.core.format import money, short
from tailstop.core.runs import Run
from tailstop_dashboard import api, blocks, decisions, links
from tailstop_dashboard.charts import moves
from tailstop_dashboard.charts import steps as charts
from tailstop_dashboard.charts.waterfall import waterfall
from tailstop_dashboard.pages.run.story import flag_name

FARTHEST_LIMIT = 4  # a line more than this many times above the run would flatten it


def strip(run: Run, drawn: api.Json) -> None:
    cells = pl.DataFrame(drawn["strip"])
    binned = any(cell["first"] < cell["last"] for cell in drawn["strip"])
    hint = "A colour is one call with one result, and a cross a failure. Click to "
    hint += "zoom in." if binned else "open a step."
    with st.card("Calls by step") as card:
        card.header_extras.caption(hint, width="content")
        if "first" in st.query_params:
            card.header_extras.button("Whole run", on_click=links.change, kwargs={"first": None, "last": None})
        chart = charts.strip(cells, marks(run), drawn["first"], drawn["last"], links.number("step", 0))
        _clickable(f"strip-{run.id}-{drawn['first']}", chart, "The calls of each step, by tool")


def growth(run: Run, series: list[api.Json], used: list[decisions.Use], task: api.Json) -> None:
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
        notes += ["▲ estimated"] * (field == "cost_usd" and run.cost_estimated)
        with column.card(title) as card:
            if notes:
                card.header_extras.caption(" · ".join(notes).replace("$", r"\$"), width="content")
            near = {name: value for name, value in limits.items() if value <= reach}
            st.altair_chart(charts.growth(points, field, near, marks(run)), width="stretch", alt=title)


def structure(run: Run, drawn: api.Json) -> None:
    left, right = st.columns(2)
    with left.card("Waterfall by agent"):
        _clickable(f"waterfall-{run.id}", waterfall(pl.DataFrame(drawn["waterfall"])), "Calls over time, by agent")
    kinds = [kind for kind in ("agents", "states", "tools") if drawn["moves"][kind]]
    kind = links.choice("moves", kinds or ["tools"])
    with right.card(f"Moves between {kind}") as card:
        if len(kinds) > 1:
            with card.header_extras:
                links.switch("moves", kinds)
        if kinds:
            st.altair_chart(
                moves.graph(pl.DataFrame(drawn["moves"][kind])), width="stretch", alt=f"Moves between {kind}"
            )
        else:
            blocks.quiet("No agent of this run made more than one tool call.")


def marks(run: Run) -> pl.DataFrame:
    rows = [(flag.step, flag_name(run, flag), flag.rule) for flag in run.flags]
    if run.kill:
        rows.append((run.kill.step, "killed" if run.kill.enforced else "kill requested", run.kill.rule))
    return pl.DataFrame(rows, schema={"step": pl.Int64, "label": pl.String, "rule": pl.String}, orient="row")


def _clickable(key: str, chart: alt.LayerChart, description: str) -> None:
    """A click opens the step, and zooms in on a bin of several."""

    def open_step() -> None:
        for point in st.session_state[key].selection.get("click") or []:
            step = point.get("step") or point["first"]
            links.change(step=step, page=None)
            if point.get("last", step) > step:
                margin = max(0, 20 - (point["last"] - step) // 2)
                links.change(first=max(1, step - margin), last=point["last"] + margin)

    st.altair_chart(chart, key=key, on_select=open_step, width="stretch", alt=description)
