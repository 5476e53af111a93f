"""Whether one set of runs is surely worse than another: the release gate.

Agents' costs are heavy-tailed, so a test that assumes a bell curve would raise false alarms. Each check here is a rank,
count or permutation test of "the first is at most `worse_by` worse than the second". They share one chance in twenty of
a false alarm between them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tailstop.errors import TailstopError
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store import Store

FALSE_ALARMS = 0.05
FEWEST_RUNS = 10
PERMUTATIONS = 2000
MOST_PERMUTED = 2000  # runs of each side; more are sampled
DIFFERENT_MIX = 0.2  # the share of runs that would have to change task for the sides to match
Z_95 = NormalDist().inv_cdf(0.975)

Values = NDArray[np.float64]


class Estimate(Struct):
    """A figure with its 95% interval. An end is null when there are too few runs to bound it."""

    value: float
    low: float | None
    high: float | None


class Figure(Struct):
    name: str
    first: Estimate
    second: Estimate
    worse: bool  # surely, by the given share


class Side(Struct):
    label: str
    runs: int
    running: int  # these count as far as they have got
    estimated_runs: int


class Comparison(Struct):
    first: Side
    second: Side
    worse_by: float
    figures: list[Figure]
    worse: bool
    too_few: bool  # so nothing was tested
    different_tasks: bool  # so a difference may come from the mix of tasks


class Sample(Struct):
    """One number for each run. `failed` leaves out those that are still running."""

    steps: Values
    cost_usd: Values
    looped: Values
    failed: Values


def compare(store: Store, selection: Selection, first: str, second: str, worse_by: float) -> Comparison:
    """`first` and `second` are labels, as in `release=v2`."""
    if first == second:
        raise TailstopError(f'both sides are "{first}"; name two different sets of runs')
    (side, sample, tasks), (other_side, other, other_tasks) = (_load(store, selection, one) for one in (first, second))
    figures = figures_of(sample, other, worse_by)
    moved = sum(abs(tasks.get(task, 0) - other_tasks.get(task, 0)) for task in tasks | other_tasks) / 2
    return Comparison(
        first=side,
        second=other_side,
        worse_by=worse_by,
        figures=figures,
        worse=any(figure.worse for figure in figures),
        too_few=min(side.runs, other_side.runs) < FEWEST_RUNS,
        different_tasks=moved > DIFFERENT_MIX,
    )


def figures_of(first: Sample, second: Sample, worse_by: float) -> list[Figure]:
    factor = 1 + worse_by
    rows: list[tuple[str, Estimate, Estimate, float | None]] = []  # the last is the test's p-value
    for measure in ("steps", "cost_usd"):
        ours, theirs = getattr(first, measure), getattr(second, measure)
        for name, estimate, test in _STATISTICS:
            chance = test(ours, theirs * factor) if test else None
            rows.append((f"{name}({measure})", estimate(ours), estimate(theirs), chance))
    rows.append(
        ("loop_rate", _rate(first.looped), _rate(second.looped), _more_often(first.looped, second.looped, factor))
    )
    if len(first.failed) and len(second.failed):
        chance = _more_often(first.failed, second.failed, factor)
        rows.append(("success_rate", _rate(1 - first.failed), _rate(1 - second.failed), chance))
    enough = min(len(first.steps), len(second.steps)) >= FEWEST_RUNS
    level = FALSE_ALARMS / sum(row[3] is not None for row in rows)
    return [Figure(name, a, b, enough and chance is not None and chance <= level) for name, a, b, chance in rows]


def _load(store: Store, selection: Selection, label: str) -> tuple[Side, Sample, dict[str, float]]:
    """Also gives each task's share of the runs."""
    where, parameters = replace(selection, label=[*(selection.label or []), label]).where()
    columns = """task, steps, cost_usd, looped, cost_estimated, status = 'running' AND outcome IS NULL AS running,
        coalesce(outcome = 'success', status = 'finished') AS succeeded"""
    table = store.query(f"SELECT {columns} FROM runs WHERE {where} ORDER BY id_key", parameters)
    if not len(table):
        raise TailstopError(f'no run has the label "{label}"' + " and matches the filters" * (selection != Selection()))

    def column(name: str) -> Any:
        return table[name].to_numpy().astype(np.float64)

    running = column("running") > 0
    sample = Sample(column("steps"), column("cost_usd"), column("looped"), 1 - column("succeeded")[~running])
    tasks = {found["values"]: found["counts"] / len(table) for found in table["task"].value_counts().to_pylist()}
    return Side(label, len(table), int(running.sum()), int(column("cost_estimated").sum())), sample, tasks


# Intervals


def _mean(values: Values) -> Estimate:
    """The interval is the normal one, so it is too narrow while a long tail has not shown yet."""
    mean = float(values.mean())
    if len(values) < FEWEST_RUNS:
        return Estimate(mean, None, None)
    margin = Z_95 * float(values.std(ddof=1)) / math.sqrt(len(values))
    return Estimate(mean, max(mean - margin, 0), mean + margin)


def _percentile(share: float) -> Callable[[Values], Estimate]:
    """Nearest-rank, as on the Tail page. The interval's ends are real runs too."""

    def estimate(values: Values) -> Estimate:
        ordered, count = np.sort(values), len(values)
        margin = Z_95 * math.sqrt(count * share * (1 - share))

        def at(rank: int) -> float | None:
            return float(ordered[rank - 1]) if 1 <= rank <= count else None

        middle = float(ordered[math.ceil(round(count * share, 9)) - 1])
        return Estimate(middle, at(math.floor(count * share - margin)), at(math.ceil(count * share + margin) + 1))

    return estimate


def _rate(events: Values) -> Estimate:
    """With Wilson's interval."""
    count, rate = len(events), float(events.mean())
    middle = count * rate + Z_95**2 / 2
    margin = Z_95 * math.sqrt(count * rate * (1 - rate) + Z_95**2 / 4)
    return Estimate(rate, max(middle - margin, 0) / (count + Z_95**2), min((middle + margin) / (count + Z_95**2), 1))


# Tests. Each gives the chance of a difference this large, if the first is in truth no worse.


def _usually_larger(first: Values, second: Values) -> float:
    """Mann and Whitney's rank test."""
    pooled = np.concatenate([first, second])
    _, group, sizes = np.unique(pooled, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(sizes) - (sizes - 1) / 2)[group]
    variance = len(first) * len(second) * float(ranks.var()) / (len(pooled) - 1)
    excess = float(ranks[: len(first)].sum()) - len(first) * float(ranks.mean())
    return NormalDist().cdf(-excess / math.sqrt(variance)) if variance else 1.0


def _larger_mean(first: Values, second: Values) -> float:
    """A permutation test. Its seed is fixed, so that the same runs always get the same answer."""
    first, second = first[:MOST_PERMUTED], second[:MOST_PERMUTED]
    if first.mean() <= second.mean():
        return 1.0
    pooled, dice = np.concatenate([first, second]), np.random.default_rng(0)
    sums = dice.permuted(np.tile(pooled, (PERMUTATIONS, 1)), axis=1)[:, : len(first)].sum(axis=1)
    return (1 + int((sums >= first.sum() * (1 - 1e-12)).sum())) / (1 + PERMUTATIONS)


def _longer_tail(first: Values, second: Values) -> float:
    """Whether the first has more than its share of the runs above both sides' joint p95."""
    edge = np.quantile(np.concatenate([first, second]), 0.95, method="inverted_cdf")
    return _fisher(int((first > edge).sum()), len(first), int((second > edge).sum()), len(second))


def _more_often(first: Values, second: Values, factor: float) -> float:
    return _fisher(int(first.sum() / factor), len(first), int(second.sum()), len(second))


def _fisher(events: int, runs: int, other_events: int, other_runs: int) -> float:
    """Fisher's exact test, one-sided."""

    def log_ways(total: int, chosen: int) -> float:
        return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)

    both = events + other_events
    all_ways = log_ways(runs + other_runs, both)
    ours = range(events, min(both, runs) + 1)
    return sum(math.exp(log_ways(runs, count) + log_ways(other_runs, both - count) - all_ways) for count in ours)


# p99 is shown and not tested, since few sets of runs are large enough to tell it from p95.
_STATISTICS: list[tuple[str, Callable[[Values], Estimate], Callable[[Values, Values], float] | None]] = [
    ("mean", _mean, _larger_mean),
    ("p50", _percentile(0.5), _usually_larger),
    ("p95", _percentile(0.95), _longer_tail),
    ("p99", _percentile(0.99), None),
]
