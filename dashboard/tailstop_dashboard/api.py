"""The collector's API as this viewer may use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import streamlit as st

from tailstop.client import ApiError, Client, run_path
from tailstop.core.runs import RunSummary
from tailstop.core.tokens import PREFIX
from tailstop.errors import TailstopError
from tailstop_dashboard import widgets

Json = dict[str, Any]


def client() -> Client:
    """Made anew each time, since a collector that restarts may leave another address."""
    return Client(token=st.session_state.get("token", ""))


def get(path: str, **query: Any) -> Any:
    return client().get(path, **query)


def post(path: str, body: object = None, **query: Any) -> Any:
    return client().post(path, body, **query)


def run(run_id: str) -> RunSummary:
    return msgspec.convert(get(run_path(run_id)), RunSummary)


def runs(**query: Any) -> tuple[int, list[RunSummary]]:
    answer = get("runs", **query)
    return answer["total"], msgspec.convert(answer["runs"], list[RunSummary])


def _is_personal() -> bool:
    """A reader who tries to change something is told so, and stays signed in."""
    return bool(st.session_state.get("token", "").startswith(PREFIX))


@contextmanager
def errors_shown() -> Iterator[None]:
    """Turns a failed request into one line. Each fragment and dialog needs its own, as it runs without the page."""
    try:
        yield
    except TailstopError as error:
        if isinstance(error, ApiError) and (error.status == 401 or (error.status == 403 and not _is_personal())):
            st.session_state["turned_away"] = True
            st.rerun()
        widgets.notice("red", widgets.sentence(str(error)))
