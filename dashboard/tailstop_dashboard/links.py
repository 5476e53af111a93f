"""The URL holds every choice that makes a view, so any view can be shared. Opening a URL never changes anything."""

from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qs, urlencode

import streamlit as st

Query = dict[str, Any]


def here() -> Query:
    return {name: st.query_params.get_all(name) for name in st.query_params}


def path() -> str:
    return str(st.session_state["path"])


def changed(**changes: Any) -> str:
    """A link to this very view, but for these parameters."""
    return link(path(), here(), **changes)


def link(page: str, query: Query | None = None, /, **changes: Any) -> str:
    """A relative URL. A value that is None or empty leaves its parameter out."""
    return f"{page}?{urlencode(_given((query or {}) | changes), doseq=True)}".removesuffix("?")


def button(label: str, url: str, icon: str | None = None, *, disabled: bool = False) -> None:
    """A link to another page, which looks like a button."""
    page, _, query = url.partition("?")
    st.page_link(
        st.session_state["pages"][page], label=label, icon=icon or "", disabled=disabled, query_params=parse_qs(query)
    )


def follow(url: str) -> None:
    page, _, query = url.partition("?")
    st.switch_page(st.session_state["pages"][page], query_params=parse_qs(query))


def change(**values: Any) -> None:
    """Sets or removes parameters in one move, which one Back undoes."""
    before = here()
    st.query_params.from_dict(_given(before | values))
    st.session_state["last_change"] = before, here()


def keep_last_change() -> None:
    """A refresh that the browser asked for just before it heard of a change still has the earlier URL."""
    before, after = st.session_state.get("last_change", (None, None))
    if here() == before != after:
        st.query_params.from_dict(after)


def arrive(path: str) -> None:
    """For each drawing of a whole page. Its URL is the viewer's own choice, as after Back."""
    if (path, here()) != (st.session_state.get("path"), st.session_state.get("last_change", (None, None))[1]):
        st.session_state.pop("last_change", None)
    st.session_state["path"] = path


def _given(query: Query) -> Query:
    return {name: value for name, value in query.items() if value not in (None, "", [])}


def number(name: str, default: int = 1, least: int = 1) -> int:
    text = st.query_params.get(name, "")
    return max(least, int(text)) if text.isdecimal() and len(text) < 10 else default


def decimal(value: float) -> str:
    """As a person would type it into a URL or a condition, with no exponent."""
    return f"{value:.9f}".rstrip("0").rstrip(".")


def choice(name: str, options: Sequence[str]) -> str:
    """The first option stands in for a missing or unknown value."""
    value = st.query_params.get(name, "")
    return value if value in options else options[0]


def switch(
    name: str, options: Sequence[str], resets: Sequence[str] = (), shown: Callable[[str], str] = str.capitalize
) -> None:
    """A row of buttons that chooses the value of the parameter `name`."""
    binding = bound(name, choice(name, options), resets)
    st.segmented_control(name, options, format_func=shown, required=True, label_visibility="collapsed", **binding)


def bound(
    name: str,
    value: Any,
    resets: Sequence[str] = ("page",),
    *,
    written: Callable[[Any], Any] = lambda value: value,
    key: str = "",
) -> dict[str, Any]:
    """Arguments for a widget that shows `value` and writes changes to the parameter `name`, as `written` has them.

    Streamlit's own binding drops a value that is not among the options, and forbids links to set it.
    """
    key = f"url-{key or name}"
    st.session_state[key] = value  # on every run, or a widget that the browser draws late falls back to its default
    return {"key": key, "on_change": lambda: change(**{**dict.fromkeys(resets), name: written(st.session_state[key])})}
