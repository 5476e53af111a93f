"""A table whose links open inside the session. Streamlit's own tables read Markdown or open links in a new session."""

from collections.abc import Callable, Iterable, Sequence
from html import escape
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
    room: int = 0,
) -> str | None:
    """Shows the rows, and returns the action of a button that was just clicked.

    With `room`, it is always as high as that many rows, so that what is below it stays in place.
    """
    data = {
        "room": room,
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
    start = (page_number(len(rows), size, name) - 1) * size
    action = table(key, rows[start : start + size], columns, link=link)
    pager(len(rows), size, links.number(name), name)
    return action


def page_number(total: int, size: int, name: str = "page") -> int:
    """The URL's page, or the last one when the list has shrunk."""
    return max(1, min(links.number(name), -(-total // size)))


def pager(total: int, size: int, page: int, name: str = "page", *, to_top: bool = False) -> None:
    """Made of links. A widget in a part that refreshes can write an outdated URL over a newer one."""
    pages = -(-total // size)
    if pages < 2:
        return
    page = min(page, pages)

    def to(number: int, text: str) -> str:
        if number == page:
            return f'<b aria-current="page">{text}</b>'
        return f'<a href="{escape(links.changed(**{name: number}))}">{text}</a>'

    near = sorted({1, pages, *range(max(1, page - 2), min(pages, page + 2) + 1)})
    parts = [("<span>…</span>" if n > 1 and n - 1 not in near else "") + to(n, f"{n:,}") for n in near]
    parts += [to(page - 1, "Previous page")] * (page > 1) + [to(page + 1, "Next page")] * (page < pages)
    st.html(f'<nav class="ts pager" aria-label="Pages" {"" if to_top else "data-stay"}>{"".join(parts)}</nav>')


def _nothing() -> None:
    """An empty callback, since Streamlit delivers only the events that have one."""
