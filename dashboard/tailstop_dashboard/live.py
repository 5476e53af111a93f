"""Keeping an open page current."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

import streamlit as st

from tailstop_dashboard import api, links

Arguments = ParamSpec("Arguments")


def every(seconds: float) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Redraws this part of a page by itself. When the collector does not answer, it says so in place of old figures."""

    def refreshing(draw: Callable[Arguments, None]) -> Callable[Arguments, None]:
        @wraps(draw)
        def redraw(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            links.keep_last_change()
            with api.errors_shown():
                draw(*args, **kwargs)

        return st.fragment(redraw, run_every=seconds)

    return refreshing


@every(2)
def redraw_when(changed: Callable[[], Any]) -> None:
    """Redraws the whole page, and closes any dialog, once `changed` holds."""
    if changed():
        st.rerun()
