"""Two runs side by side, aligned by their calls.

Two runs of a task seldom have the same arguments, so steps are matched by their tools, and equal arguments and results
only choose between matches. The runs part where one makes a call that the other does not, or where only one fails.
"""

from itertools import zip_longest

from tailstop.core.runs import RunSummary
from tailstop.core.transcript import Comparison, Match, Pair
from tailstop_collector.store import Store
from tailstop_collector.transcript.outline import Outline
from tailstop_collector.transcript.pages import folds_of, page_count
from tailstop_collector.transcript.rows import Fold, RowReader

MAX_ALIGNED = 400  # rows of each run; the rest are set side by side as they come
RECENT_RUNS = 1000

Line = tuple[Fold | None, Fold | None]
_SCORES = {"same": 4, "other results": 3, "other arguments": 2, "different": 0}


def usual_run(store: Store, run: RunSummary) -> RunSummary | None:
    """Of the recent runs of its task that went well, the one of median cost."""
    found = store.query(
        f"""SELECT id, cost_usd, steps FROM runs
        WHERE task = $task AND id != $id AND status = 'finished' AND steps + tool_calls > 0 AND NOT looped
            AND NOT hit_ceiling AND coalesce(outcome, '') != 'failure'
        ORDER BY started_at DESC, id LIMIT {RECENT_RUNS}""",
        {"task": run.task, "id": run.id},
    ).sort_by([("cost_usd", "ascending"), ("steps", "ascending"), ("id", "ascending")])
    return store.run(found["id"][(len(found) - 1) // 2].as_py()) if len(found) else None


def compare(
    store: Store, left: tuple[Outline, RunSummary], right: tuple[Outline, RunSummary], *, size: int, page: int | None
) -> Comparison:
    """Without `page`, the one on which they part."""
    lines = _aligned(folds_of(left[0]), folds_of(right[0]))
    parting = next((place for place, line in enumerate(lines) if _parts(*line)), None)
    pages = page_count(len(lines), size)
    page = min(page or (parting or 0) // size + 1, pages)
    start = (page - 1) * size
    shown = lines[start : start + size]
    lefts = iter(RowReader(store, *left).rows([one for one, _ in shown if one]))
    rights = iter(RowReader(store, *right).rows([other for _, other in shown if other]))
    return Comparison(
        other=right[1],
        page=page,
        pages=pages,
        pairs=[
            Pair(next(lefts) if one else None, next(rights) if other else None, _match(one, other))
            for one, other in shown
        ],
        parting=parting - start if parting is not None and start <= parting < start + size else None,
        summary="They call the same tools in the same order." if parting is None else _summary(lines[parting:]),
    )


def _signature(fold: Fold) -> tuple[object, object, object]:
    """Its tools, their arguments and their results."""
    calls = sorted((call.event.tool, call.event.arguments, call.event.result) for call in fold[0].calls)
    tools, arguments, results = ([call[part] for call in calls] for part in range(3))
    return (tools, len(fold) > 1), arguments, results


def _likeness(one: tuple[object, object, object], other: tuple[object, object, object]) -> Match:
    if one[0] != other[0]:
        return "different"
    return "other arguments" if one[1] != other[1] else "other results" if one[2] != other[2] else "same"


def _match(one: Fold | None, other: Fold | None) -> Match:
    return _likeness(_signature(one), _signature(other)) if one and other else "different"


def _parts(one: Fold | None, other: Fold | None) -> bool:
    if not (one and other):
        return True
    return _match(one, other) == "different" or len(one) != len(other) or one[0].failed != other[0].failed


def _aligned(left: list[Fold], right: list[Fold]) -> list[Line]:
    """The best-scoring common subsequence. Of equally good matches it takes the earliest."""
    ones, others = (list(map(_signature, folds[:MAX_ALIGNED])) for folds in (left, right))
    scores = [[_SCORES[_likeness(one, other)] for other in others] for one in ones]
    best = [[0] * (len(others) + 1) for _ in range(len(ones) + 1)]  # for all that follows these two places
    for i in reversed(range(len(ones))):
        here, below, score = best[i], best[i + 1], scores[i]
        for j in reversed(range(len(others))):
            here[j] = max(below[j], here[j + 1], below[j + 1] + score[j])
    lines: list[Line] = []
    i = j = left_done = right_done = 0
    while i < len(ones) and j < len(others):
        if scores[i][j] and best[i][j] == best[i + 1][j + 1] + scores[i][j]:
            lines += [*zip_longest(left[left_done:i], right[right_done:j]), (left[i], right[j])]
            i, j = left_done, right_done = i + 1, j + 1
        elif best[i + 1][j] >= best[i][j + 1]:
            i += 1
        else:
            j += 1
    return [*lines, *zip_longest(left[left_done:], right[right_done:])]


def _summary(lines: list[Line]) -> str:
    """`lines` begin where the runs part."""
    one, other = (next(filter(None, side), None) for side in zip(*lines, strict=True))
    where = f"They part at step {one[0].number:,}" if one else "They part at the end of this run"
    return f"{where}: this run {_deed(one)}, where the other {_deed(other)}."


def _deed(fold: Fold | None) -> str:
    if not fold:
        return "has no more steps"
    tools = list(dict.fromkeys(f"`{call.event.tool}`" for call in fold[0].calls))
    named = ", ".join(tools[:3]) + " and others" * (len(tools) > 3)
    if len(fold) > 1:
        return f"repeats {named or 'its reply'} for {len(fold):,} steps"
    return (f"calls {named}" if tools else "calls no tool") + " and fails" * fold[0].failed
