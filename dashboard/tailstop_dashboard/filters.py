"""The one filter bar. Their names in the URL are the API's own."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import streamlit as st

from tailstop.coding_clis import CLIS
from tailstop.errors import TailstopError
from tailstop_dashboard import api, links, live, period, widgets
from tailstop_dashboard.links import Query
from tailstop_dashboard.period import ALL_TIME

CARRIED = ("since", "until", "task", "model", "label")  # these follow the viewer from page to page
RESETS = ("page", "pick", "breakdown_page")
CHOICES_KEPT_SECONDS = 20

FIRST_TRACE = """\
# Run a program of yours as one run, with a ceiling.
tailstop run --max-usd 5 -- python agent.py

# Or send spans from anything that speaks OpenTelemetry.
export OTEL_EXPORTER_OTLP_ENDPOINT={url}

# Or stop this Tailstop, and watch simulated agents go wrong on data of their own.
tailstop demo"""


def choices() -> api.Json:
    fetched_at, known = st.session_state.get("choices", (0, None))
    if not known or not known["newest"] or time.monotonic() - fetched_at > CHOICES_KEPT_SECONDS:
        known = api.get("charts/choices")
        st.session_state["choices"] = time.monotonic(), known
    return dict(known)


def store_is_empty() -> bool:
    """With an empty store, this also shows how to send the first trace, and reloads when it comes."""
    if choices()["newest"]:
        return False
    widgets.heading("No runs yet", "This page fills as soon as the first one arrives.")
    _offer_session_logs()
    st.code(FIRST_TRACE.format(url=api.client().url), language="bash")
    live.redraw_when(lambda: choices()["newest"])
    return True


def _offer_session_logs() -> None:
    if found := {cli.title: folder for cli in CLIS if (folder := cli.logs_path())}:
        about = f"# This machine has sessions of {' and '.join(found)}. Import them; prompts and code stay out."
        st.code(f"{about}\ntailstop import {shlex.join(map(str, found.values()))}", language="bash")


def recent_period() -> str:
    """The last day, unless that would leave the page empty."""
    newest = choices()["newest"]
    return "24h" if newest and datetime.now(UTC) - datetime.fromisoformat(newest) < timedelta(hours=12) else ALL_TIME


@contextmanager
def bar(default_period: str | None = None) -> Iterator[Query]:
    """Shows the filters for time, task, model and label, and gives the API's query. A page adds its own in the block.

    With no period chosen or given, it is the `recent_period`.
    """
    with st.container(horizontal=True, vertical_alignment="bottom", key="filters"):
        query = period.show(default_period or recent_period())
        query["task"] = one_of("task", "Task", choices()["tasks"], typed="task")
        query["model"] = one_of("model", "Model", choices()["models"], typed="model")
        query["label"] = labels = st.query_params.get_all("label")
        known = choices()["labels"]
        st.multiselect(
            "Label",
            dict.fromkeys([*known, *labels]),
            placeholder="Any label",
            accept_new_options=True,
            select_all=False,
            **links.bound("label", labels, RESETS, written=lambda new: [_meant("label", one, known) for one in new]),
        )
        yield query


def one_of(name: str, label: str, options: list[str], placeholder: str = "", *, typed: str = "") -> str | None:
    """With `typed`, which names one of the API's filters, it also takes a value that is not among the options."""
    value = st.query_params.get(name) or None
    st.selectbox(
        label,
        dict.fromkeys([*options, value] if value else options),
        index=None,
        placeholder=placeholder or f"Any {label.lower()}",
        accept_new_options=bool(typed),
        **links.bound(name, value, RESETS, written=lambda new: _meant(typed, new, options)),
    )
    return value


def _meant(name: str, typed: str | None, options: list[str]) -> str | None:
    """What was typed if any run has it, and else the first option that it is a part of."""
    if not typed or typed in options:
        return typed
    with suppress(TailstopError):
        if api.runs(**{name: typed}, limit=0)[0]:
            return typed
    return next((option for option in options if typed.lower() in option.lower()), typed)


def from_links(**labels: str) -> Query:
    """The filters that only links set, each shown under its label as a button that removes it."""
    given = {name: value for name in labels if (value := st.query_params.get(name))}
    if given:
        with st.container(horizontal=True):
            for name, value in given.items():
                label = f"{labels[name]} {widgets.literal(value)}"
                st.button(label, icon=":material/close:", on_click=links.change, kwargs={name: None, "page": None})
    return given


def nothing_matches() -> None:
    widgets.heading("No run matches these filters")
    links.button("Show all runs", links.link(links.path(), since=ALL_TIME))


def shared(query: Query) -> Query:
    """The query as another page's URL needs it, where no `since` would mean that page's default."""
    return query | {"since": query.get("since") or ALL_TIME}
