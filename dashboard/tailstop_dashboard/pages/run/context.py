"""What a run's prompt held at each step."""

import polars as pl
import streamlit as st

from tailstop.client import run_path
from tailstop.core.format import money, plural
from tailstop_dashboard import api
from tailstop_dashboard.charts import spend as charts

PARTS = {"step": pl.Int64, "until": pl.Int64, "kind": pl.String, "tool": pl.String, "tokens": pl.Int64}
MISSES = {"step": pl.Int64, "tokens": pl.Int64, "why": pl.String}


def show(run_id: str) -> None:
    context = api.get(run_path(run_id, "context"))
    steps = context["steps"]
    ends = [*(step["step"] for step in steps[1:]), context["total"] + 1]
    parts = [
        {"step": step["step"], "until": end, **part}
        for step, end in zip(steps, ends, strict=False)
        for part in step["parts"]
    ]
    if not parts:
        return
    misses = [
        {"step": step["step"], "tokens": step["context_tokens"], "why": f"{money(miss['usd'])}. {miss['advice']}"}
        for step in steps
        if (miss := step["miss"])
    ]
    with st.card("What the context held, in tokens") as card:
        if all(step["cache_read_tokens"] is None for step in steps):
            card.header_extras.caption("Cache misses are not known", width="content")
        elif misses:
            card.header_extras.caption(f"{plural(len(misses), 'step')} marked as a cache miss", width="content")
        chart = charts.context(pl.DataFrame(parts, PARTS), pl.DataFrame(misses, MISSES))
        st.altair_chart(chart, width="stretch", alt="The prompt of each step by part, with cache misses marked")
