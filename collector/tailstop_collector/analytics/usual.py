"""Tells in each run's story what set it apart from its task's usual run.

A median moves with every run, so this is added when a run is read, and is not stored with it.
"""

import time

from msgspec import Struct

from tailstop.core.format import cost_of, plural, short
from tailstop.core.runs import RunSummary
from tailstop_collector.analytics.baselines import HISTORY
from tailstop_collector.store import Store

MIN_RUNS = 5
UNUSUAL = 2  # times the median
REST = 100  # medians are kept for so many times as long as they took, or until the number of runs changes by 1%

_MEDIANS = f"""
    SELECT task, quantile_disc(cost_usd, 0.5) AS usual_usd, quantile_disc(steps, 0.5) AS usual_steps,
        quantile_disc(context_tokens, 0.5) AS usual_context
    FROM runs WHERE {HISTORY} GROUP BY task HAVING count(*) >= {MIN_RUNS}"""


class Usual(Struct):
    usual_usd: float
    usual_steps: int
    usual_context: int


class UsualRuns:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._medians: dict[str, Usual] = {}
        self._runs, self._due = 0, 0.0

    def tell(self, runs: list[RunSummary]) -> list[RunSummary]:
        """A run that looped has that for its story."""
        if plain := [run for run in runs if run.cost_usd and run.story.startswith("Made ") and not run.loop_began]:
            medians = self._current()
            for run in plain:
                if (usual := medians.get(run.task)) and usual.usual_usd:
                    run.story = f"{_compared(run, usual)}. {run.story.partition('. ')[2]}".rstrip()
        return runs

    def _current(self) -> dict[str, Usual]:
        began, runs = time.monotonic(), self._store.count()
        if began >= self._due or abs(runs - self._runs) > self._runs // 100:
            self._medians = {row.pop("task"): Usual(**row) for row in self._store.query(_MEDIANS).to_pylist()}
            took = time.monotonic() - began
            self._runs, self._due = runs, began + REST * took
        return self._medians


def _compared(run: RunSummary, usual: Usual) -> str:
    times = run.cost_usd / usual.usual_usd
    if times >= 1.5:
        figure = f"{times:,.0f}" if times >= 10 else f"{times:.2g}"
        cost = f"{figure} times the median"
    else:
        cost = "about the median" if times > 1 / 1.5 else "below the median"
    text = f"{cost_of(run)}, {cost}: {plural(run.steps, 'step')}"
    if run.steps >= UNUSUAL * usual.usual_steps:
        text += f" (usually {usual.usual_steps:,})"
    text += f" at up to {short(run.context_tokens)} tokens of context"
    if run.context_tokens >= UNUSUAL * usual.usual_context:
        text += f" (usually {short(usual.usual_context)})"
    return text
