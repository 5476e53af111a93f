"""Why the spend changed between two sets of runs, as causes that add up.

`sample.py` reads the runs' rows, and `factors.py` writes each run's cost as a function of factors. `search.py` finds
the slices in which a factor moved, and `volume.py` those with more or fewer runs. `findings.py` prices each. Here,
findings of one kind and place become a cause. Whatever is too slight or too unsure is left in `other_usd`.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.format import plural
from tailstop_collector.analytics.explain.factors import Kind
from tailstop_collector.analytics.explain.findings import Finding, findings_in
from tailstop_collector.analytics.explain.sample import SAMPLE_RUNS, Sample, Sides, sides_of, totals_of
from tailstop_collector.analytics.explain.search import Condition
from tailstop_collector.analytics.explain.stories import main_model, story_of
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store import Store

LEAST_SHARE = 0.01  # of the larger side's spend
MOST_RUNS = 0.8  # a cause needs no task if its tasks have this share of the runs that meet its other conditions


class Where(Struct, omit_defaults=True):
    task: str | None = None
    model: str | None = None
    tool: str | None = None
    labels: dict[str, str] = {}


class Cause(Struct):
    kind: Kind
    where: Where
    usd: float
    story: str


class Explanation(Struct):
    before_usd: float
    after_usd: float
    causes: list[Cause]
    other_usd: float
    before_runs: int
    after_runs: int
    estimated_runs: int  # whose cost is partly an estimate
    before_since: datetime | None  # this and the next are null with `versus`
    since: datetime | None
    not_known: list[str]


class Place(NamedTuple):
    kind: Kind
    tool: str | None
    conditions: tuple[Condition, ...]
    is_rise: bool
    is_outlier: bool


def explain(store: Store, selection: Selection, versus: str | None = None) -> Explanation:
    """Against the equally long period before, or against the runs that have the label `versus`."""
    sides = sides_of(selection, versus)
    totals = totals_of(store, sides)
    before, after = ([row for row in totals if bool(row["is_after"]) == side] for side in (False, True))
    before_usd, after_usd = (_sum(rows, "nanos") / NANOS_PER_USD for rows in (before, after))
    causes = []
    if (spent := max(before_usd, after_usd)) and (sample := Sample(store, sides, totals)).size:
        causes = sorted(_causes(sample, LEAST_SHARE * spent), key=lambda cause: -abs(cause.usd))
    return Explanation(
        before_usd=before_usd,
        after_usd=after_usd,
        causes=causes,
        other_usd=after_usd - before_usd - sum(cause.usd for cause in causes),
        before_runs=_sum(before, "run_count"),
        after_runs=_sum(after, "run_count"),
        estimated_runs=_sum(totals, "estimated"),
        before_since=sides.times and sides.times[0],
        since=sides.times and sides.times[1],
        not_known=list(_not_known(sides, totals, before)),
    )


def _sum(rows: list[dict[str, Any]], column: str) -> Any:
    return sum(row[column] for row in rows)


def _causes(sample: Sample, least_usd: float) -> Iterator[Cause]:
    places = defaultdict(list)
    for one in findings_in(sample):
        conditions = tuple(sorted(one.slice.conditions, key=str))
        if one.usd:
            places[Place(one.kind, one.tool, conditions, one.usd > 0, one.is_outlier)].append(one)
    for place, findings in places.items():
        by_task: dict[str | None, list[Finding]] = defaultdict(list)
        shared = _shared_conditions(sample, place, findings)
        for one in findings:
            by_task[one.slice.task if shared is None else None].append(one)
        conditions = place.conditions if shared is None else shared
        labels = {label: value for label, value in conditions if label}
        for task, alike in by_task.items():
            if abs(usd := sum(one.usd for one in alike)) >= least_usd:
                where = Where(task, dict(conditions).get(None), place.tool, labels)
                yield Cause(place.kind, where, usd, story_of(sample, alike, task, conditions))


def _shared_conditions(sample: Sample, place: Place, findings: list[Finding]) -> tuple[Condition, ...] | None:
    """Conditions that locate these findings without naming their tasks, if there are any."""
    if place.is_outlier or len({one.slice.task for one in findings}) < 2:
        return None
    found = np.zeros(sample.size, np.bool_)
    for one in findings:
        found[one.slice.after] = found[one.slice.before] = True
    options = [place.conditions]
    if place.kind in ("price", "cache") and (model := main_model(sample, np.flatnonzero(found & sample.after))):
        options.append(((None, model), *(one for one in place.conditions if one[0])))
    factor = findings[0].factor
    for conditions in options:
        meets = sample.after & (factor.base > 0) if factor else np.ones(sample.size, np.bool_)
        eligible = sample.weight[meets & found].sum()
        for dimension in sample.dimensions:
            if (value := dict(conditions).get(dimension.label)) is not None:
                meets &= dimension.codes == dimension.values.index(value)
        if sample.weight[meets & found].sum() >= MOST_RUNS * max(sample.weight[meets].sum(), eligible):
            return conditions
    return None


def _not_known(sides: Sides, totals: list[dict[str, Any]], before: list[dict[str, Any]]) -> Iterator[str]:
    if totals and not before:
        yield "There are no earlier runs to compare with." if sides.times else "No run has the label of `versus`."
    elif sides.times and _sum(before, "run_count") >= 20:
        start, split = sides.times[0].timestamp(), sides.times[1].timestamp()
        if min(row["first_seconds"] for row in before) > (start + split) / 2:
            yield "The first half of the earlier period has no runs. If none were recorded then, the rise is too large."
    if runs := _sum(totals, "cacheless"):
        yield f"Cache misses are not known for {plural(runs, 'run')}, whose spans have no cache counts."
    if runs := _sum(totals, "outdated"):
        yield f"The parts of {plural(runs, 'run')} from before the upgrade are still being worked out."
    if _sum(totals, "run_count") > SAMPLE_RUNS:
        yield f"The totals are exact. The causes are estimated from a sample of about {SAMPLE_RUNS:,} runs."
