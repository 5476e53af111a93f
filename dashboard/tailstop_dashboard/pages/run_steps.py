"""The Run page's charts, its table of steps with repeats folded, and the step that is open."""

import json
from contextlib import suppress
from urllib.parse import quote

import altair as alt
import polars as pl
import streamlit as st

from tailstop.client import run_path
from tailstop.core.format import duration, money, short
from tailstop.core.runs import Flag, RunSummary
from tailstop_dashboard import api, ceilings, links, widgets
from tailstop_dashboard.charts import run as charts
from tailstop_dashboard.charts.style import TIMES
from tailstop_dashboard.table import Cell, Column, pager, table

FARTHEST_LIMIT = 4  # a line more than this many times above the run would flatten it
PAGE_SIZE = 20
MAX_CHARACTERS = 20_000
# The script holds the step's number, so the browser runs it once for each step, and not at each refresh.
SCROLL_TO_STEP = """<script data-step="%d">
document.querySelector(".st-key-open-step").scrollIntoView({block: "nearest", behavior: "smooth"})</script>"""


def strip(run: RunSummary, drawn: api.Json) -> None:
    cells = pl.DataFrame(drawn["strip"])
    binned = any(cell["first"] < cell["last"] for cell in drawn["strip"])
    hint = "A colour is one call with one result, and a cross a failure. Click to "
    hint += "zoom in." if binned else "open a step."
    with st.card("Calls by step") as card:
        card.header_extras.caption(hint, width="content")
        if "first" in st.query_params:
            card.header_extras.button("Whole run", on_click=links.change, kwargs={"first": None, "last": None})
        chart = charts.strip(cells, _marks(run), drawn["first"], drawn["last"], links.number("step", 0))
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


def flag_name(run: RunSummary, flag: Flag) -> str:
    """Only a guard can deliver a nudge, and a kill is a mere flag on a run that had ended."""
    done = {"alert": "alerted", "nudge": "nudged", "kill": "killed"}[flag.action]
    happened = not flag.shadow and (flag.action == "alert" or (flag.action == "nudge" and run.guarded))
    return done if happened else f"would have {done}"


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


def folded(run: RunSummary, page: api.Json) -> None:
    step = links.number("step", 0)
    tripped = _marks(run).rows()

    def happened(row: api.Json) -> Cell:
        labels = [f"{rule}: {label}" for at, label, rule in tripped if row["first"] <= at <= row["last"]]
        killed = run.kill and row["first"] <= run.kill.step <= row["last"]
        return Cell(", ".join(labels), "; ".join(row["actions"]), tone="red" if killed else "orange")

    columns: list[Column[api.Json]] = [
        Column("Step", lambda row: charts.step_range(row["first"], row["last"]), 135),
        Column("Calls", _calls, wrap=True),
        Column("Rules and guard", happened, 300, wrap=True),
        Column("Agent", lambda row: ", ".join(row["agents"]), 150),
        Column("Model", lambda row: row["model"] or "", 150),
        Column("Context", lambda row: short(row["context_tokens"]), 80, numeric=True),
        Column("Cost", lambda row: "~" * row["estimated"] + money(row["cost_usd"]), 90, numeric=True),
        Column("Time", lambda row: duration(row["seconds"]), 80, numeric=True),
    ]
    blank = ("", Cell("", tone="orange"))
    columns = [column for column in columns if any(column.cell(row) not in blank for row in page["rows"])]
    with st.card("Steps" if run.steps else "Tool calls") as card:
        card.header_extras.toggle("Fold repeats", **links.bound("fold", st.query_params.get("fold") != "False"))
        table(
            "steps",
            page["rows"],
            columns,
            link=lambda row: links.link("run", links.here(), step=row["first"], page=None),
            marked=lambda row: row["first"] <= step <= row["last"],
        )
        pager(page["total"], PAGE_SIZE, page["page"])


def chosen(run: RunSummary, spans: list[api.Json]) -> None:
    if not spans:
        return
    step = links.number("step")
    with st.card(f"Step {step:,}", key="open-step") as card:
        with card.header_extras:
            for label, to in ("Step before", step - 1), ("Step after", step + 1):
                there = 1 <= to <= (run.steps or run.tool_calls)
                st.button(label, on_click=links.change, kwargs={"step": to, "page": None}, disabled=not there)
            st.button("Close", on_click=links.change, kwargs={"step": None}, icon=":material/close:", type="tertiary")
        by_id = {span["span_id"]: span for span in sorted(spans, key=lambda span: span["kind"] != "tool")}
        span_id = links.choice("span", list(by_id))
        if len(spans) > 1:
            names = {span["span_id"]: f"{number}. {_span_name(span)}" for number, span in enumerate(spans, 1)}
            st.pills(
                "Span",
                names,
                format_func=names.__getitem__,
                required=True,
                label_visibility="collapsed",
                **links.bound("span", span_id, resets=()),
            )
        _span(api.get(run_path(run.id, "spans", quote(span_id, safe=""))))
        st.html(SCROLL_TO_STEP % step, unsafe_allow_javascript=True)


def _calls(row: api.Json) -> Cell:
    more = row["tools"] - len(row["calls"])
    text = ", ".join(map(_call, row["calls"])) + (f" and {more:,} more" if more else "")
    if not row["repeats"]:
        return Cell(text)
    steps = row["last"] - row["first"] + 1
    first = f"first made in step {row['first_made']:,}"
    return Cell(text, f"{steps:,} steps of repeats, {first}" if steps > 1 else f"a repeat, {first}", tone="orange")


def _call(call: api.Json) -> str:
    text = call["tool"] or "model call"
    if call["times"] > 1:
        text += f" {TIMES}{call['times']:,}"
    if call["failed"]:
        text += " (failed)" if call["failed"] == call["times"] else f" ({call['failed']:,} failed)"
    return str(text)


def _span_name(span: api.Json) -> str:
    kind = {"step": "Model", "tool": "Tool"}.get(span["kind"], span["kind"].capitalize())
    name = {"step": span["model"], "tool": span["tool"]}.get(span["kind"]) or span["name"]
    return f"{kind} {widgets.literal(name[:60])}" + (" failed" if span["failed"] else "")


def _span(detail: api.Json) -> None:
    if detail["status_message"]:
        widgets.notice("red", detail["status_message"][:2000])
    texts = {name.capitalize(): detail[name] for name in ("input", "output") if detail[name]}
    if texts:
        with st.grid(2, min_column_width=380) as grid:
            for name, value in texts.items():
                with grid.cell():
                    widgets.quiet(name)
                    _code(value)
    else:
        st.caption(
            "This span holds no text, only fingerprints. To keep prompts, arguments and results, set "
            "`capture_content: true` in `tailstop.yaml`, or switch content on in the library that sent it."
        )
    raw = st.expander("Raw attributes", key="raw", on_change="rerun")
    if raw.open:
        with raw:
            _code({name: detail[name] for name in ("name", "span_id", "attributes", "resource", "events")}, 420)


def _code(value: object, height: int = 260) -> None:
    """JSON is laid out, and anything else shown as it came."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) and value[:1] in "[{" else value
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    hidden = len(text) - MAX_CHARACTERS
    cut = f"\n… and {hidden:,} more characters, which the API gives" if hidden > 0 else ""
    tall = text.count("\n") + len(text) // 90 > 12
    st.code(
        text[:MAX_CHARACTERS].encode(errors="replace").decode() + cut,  # JSON can spell half a surrogate pair
        language=None if isinstance(value, str) else "json",
        wrap_lines=True,
        height=height if tall else "content",
    )
