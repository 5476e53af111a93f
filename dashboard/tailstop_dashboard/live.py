"""Keeping an open page current."""

from collections.abc import Callable
from typing import Any, ParamSpec

import streamlit as st

from tailstop_dashboard import api

Arguments = ParamSpec("Arguments")


def every(seconds: float) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Redraws this part of a page by itself. When the collector does not answer, it says so in place of old figures."""
    return lambda draw: st.fragment(api.errors_shown()(draw), run_every=seconds)


@every(2)
def redraw_when(changed: Callable[[], Any]) -> None:
    """Redraws the whole page, and closes any dialog, once `changed` holds."""
    if changed():
        st.rerun()
