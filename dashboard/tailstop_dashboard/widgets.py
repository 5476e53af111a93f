"""Small pieces of a page. Every string given here is escaped, so it may come from a trace."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from typing import Literal, NamedTuple

import streamlit as st

Tone = Literal["gray", "blue", "green", "orange", "red", "violet"]


class Figure(NamedTuple):
    label: str
    value: str
    note: str = ""
    tone: Tone = "gray"  # of the note
    hint: str = ""
    link: str = ""  # to the runs that it counts


@cache
def asset(name: str) -> str:
    return (files("tailstop_dashboard") / "assets" / name).read_text("utf-8")


def sentence(text: str) -> str:
    """Starts with a capital, unless its first word is a name such as a file's."""
    return text[:1].upper() + text[1:] if text.partition(" ")[0].isalpha() else text


def literal(text: str) -> str:
    """For a label that Streamlit reads as Markdown. Only in a code span is nothing linked or replaced."""
    text = " ".join(text.split()).replace(":material/", ":\u200bmaterial/")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}"


def heading(title: str, note: str = "", badges: Iterable[tuple[Tone, str]] = ()) -> None:
    marks = "".join(_tag("span", f"badge {tone}", text) for tone, text in badges)
    st.html(f'<div class="ts heading"><div>{_tag("h1", "", title)}{marks}</div>{_tag("p", "quiet", note)}</div>')


def notice(tone: Tone, text: str, note: str = "") -> None:
    role = "alert" if tone == "red" else "status"
    st.html(f'<div class="ts notice {tone}" role="{role}">{_prose("", text)}{_prose("quiet", note)}</div>')


def result(tone: Tone, text: str) -> None:
    """What came of a click, as high as a field, so that it can take one's place and move nothing."""
    st.html(f'<div class="ts notice result {tone}" role="status" title="{escape(text)}">{_tag("p", "", text)}</div>')


def quiet(text: str) -> None:
    st.html(f'<div class="ts">{_prose("quiet", text)}</div>')


def tiles(figures: Sequence[Figure]) -> None:
    """A row of large figures."""
    st.html(f'<div class="ts cards">{"".join(_figure(figure, "card tile") for figure in figures)}</div>')


def figure_cards(groups: dict[str, Sequence[Figure]]) -> None:
    """A row of cards, each with a title and a line for each figure."""
    cards = (
        f'<div class="card">{_tag("h2", "", title)}{"".join(_figure(figure, "line") for figure in figures)}</div>'
        for title, figures in groups.items()
    )
    st.html(f'<div class="ts cards lines">{"".join(cards)}</div>')


def _figure(figure: Figure, kind: str) -> str:
    parts = ("quiet", figure.label), ("value", figure.value), (f"note {figure.tone}", figure.note)
    tag, href = ("a", f' href="{escape(figure.link)}"') if figure.link else ("div", "")
    inside = "".join(_tag("span", *part) for part in parts)
    return f'<{tag}{href} class="{kind}" title="{escape(figure.hint)}">{inside}</{tag}>'


def _prose(classes: str, text: str) -> str:
    """Names between backticks, as in stories and faults, are set as code."""
    return re.sub("`([^`]+)`", r"<code>\1</code>", _tag("p", classes, text))


def _tag(name: str, classes: str, text: str) -> str:
    return f'<{name} class="{classes}">{escape(text)}</{name}>' if text else ""
