"""Finding the slices of runs in which a factor moved by more than chance would move it.

A slice is a task, or all tasks, with up to two conditions on labels or the model. Its later runs are compared with its
own earlier ones, task by task, so a shift of traffic between tasks moves nothing. A value that is new, as a release
is, has no earlier runs and is compared with all of its task's.

A condition is added only if it accounts for more of the change (its sum of squares) than the slice without it does, and
the runs that it leaves out clearly changed less. A harmless release fails both tests.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tailstop_collector.analytics.explain.factors import Factor
from tailstop_collector.analytics.explain.sample import Dimension, Floats, Ints, Mask, Sample, ratio, sums

# In standard errors. Thousands of slices are tried, so the usual 2 would find causes in any data.
SURE = 4.0
SURE_WITH_CONDITION = 4.5
DIFFERENT = 3.0  # between a slice and the rest
LEAST_CHANGE = 0.03  # of the level
MAX_CONDITIONS = 2
MAX_SLICES = 4  # of one task, for one factor
MODEL_HANDICAP = 0.9  # where a label and the model pick the same runs, the label says more

Condition = tuple[str | None, str]  # a label, or None for the model, and its value


@dataclass
class Slice:
    task: str | None
    conditions: tuple[Condition, ...]
    before: Ints  # the runs on each side
    after: Ints


class Change(NamedTuple):
    """Arrays by task and slice. The first slice has no condition."""

    amount: Floats  # the change in level, times the base
    variance: Floats  # of the amount
    base: Floats  # of the later runs
    scale: Floats  # the larger level, times the base
    freedom: Floats  # degrees of it

    def pooled(self) -> "Change":
        return Change(*(values.sum(axis=0) for values in self))

    def is_sure(self) -> Mask:
        needed = np.full(self.amount.shape[-1], SURE_WITH_CONDITION)
        needed[0] = SURE
        widened = needed * (1 + needed**2 / (4 * np.maximum(self.freedom, 0.01)))  # near Student's t, for few runs
        is_large = np.abs(self.amount) > LEAST_CHANGE * self.scale
        return np.asarray(is_large & (self.amount**2 > widened**2 * self.variance) & (self.freedom >= 2))


def conditions_of(dimensions: list[Dimension]) -> list[tuple[Dimension, int]]:
    return [(dimension, code) for dimension in dimensions for code in range(len(dimension.values))]


def tabulate(sample: Sample, dimensions: list[Dimension], runs: Ints, figures: Floats) -> Floats:
    """Sums of the runs' figures, by figure, side, task and slice. Only the tasks of these runs have a place."""
    present = np.bincount(sample.task[runs], minlength=len(sample.tasks)) > 0
    tasks = int(present.sum())
    group = sample.after[runs] * tasks + (np.cumsum(present) - 1)[sample.task[runs]]
    tables = []
    for dimension in dimensions:
        width = len(dimension.values) + 1
        cell = group * width + dimension.codes[runs]
        table = np.array([sums(cell, values, 2 * tasks * width) for values in figures]).reshape(-1, 2, tasks, width)
        tables.append(table[..., :-1])
    return np.concatenate([table.sum(axis=-1, keepdims=True), *tables], axis=-1)


class Search:
    def __init__(self, sample: Sample, factor: Factor, weight: Floats) -> None:
        self.sample, self.conditions = sample, conditions_of(sample.dimensions)
        self.base = factor.base * weight
        self.amount = factor.level * self.base

    def slices(self) -> Iterator[Slice]:
        """No later run is in two of them."""
        sample, left = self.sample, self.base > 0
        if not self.amount.any():
            return
        runs = np.flatnonzero(left)
        table = self._table(runs)
        change = _change(table, table[..., :1])
        suspects = np.unique(sample.task[runs])[change.is_sure().any(axis=1)]
        for task in suspects:
            for _ in range(MAX_SLICES):
                if not (found := self._best(np.flatnonzero(left & (sample.task == task)), sample.tasks[task])):
                    break
                yield found
                left[found.after] = False
                if not found.conditions:
                    break
        # A change that is too slight to be sure of in any one task may be sure in all the others together.
        rest = left & ~np.isin(sample.task, suspects)
        calm = Change(*(values[~change.is_sure().any(axis=1)] for values in change))
        if len(calm.amount) > 1 and calm.pooled().is_sure().any() and (found := self._best(np.flatnonzero(rest), None)):
            yield found

    def _table(self, runs: Ints) -> Floats:
        base, amount = self.base[runs], self.amount[runs]
        figures = np.array([np.ones(len(runs)), base, amount, base * base, base * amount, amount * amount])
        return tabulate(self.sample, self.sample.dimensions, runs, figures)

    def _best(self, runs: Ints, task: str | None) -> Slice | None:
        conditions: list[Condition] = []
        is_sure = False
        while len(runs) and len(conditions) < MAX_CONDITIONS:
            table = self._table(runs)
            place = self._choose(table)
            is_sure |= place is not None
            if not place:
                break
            dimension, code = self.conditions[place - 1]
            conditions.append((dimension.label, dimension.values[code]))
            is_new = np.zeros(len(self.sample.tasks), np.bool_)
            is_new[np.unique(self.sample.task[runs])] = _is_new(table)[:, place]
            runs = runs[(dimension.codes[runs] == code) | (is_new[self.sample.task[runs]] & ~self.sample.after[runs])]
        after = self.sample.after[runs]
        return Slice(task, tuple(conditions), runs[~after], runs[after]) if is_sure else None

    def _choose(self, table: Floats) -> int | None:
        """The slice that best accounts for the change, if any is sure."""
        whole = table[..., :1]
        inside, outside = _change(table, whole).pooled(), _change(whole - table, whole).pooled()
        is_sure = inside.is_sure()
        gain = ratio(inside.amount**2, inside.base)
        gap = ratio(inside.amount, inside.base) - ratio(outside.amount, outside.base)
        spread = ratio(inside.variance, inside.base**2) + ratio(outside.variance, outside.base**2)
        stands_out = (gap**2 > DIFFERENT**2 * spread) & (outside.freedom > 0)
        # A new value that only took over some of the runs leaves the rest changed the other way.
        is_offset = _is_new(table).any(axis=0) & (outside.amount * inside.amount < -(inside.amount**2) / 2)
        fits = is_sure & ~is_offset & stands_out & ((gain > gain[0]) | ~is_sure[0])
        if not fits.any():
            return 0 if is_sure[0] else None
        gain[1:] *= [1 if dimension.label else MODEL_HANDICAP for dimension, _ in self.conditions]
        return int(np.argmax(gain * fits))


def _is_new(table: Floats) -> Mask:
    before, after = table[0]
    return np.asarray(before * 20 < after)


def _change(table: Floats, whole: Floats) -> Change:
    before, after = np.where(_is_new(table), whole[:, 0], table[:, 0]), table[:, 1]
    # A few runs can be alike by chance, so no slice is taken to vary less than its task did.
    least = ratio(_squares(whole[:, 0]), whole[3, 0])
    freedom = np.maximum(np.minimum(before[0], after[0]) - 1, 0)
    base = after[1] * (freedom > 0)
    earlier, later = ratio(before[2], before[1]), ratio(after[2], after[1])
    variance = sum(ratio(np.maximum(_squares(side), least * side[3]), side[1] ** 2) for side in (before, after))
    return Change((later - earlier) * base, variance * base**2, base, np.maximum(earlier, later) * base, freedom)


def _squares(side: Floats) -> Floats:
    """The sum of squared residuals around the side's level."""
    runs, base, amount, base_base, base_amount, amount_amount = side
    level = ratio(amount, base)
    return ratio(np.maximum(amount_amount - 2 * level * base_amount + level**2 * base_base, 0) * runs, runs - 1)
