"""A page of a transcript: which steps it holds, with repeats folded or as a search found them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from operator import attrgetter

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.runs import RunSummary
from tailstop.core.transcript import Landmarks, Row, Transcript, Turn
from tailstop_collector.store import Store
from tailstop_collector.transcript.agents import tree_of
from tailstop_collector.transcript.outline import Outline, OutlineStep
from tailstop_collector.transcript.rows import Fold, RowReader

NEARBY = 100  # landmarks on either side of a page
SEARCHED_AT_ONCE = 200  # steps


def transcript(
    store: Store,
    outline: Outline,
    run: RunSummary,
    *,
    size: int,
    page: int | None,
    step: int,
    near: int,
    fold: bool,
    agent: int | None,
    find: str,
) -> Transcript:
    """Page `page`, else the one that holds `step` or `near`, else the first. The row of `step` has its text whole."""
    reader = RowReader(store, outline, run, find.lower())
    if find:
        page = page or 1
        found = list(islice(_search(store, outline, run, _steps_of(outline, agent), find.lower()), page * size + 1))
        pages = page_count(len(found), size)
        page = min(page, pages)
        shown: Sequence[Fold] = [[one] for one in found[(page - 1) * size : page * size]]
    else:
        folds = folds_of(outline, agent, fold)
        pages = page_count(len(folds), size)
        page = min(
            page or max(bisect_right(folds, step or near, key=lambda one: one[0].number) - 1, 0) // size + 1, pages
        )
        shown = [part for one in folds[(page - 1) * size : page * size] for part in _split(one, step)]
    rows = reader.rows(shown, whole_step=step)
    return Transcript(
        steps=len(outline.steps),
        page=page,
        pages=pages,
        rows=rows,
        turn_count=outline.steps[-1].turn if outline.steps else 0,
        turns=[_turn(outline, number) for number in dict.fromkeys(row.turn for row in rows)],
        agents=tree_of(outline).agents,
        landmarks=_landmarks(outline, run, rows),
        has_text=any(map(_has_text, rows)),
    )


def page_count(rows: int, size: int) -> int:
    return max(1, -(-rows // size))


def folds_of(outline: Outline, agent: int | None = None, fold: bool = True) -> list[Fold]:
    """Steps in a row that only repeat earlier calls share a fold. A new turn is never folded away."""
    key = f"folds {agent} {fold}"
    if key not in outline.cache:
        folds: list[Fold] = []
        turn = 0
        for (now, repeats), steps in groupby(_steps_of(outline, agent), attrgetter("turn", "repeats")):
            group = list(steps)
            if repeats and now != turn:
                folds.append([group.pop(0)])
            folds += [group] if repeats and fold and _worth_folding(group) else ([step] for step in group)
            turn = now
        outline.cache[key] = folds
    found: list[Fold] = outline.cache[key]
    return found


def _worth_folding(steps: list[OutlineStep]) -> bool:
    """A fold shows each of its calls once, so it must hold some of them twice."""
    return len({step.deeds for step in steps}) < len(steps)


def _steps_of(outline: Outline, agent: int | None) -> list[OutlineStep]:
    places = tree_of(outline).places
    return outline.steps if agent is None else [step for step in outline.steps if places[step.lane] == agent]


def _split(fold: Fold, step: int) -> list[Fold]:
    """The open step has a row of its own."""
    at = bisect_left(fold, step, key=attrgetter("number"))
    if at == len(fold) or fold[at].number != step:
        return [fold]
    return [part for part in (fold[:at], fold[at : at + 1], fold[at + 1 :]) if part]


def _search(store: Store, outline: Outline, run: RunSummary, steps: Fold, find: str) -> Iterator[OutlineStep]:
    """Stored text is JSON, often twice over, in which only letters and digits are sure to stand as they are."""
    word = max(re.findall("[a-z0-9]+", find), key=len, default="").encode()
    for start in range(0, len(steps), SEARCHED_AT_ONCE):
        reader, some = RowReader(store, outline, run, find), steps[start : start + SEARCHED_AT_ONCE]
        reader.load(some)
        for step in some:
            named = any(find in call.event.tool.lower() for call in step.calls)
            if named or (reader.may_hold(step, word) and reader.holds(step)):
                yield step


def _turn(outline: Outline, number: int) -> Turn:
    key = attrgetter("turn")
    steps = outline.steps[bisect_left(outline.steps, number, key=key) : bisect_right(outline.steps, number, key=key)]
    cost_usd = sum(step.cost_nanos for step in steps) / NANOS_PER_USD
    return Turn(number, steps[0].number, len(steps), cost_usd, any(step.estimated for step in steps))


def _landmarks(outline: Outline, run: RunSummary, rows: list[Row]) -> Landmarks:
    def nearby(steps: list[int]) -> list[int]:
        """With the very first and last, so that a jump can wrap around."""
        places = [bisect_left(steps, row.step) for row in rows] or [0]
        near = {step for at in places for step in steps[max(0, at - NEARBY) : at + NEARBY]}
        return sorted({*steps[:1], *near, *steps[-1:]})

    loops = outline.loops
    if run.loop_began:
        loops = sorted([run.loop_began, *(step for step in loops if not run.loop_began <= step <= run.loop_ended)])
    return Landmarks(nearby(outline.errors), nearby(loops), outline.costliest)


def _has_text(row: Row) -> bool:
    return bool(row.messages or row.reply.chars or any(call.arguments.chars for call in row.calls))
