"""Putting dollars on each change that the searches find."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tailstop_collector.analytics.explain.factors import KINDS, CostModel, Factor, Kind, Levels
from tailstop_collector.analytics.explain.sample import Floats, Ints, Sample, ratio, sums
from tailstop_collector.analytics.explain.search import Search, Slice
from tailstop_collector.analytics.explain.volume import volume_slices

# A run is a cause by itself if it cost this many times the costliest of its task on the other side.
OUTLIER_TIMES = 10
WASTEFUL_OUTLIER_TIMES = 3  # if most of that went on a loop or on errors
OUTLIER_PEERS = 10  # the other side needs this many runs


@dataclass
class Finding:
    kind: Kind
    slice: Slice
    factor: Factor | None = None  # None for the number of runs
    usd: float = 0.0
    is_outlier: bool = False

    @property
    def tool(self) -> str | None:
        return self.factor.tool if self.factor else None


def findings_in(sample: Sample) -> list[Finding]:
    model, volumes = CostModel(sample), list(volume_slices(sample))
    weight = _at_equal_volume(sample, volumes)
    moves = [(factor, found) for factor in model.factors for found in Search(sample, factor, weight).slices()]
    # Two changes in one run multiply. Setting them back in both orders shares that between them.
    forward, usd = _set_back(model, moves, weight)
    backward, _ = _set_back(model, moves[::-1], weight)
    findings = [
        Finding(KINDS[factor.name], found, factor, (one + other) / 2)
        for (factor, found), one, other in zip(moves, forward, backward[::-1], strict=True)
    ]
    _credit_history_to_steps(findings)
    findings += _outliers(model, usd)
    return findings + [Finding("runs", found, usd=_volume_usd(sample, found, usd)) for found in volumes]


def _at_equal_volume(sample: Sample, volumes: list[Slice]) -> Floats:
    """Weights without the changes in volume, so that more runs from a costly customer are not also longer runs."""
    weight = sample.weight.copy()
    for found in volumes:
        fewer, more = sorted((found.before, found.after), key=lambda runs: sample.weight[runs].sum())
        if found.conditions:
            weight[more] *= weight[fewer].sum() / weight[more].sum()
    return weight


def _set_back(model: CostModel, moves: list[tuple[Factor, Slice]], weight: Floats) -> tuple[list[float], Floats]:
    """The dollars of each move, and what each run would have cost without any."""
    sample, usd, dollars = model.sample, model.sample.usd.copy(), []
    levels: Levels = {}
    for factor, found in moves:
        runs = found.after
        earlier, later = (_means(sample, factor, side, weight)[sample.task[runs]] for side in (found.before, runs))
        level = factor.level[runs]
        # A level that fell may now be zero, which no multiple brings back.
        restored = np.where(later > earlier / 100, level * ratio(earlier, later), level + earlier - later)
        if factor.name in ("misses", "cold_start", "errors", "loops"):
            restored = np.where(later > earlier, restored, level + earlier - later)
        levels.setdefault(factor, factor.level.copy())[runs] = np.where(np.isnan(earlier), level, restored)
        without = model.usd(levels, runs)
        dollars.append(float((usd[runs] - without) @ sample.weight[runs]))
        usd[runs] = without
    return dollars, usd


def _means(sample: Sample, factor: Factor, runs: Ints, weight: Floats) -> Floats:
    """By task. NaN for a task with none of these runs."""
    task, base, size = sample.task[runs], factor.base[runs] * weight[runs], len(sample.tasks)
    return ratio(sums(task, factor.level[runs] * base, size), sums(task, base, size), np.nan)


def _credit_history_to_steps(findings: list[Finding]) -> None:
    """A longer run that is trimmed keeps a smaller share of its history. That is no change of its own."""
    lengths = [one for one in findings if one.kind in ("steps", "loops", "tool_errors")]
    for finding in findings:
        if finding.factor and finding.factor.name == "history":
            for other in lengths:
                if np.isin(finding.slice.after, other.slice.after).mean() > 0.5:
                    other.usd, finding.usd = other.usd + finding.usd, 0.0


def _volume_usd(sample: Sample, found: Slice, usd: Floats) -> float:
    """Each task's added or missing runs, at what a run costs on the side that has more."""
    size = len(sample.tasks)
    sides = found.before, found.after
    before, after = (sums(sample.task[runs], sample.weight[runs], size) for runs in sides)
    spent = [sums(sample.task[runs], (sample.weight * usd)[runs], size) for runs in sides]
    return float((after - before) @ ratio(np.where(after > before, spent[1], spent[0]), np.maximum(before, after)))


def _outliers(model: CostModel, usd: Floats) -> Iterator[Finding]:
    """One runaway is too few for any test, yet may be most of the bill. What it explains is taken out of `usd`."""
    sample = model.sample
    cell, most = sample.task * 2 + sample.after, np.zeros(sample.counts.size)
    np.maximum.at(most, cell, usd)
    times = ratio(usd, most[cell ^ 1]) * (sample.counts.ravel()[cell ^ 1] >= OUTLIER_PEERS)
    for run in np.flatnonzero(times > WASTEFUL_OUTLIER_TIMES).tolist():
        peers, alone = np.flatnonzero(cell == cell[run] ^ 1), np.array([run])
        factor = max(model.wastes, key=lambda waste: waste.level[run])
        if factor.level[run] < 1:
            if times[run] < OUTLIER_TIMES:
                continue
            factor = min(model.factors, key=lambda one: _usd_if_usual(model, one, run, peers))
        usual = np.average(usd[peers], weights=sample.weight[peers])
        excess = float((usd[run] - usual) * sample.weight[run]) * (1 if sample.after[run] else -1)
        usd[run] = usual
        before, after = (peers, alone) if sample.after[run] else (alone, peers)
        found = Slice(sample.tasks[sample.task[run]], (), before, after)
        yield Finding(KINDS[factor.name], found, factor, excess, is_outlier=True)


def _usd_if_usual(model: CostModel, factor: Factor, run: int, peers: Ints) -> float:
    usual = np.nan_to_num(_means(model.sample, factor, peers, model.sample.weight))[model.sample.task]
    return float(model.usd({factor: usual}, np.array([run]))[0]) if factor.base[run] else np.inf
