"""Finding where the number of runs changed by more than chance would change it."""

from collections.abc import Iterator

import numpy as np

from tailstop_collector.analytics.explain.sample import Floats, Ints, Sample, ratio
from tailstop_collector.analytics.explain.search import (
    DIFFERENT,
    MAX_SLICES,
    SURE,
    SURE_WITH_CONDITION,
    Condition,
    Slice,
    conditions_of,
    tabulate,
)

FEW_RUNS = 3  # a task that comes or goes with fewer may only be a rare one


def volume_slices(sample: Sample) -> Iterator[Slice]:
    """No run is in two of them."""
    calm = np.zeros(sample.size, np.bool_)
    for task, (before, after) in enumerate(sample.counts):
        runs, name = np.flatnonzero(sample.task == task), sample.tasks[task]
        is_alone = not sample.counts.sum(axis=0).all()
        if min(before, after) == 0 and (before + after >= FEW_RUNS or is_alone):
            yield _slice(sample, name, (), runs)
        elif found := list(_slices_in(sample, name, runs)):
            yield from found
        else:
            calm[runs] = True
    if len(np.unique(sample.task[calm])) > 1:
        yield from _slices_in(sample, None, np.flatnonzero(calm))


def _slices_in(sample: Sample, task: str | None, runs: Ints) -> Iterator[Slice]:
    # A release or a model takes runs over from another. It does not bring them.
    dimensions = [one for one in sample.dimensions if one.label not in (None, "release")]
    conditions, is_exact = conditions_of(dimensions), True
    for _ in range(MAX_SLICES):
        weight = sample.weight[runs]
        if not (len(runs) and conditions):
            break
        counts, variances = tabulate(sample, dimensions, runs, np.array([weight, weight**2])).sum(axis=2)
        if not (place := _choose(counts, variances, [dimension.label for dimension, _ in conditions])):
            break
        dimension, code = conditions[place - 1]
        chosen = dimension.codes[runs] == code
        yield _slice(sample, task, ((dimension.label, dimension.values[code]),), runs[chosen])
        runs, is_exact = runs[~chosen], False
    rest = _slice(sample, task, (), runs)
    change = sample.weight[rest.after].sum() - sample.weight[rest.before].sum()
    if change**2 > SURE**2 * (sample.weight[runs] ** (1 if is_exact else 2)).sum():
        yield rest


def _choose(counts: Floats, variances: Floats, labels: list[str | None]) -> int | None:
    """The slice that changed by itself and leaves the least change outside it. Counts vary as Poisson's do."""
    change, variance = counts[1] - counts[0], variances.sum(axis=0)
    is_sure = change**2 > SURE_WITH_CONDITION**2 * variance
    outside, outside_variance = counts[:, :1] - counts, variances[:, :1] - variances
    growth = ratio(outside[1], outside[0])
    beyond_growth = counts[1] - growth * counts[0]
    share = ratio(counts[0], outside[0])
    spread = (
        variances[1] + growth**2 * variances[0] + share**2 * (outside_variance[1] + growth**2 * outside_variance[0])
    )
    fits = is_sure & (outside[0] > 0) & (beyond_growth * np.sign(change) > DIFFERENT * np.sqrt(np.abs(spread)))
    # One that comes or goes may be another's new name, unless the total moved with it.
    is_new = counts.min(axis=0) * 20 < counts.max(axis=0)
    fits &= ~is_new | (change[0] * np.sign(change) > DIFFERENT * np.sqrt(variance[0]))
    of_label, is_moved = np.array(["", *labels]), change**2 > DIFFERENT**2 * variance
    for place in np.flatnonzero(fits):
        opposed = (of_label == of_label[place]) & is_moved & (change * change[place] < 0)
        fits[place] = abs(change[opposed].sum()) < abs(change[place]) / 2
    return int(np.argmax(ratio(change**2, variance) * fits)) if fits.any() else None


def _slice(sample: Sample, task: str | None, conditions: tuple[Condition, ...], runs: Ints) -> Slice:
    after = sample.after[runs]
    return Slice(task, conditions, runs[~after], runs[after])
