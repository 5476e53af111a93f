"""A table whose links open inside the session. Streamlit's own tables read Markdown or open links in a new session."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import msgspec
import streamlit as st

from tailstop_dashboard import links
from tailstop_dashboard.widgets import Tone, asset

Row = TypeVar("Row")


class Cell(msgspec.Struct, omit_defaults=True):
    text: str
    note: str = ""  # a second, quieter line
    link: str = ""
    action: str = ""  # makes it a button, whose click `table` returns
    badge: Tone | None = None
    bar: float | None = None  # from 0 to 1
    tone: Tone | None = None  # of the bar, else of the text
    hint: str = ""


class Column(msgspec.Struct, Generic[Row]):
    title: str
    cell: Callable[[Row], Cell | str]
    width: int | None = None  # pixels; the columns without one share what is left
    numeric: bool = False
    link: str = ""
    wrap: bool = False
    code: bool = False  # names between backticks are set as code


def table(
    key: str,
    rows: Iterable[Row],
    columns: Sequence[Column[Row]],
    *,
    link: Callable[[Row], str] = lambda _: "",
    marked: Callable[[Row], bool] = lambda _: False,
) -> str | None:
    """Shows the rows, and returns the action of a button that was just clicked."""
    data = {
        "columns": [msgspec.structs.asdict(column) | {"cell": None} for column in columns],
        "rows": [
            {"cells": [column.cell(row) for column in columns], "link": link(row), "marked": marked(row)}
            for row in rows
        ],
    }
    mount = st.components.v2.component("table", js=asset("table.js"), css=asset("table.css"))
    clicked = mount(key=key, data=msgspec.to_builtins(data), on_action_change=_nothing)
    action: str | None = clicked.get("action")
    return action


def paged(
    key: str,
    rows: Sequence[Row],
    columns: Sequence[Column[Row]],
    size: int,
    *,
    link: Callable[[Row], str] = lambda _: "",
) -> str | None:
    """A table of rows that are all at hand, a page at a time."""
    name = f"{key}_page"
    start = (min(links.number(name), -(-len(rows) // size)) - 1) * size
    action = table(key, rows[start : start + size], columns, link=link)
    pager(len(rows), size, links.number(name), name)
    return action


def pager(total: int, size: int, page: int, name: str = "page") -> None:
    if total > size:
        pages = -(-total // size)
        st.pagination(pages, **links.bound(name, min(page, pages), resets=()))


def _nothing() -> None:
    """An empty callback, since Streamlit delivers only the events that have one."""
