"""Totals of the live runs that this collector has written since it started, by task and model, for `/metrics`.

Each commit replaces what a run added before, since a late span can name its task or show a step to be a duplicate.
"""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tailstop.core.events import NANOS_PER_USD

STEP_BOUNDS = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70, 100, 150, 200, 300, 500, 1000, 2000)
USD_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
MAX_TASKS = 100
MAX_TASK_MODELS = 500
MAX_NAME_CHARS = 100
OTHER = "(other)"

Key = tuple[str, str, str | int]  # a figure's name, a task, and a model or the index of a bucket


class RunFigures(NamedTuple):
    task: str
    over: bool
    steps: int
    nanos: int
    looped: bool = False
    killed: bool = False
    models: Iterable[tuple[str, int, int, int]] = ()  # each with its input tokens, output tokens and nanodollars


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[Key] = Counter()
        self._shown: Counter[Key] = Counter()
        self._tasks: set[str] = set()
        self._task_models: set[tuple[str, str]] = set()

    def replace(self, before: RunFigures | None, after: RunFigures | None) -> None:
        with self._lock:
            if before:
                self._add(before, -1)
            if after:
                self._add(after, 1)

    def read(self) -> dict[Key, int]:
        """Buckets are cumulative. No figure ever falls, since Prometheus would take that for a restart."""
        with self._lock:
            totals = self._totals.copy()
            for task in self._tasks:
                for name, bounds in (("steps_bucket", STEP_BOUNDS), ("cost_bucket", USD_BOUNDS)):
                    for index in range(1, len(bounds) + 1):
                        totals[name, task, index] += totals[name, task, index - 1]
            self._shown |= totals
            return {key: self._shown[key] for key in totals}

    def _add(self, run: RunFigures, sign: int) -> None:
        totals, task = self._totals, run.task[:MAX_NAME_CHARS]
        if task not in self._tasks:
            self._tasks.add(task := task if len(self._tasks) < MAX_TASKS else OTHER)
        totals["loops", task, ""] += sign * run.looped
        totals["kills", task, ""] += sign * run.killed
        for name, input_tokens, output_tokens, nanos in run.models:
            model = name[:MAX_NAME_CHARS]
            if (task, model) not in self._task_models:
                self._task_models.add((task, model := model if len(self._task_models) < MAX_TASK_MODELS else OTHER))
            totals["input_tokens", task, model] += sign * input_tokens
            totals["output_tokens", task, model] += sign * output_tokens
            totals["nanos", task, model] += sign * nanos
        if run.over:
            totals["steps_bucket", task, bisect_left(STEP_BOUNDS, run.steps)] += sign
            totals["steps_sum", task, ""] += sign * run.steps
            totals["cost_bucket", task, bisect_left(USD_BOUNDS, run.nanos / NANOS_PER_USD)] += sign
            totals["cost_sum", task, ""] += sign * run.nanos
