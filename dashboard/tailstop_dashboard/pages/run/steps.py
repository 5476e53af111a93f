"""The steps, with repeats folded, and the text and attributes of the one that is open."""

import json
from contextlib import suppress
from urllib.parse import quote

import streamlit as st

from tailstop.client import run_path
from tailstop.core.format import duration, money, short
from tailstop.core.runs import Run
from tailstop_dashboard import api, blocks, links
from tailstop_dashboard.charts.steps import step_range
from tailstop_dashboard.charts.style import TIMES
from tailstop_dashboard.pages.run.pictures import marks
from tailstop_dashboard.table import Cell, Column, pager, table

PAGE_SIZE = 20
MAX_CHARACTERS = 20_000
# The step's number makes it run again for each step, and not at each refresh.
SCROLL_TO_STEP = """<script data-step="%d">
document.querySelector(".st-key-open-step").scrollIntoView({block: "nearest", behavior: "smooth"})</script>"""


def folded(run: Run, page: api.Json) -> None:
    step = links.number("step", 0)
    tripped = marks(run).rows()

    def happened(row: api.Json) -> Cell:
        labels = [f"{rule}: {label}" for at, label, rule in tripped if row["first"] <= at <= row["last"]]
        killed = run.kill and row["first"] <= run.kill.step <= row["last"]
        return Cell(", ".join(labels), "; ".join(row["actions"]), tone="red" if killed else "orange")

    columns: list[Column[api.Json]] = [
        Column("Step", lambda row: step_range(row["first"], row["last"]), 135),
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


def chosen(run: Run, spans: list[api.Json]) -> None:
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
    return f"{kind} {blocks.literal(name[:60])}" + " failed" * bool(span["failed"])


def _span(detail: api.Json) -> None:
    if detail["status_message"]:
        blocks.notice("red", detail["status_message"][:2000])
    texts = {name.capitalize(): detail[name] for name in ("input", "output") if detail[name]}
    if texts:
        with st.grid(2, min_column_width=380) as grid:
            for name, value in texts.items():
                with grid.cell():
                    blocks.quiet(name)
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
    cut = f"\n… and {len(text) - MAX_CHARACTERS:,} more characters, which the API gives" * (len(text) > MAX_CHARACTERS)
    tall = text.count("\n") + len(text) // 90 > 12
    st.code(
        text[:MAX_CHARACTERS].encode(errors="replace").decode() + cut,  # JSON can spell half a surrogate pair
        language=None if isinstance(value, str) else "json",
        wrap_lines=True,
        height=height if tall else "content",
    )
