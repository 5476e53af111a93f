"""Learns, for each task, the thresholds that save most for the successful runs that they put at risk.

A threshold just above the longest success seen so far would kill the next one that is a little longer. So each
success counts as partly killed by a threshold near its peak, and the fewer there are, the wider "near" is.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tailstop.core.budgets import BUILT_IN_BUDGETS
from tailstop.core.loop_signs import SIGNS

Floats = NDArray[np.float64]
Thresholds = dict[str, float]  # a run is killed when a fact reaches its value

LONG_STEPS = 20  # caps fall hardest on long runs, so their risk has a bound of its own
LONG_RISK_TIMES = 3

# How widely a fact's logarithm is taken to vary, until runs show it.
_USUAL_SPREAD = {"steps": 0.5, "cost_usd": 0.9, "tokens": 0.9}
_SIGN_SPREAD = 0.5
_WIDTH = 1.7  # makes the expected false kills match those of held-out runs on public agent benchmarks
_LEVELS_APART = 1.1
_LOWEST_SIGN = 3
_LEAST_GAIN = 0.005  # of a task's wasted spend; less is not worth a line in the file

# Every task gets ceilings. Where no failure calls for a lower one, it lies this many times above the largest success.
_CEILING_LEAST_TIMES = 2
_CEILING_MOST_TIMES = {"steps": 4, "cost_usd": 8, "tokens": 8}
_CEILING_RISK_SHARE = 0.03
# A ceiling lifts the backstop in its measure, so it goes above the backstop only for runs that need it.
_BACKSTOP = {"steps": BUILT_IN_BUDGETS[0].max_steps, "cost_usd": BUILT_IN_BUDGETS[0].max_usd}


class Example(Struct):
    """One ended run. Spend is in nanodollars, or in tokens where models are free."""

    success: bool
    steps: int
    spend: float
    saved_now: float | None  # by the present rules; None when they do not kill it
    climbs: dict[str, tuple[list[float], list[float]]]  # by fact, each new peak and the spend by then

    def peak(self, fact: str) -> float:
        return self.climbs[fact][0][-1] if fact in self.climbs else 0

    def saved_by(self, fact: str, level: float) -> float | None:
        if self.peak(fact) < level:
            return None
        peaks, spends = self.climbs[fact]
        return self.spend - spends[bisect_left(peaks, level)]

    def saved(self, thresholds: Thresholds) -> float | None:
        savings = [self.saved_now, *(self.saved_by(fact, level) for fact, level in thresholds.items())]
        return max((saving for saving in savings if saving is not None), default=None)


class Options:
    """Every threshold that one task could have, with its risk to each success and its saving on each failure."""

    def __init__(self, examples: Sequence[Example], spend_fact: str) -> None:
        self.good = [example for example in examples if example.success]
        self.bad = [example for example in examples if not example.success]
        self.long = np.array([example.steps >= LONG_STEPS for example in self.good], dtype=float)
        self.wasted = sum(example.spend for example in self.bad)
        self.choices: list[tuple[str, float]] = []
        risks, savings = [], []
        for fact in ("steps", spend_fact, *SIGNS):
            peaks = np.array([example.peak(fact) for example in self.good], dtype=float)
            levels = self._levels(fact, peaks)
            self.choices += [(fact, level) for level in levels]
            risks.append(_risks(fact, peaks, np.array(levels, dtype=float)))
            savings += [[example.saved_by(fact, level) or 0.0 for example in self.bad] for level in levels]
        self.risks = np.concatenate(risks)
        self.savings = np.array(savings, dtype=float).reshape(len(self.choices), len(self.bad))

    def _levels(self, fact: str, peaks: Floats) -> list[float]:
        if fact in SIGNS:
            highest = max((example.peak(fact) for example in self.bad), default=0)
            return list(range(_LOWEST_SIGN, int(min(highest + 1, SIGNS[fact].high_at))))
        if not peaks.any():
            return []
        most = min(_CEILING_MOST_TIMES[fact] * peaks.max(), _BACKSTOP.get(fact) or math.inf)
        low, high = float(np.median(peaks[peaks > 0])), max(most, _CEILING_LEAST_TIMES * peaks.max())
        levels = high / _LEVELS_APART ** np.arange(math.log(high / low, _LEVELS_APART) - 1)
        return sorted({float(f"{level:.2g}") if fact == "cost_usd" else math.ceil(level) for level in levels})


class _Plan:
    """The thresholds chosen for one task so far."""

    def __init__(self, options: Options, rate: float, gain_per_spend: float) -> None:
        self.options, self.gain_per_spend = options, gain_per_spend
        self.thresholds: Thresholds = {}
        self.risk = np.array([example.saved_now is not None for example in options.good], dtype=float)
        self.saved = np.array([example.saved_now or 0.0 for example in options.bad], dtype=float)
        self._weigh()
        for fact in _USUAL_SPREAD:
            self._set_ceiling(fact, rate)

    def _set_ceiling(self, fact: str, rate: float) -> None:
        options = self.options
        least = _CEILING_LEAST_TIMES * max(example.peak(fact) for example in options.good)
        choices = [index for index, (name, level) in enumerate(options.choices) if name == fact]
        if choices:
            high = (index for index in choices if options.choices[index][1] >= least)
            safe = (index for index in high if options.risks[index].mean() <= _CEILING_RISK_SHARE * rate)
            self.take(next(safe, choices[-1]))

    def take(self, index: int) -> None:
        fact, level = self.options.choices[index]
        self.thresholds[fact] = level
        self.risk = np.maximum(self.risk, self.options.risks[index])
        self.saved = np.maximum(self.saved, self.options.savings[index])
        self._weigh()

    def _weigh(self) -> None:
        more_risk = np.maximum(self.options.risks - self.risk, 0)
        self.more_risk, self.more_long_risk = more_risk.sum(axis=1), more_risk @ self.options.long
        more_saved = np.maximum(self.options.savings - self.saved, 0).sum(axis=1)
        worthwhile = more_saved > _LEAST_GAIN * self.options.wasted
        self.worth = worthwhile * more_saved * self.gain_per_spend / (self.more_risk + self.more_long_risk + 0.01)

    def best(self, room: float, long_room: float) -> tuple[float, int]:
        worth = self.worth * (self.more_risk <= room) * (self.more_long_risk <= long_room)
        return float(worth.max()), int(worth.argmax())


def learn(tasks: Mapping[str, Options], rate: float, boldness: float) -> dict[str, Thresholds]:
    """Spends a share, `boldness`, of the false kills that the rate still allows, where that saves most.

    Half of the aim is the share of all wasted spend, and half the mean share over tasks, so that cheap tasks count too.
    """
    wasted = sum(options.wasted for options in tasks.values())
    plans = {
        task: _Plan(options, rate, 1 / wasted + 1 / (options.wasted * len(tasks)) if options.wasted else 0)
        for task, options in tasks.items()
        if options.choices
    }
    room = boldness * sum((rate - plan.risk).sum() for plan in plans.values())
    long_room = boldness * sum((LONG_RISK_TIMES * rate - plan.risk) @ plan.options.long for plan in plans.values())
    best = {task: plan.best(room, max(0, long_room)) for task, plan in plans.items()}
    while best:
        task = max(best, key=best.__getitem__)
        plan, promised = plans[task], best[task]
        # What a task's best move was worth is an upper bound, since room only shrinks.
        worth, index = best[task] = plan.best(room, max(0, long_room))
        if not worth:
            del best[task]
        elif best[task] == promised:
            room, long_room = room - plan.more_risk[index], long_room - plan.more_long_risk[index]
            plan.take(index)
            best[task] = plan.best(room, max(0, long_room))
    return {task: plan.thresholds for task, plan in plans.items()}


def _risks(fact: str, peaks: Floats, levels: Floats) -> Floats:
    """For each level and each success, the chance that another run like it reaches the level."""
    if fact in SIGNS:
        spread, peaks = _SIGN_SPREAD, np.maximum(peaks, 1)
    else:
        logs = np.log(peaks[peaks > 0])
        seen = float(logs.var()) * len(logs) if len(logs) else 0
        spread = math.sqrt((seen + 3 * _USUAL_SPREAD[fact] ** 2) / (len(logs) + 3))
    width = _WIDTH * spread * len(peaks) ** (-1 / 3)
    risks: Floats = np.minimum(1, peaks[None, :] / levels[:, None]) ** (1 / width)
    return risks
