"""The two sets of runs that are compared, as arrays with one entry for each run.

Totals are exact. Above `SAMPLE_RUNS`, the arrays hold a sample that favours costly runs, and each has a weight: the
number of runs that it stands for. The sample goes by a hash of the id, so a question always has the same answer.
"""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tailstop.core.events import NANOS_PER_USD
from tailstop.errors import TailstopError
from tailstop_collector.analytics.selection import Selection, moment
from tailstop_collector.ingest.upgrade import OUTDATED
from tailstop_collector.store import Store

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]

DEFAULT_PERIOD = "7d"
SAMPLE_RUNS = 10_000
MAX_TASKS = 200  # the costliest, as with the next
MAX_VALUES = 100  # of one label
MAX_LABELS = 12  # the most used


class Sides(NamedTuple):
    """Both sets of runs, as SQL."""

    where: str
    is_after: str
    params: dict[str, Any]
    times: tuple[datetime, datetime, datetime] | None  # where the periods begin, meet and end


def sides_of(selection: Selection, versus: str | None) -> Sides:
    if versus:
        return _sides_by_label(selection, versus)
    since, until = selection.window()
    until = until or datetime.now(UTC)
    since = since or until - (datetime.now(UTC) - moment(DEFAULT_PERIOD))
    if since >= until:
        raise TailstopError("the period is empty: `since` must be before `until`, and in the past")
    try:
        start = since - (until - since)
    except OverflowError:
        raise TailstopError("the period is too long to have one before it") from None
    where, params = replace(selection, since=start.isoformat()).where()
    return Sides(where, "started_at >= $split", params | {"split": since}, (start, since, until))


def _sides_by_label(selection: Selection, versus: str) -> Sides:
    name, equals, value = versus.partition("=")
    if not (name and equals):
        raise TailstopError(f'versus "{versus}" needs the form label=value, such as release=v1')
    labels = selection.label or []
    if versus in labels:
        raise TailstopError(f'"{versus}" is on both sides of the comparison')
    chosen = [label for label in labels if label.startswith(f"{name}=")]
    where, params = replace(selection, label=[label for label in labels if label not in chosen]).where()
    params |= {"versus_name": name, "versus_value": value}
    if chosen:
        where += " AND labels[$versus_name] IN ($versus_value, $chosen_value)"
        params["chosen_value"] = chosen[-1].partition("=")[2]
    return Sides(where, "coalesce(labels[$versus_name] <> $versus_value, true)", params, None)


def totals_of(store: Store, sides: Sides) -> list[dict[str, Any]]:
    """A row for each task on each side."""
    sql = f"""SELECT task, {sides.is_after} AS is_after, count(*) AS run_count,
            CAST(sum(cost_nanos) AS DOUBLE) AS nanos, count(*) FILTER (cost_estimated) AS estimated,
            count(*) FILTER ({OUTDATED}) AS outdated, epoch(min(started_at)) AS first_seconds,
            count(*) FILTER (cache_rate IS NULL AND steps > 0 AND NOT {OUTDATED}) AS cacheless
        FROM runs WHERE {sides.where} GROUP BY task, is_after"""
    return list(store.query(sql, sides.params).to_pylist())


@dataclass
class Dimension:
    """A label, or the model that a run spent most on."""

    label: str | None  # None for the model
    values: list[str]
    codes: Ints  # places in `values`; its length for a run with none of them


class Listed:
    """A column of lists, flattened."""

    def __init__(self, table: pa.Table, column: str) -> None:
        lists = table[column].combine_chunks()
        self.size, self.items = len(table), lists.flatten()
        self.run: Ints = pc.list_parent_indices(lists).to_numpy()

    def numbers(self, field: str) -> Floats:
        return np.asarray(self.items.field(field), np.float64)

    def names(self, field: str) -> tuple[list[str], Ints]:
        return _encoded(self.items.field(field))

    def is_of(self, kind: str) -> Mask:
        return np.asarray(pc.equal(self.items.field("kind"), kind), np.bool_)

    def total(self, field: str, chosen: Mask | bool = True) -> Floats:
        return sums(self.run, self.numbers(field) * chosen, self.size)


class Sample:
    def __init__(self, store: Store, sides: Sides, totals: list[dict[str, Any]]) -> None:
        table = _drawn(store, sides, totals)
        self.size = len(table)
        self.ids = table["id"]
        self.tasks, self.task = _encoded(table["task"].combine_chunks())
        self.after = np.asarray(table["is_after"], np.bool_)
        self.usd = np.asarray(table["cost_nanos"], np.float64) / NANOS_PER_USD
        self.steps = np.asarray(table["steps"], np.float64)
        self.reports_cache = np.asarray(table["cache_rate"].is_valid(), np.bool_)
        self.parts, self.waste, self.models = (Listed(table, name) for name in ("parts", "waste", "model_spend"))
        self.counts = np.zeros((len(self.tasks), 2))  # exact, by task and side
        places = {task: place for place, task in enumerate(self.tasks)}
        for row in totals:
            if row["task"] in places:
                self.counts[places[row["task"]], int(row["is_after"])] = row["run_count"]
        cell, weight = self.task * 2 + self.after, 1 / np.asarray(table["chance"], np.float64)
        self.weight = weight * ratio(self.counts.ravel(), sums(cell, weight, self.counts.size))[cell]
        self.model = self._main_models()
        self.dimensions = [*self._labels(table["labels"].combine_chunks()), self.model]

    def _main_models(self) -> Dimension:
        models = self.models
        order = np.argsort(models.numbers("input_nanos") + models.numbers("output_nanos"), kind="stable")
        names, codes = models.names("name")
        return self._dimension(None, names, models.run[order], codes[order])

    def _labels(self, labels: pa.MapArray) -> list[Dimension]:
        offsets = np.asarray(labels.offsets)
        run, used = np.repeat(np.arange(self.size), np.diff(offsets)), slice(offsets[0], offsets[-1])
        (names, name), (values, value) = _encoded(labels.keys[used]), _encoded(labels.items[used])
        common = np.argsort(-np.bincount(name), kind="stable")[:MAX_LABELS]
        return [self._dimension(names[one], values, run[name == one], value[name == one]) for one in common]

    def _dimension(self, label: str | None, values: list[str], runs: Ints, codes: Ints) -> Dimension:
        spent = sums(codes, (self.usd * self.weight)[runs], len(values))
        kept = np.argsort(-spent, kind="stable")[: min(MAX_VALUES, np.count_nonzero(spent))]
        places, of_run = np.full(len(values), len(kept)), np.full(self.size, len(kept))
        places[kept] = np.arange(len(kept))
        of_run[runs] = places[codes]
        return Dimension(label, [values[one] for one in kept], of_run)


def _drawn(store: Store, sides: Sides, totals: list[dict[str, Any]]) -> pa.Table:
    spent: dict[str, float] = {}
    for row in totals:
        spent[row["task"]] = spent.get(row["task"], 0) + row["nanos"]
    where, params = sides.where, dict(sides.params)
    if len(spent) > MAX_TASKS:
        where += " AND task IN (SELECT unnest($tasks))"
        params["tasks"] = sorted(spent, key=lambda task: -spent[task])[:MAX_TASKS]
    chance = "1"
    if (runs := sum(row["run_count"] for row in totals)) > SAMPLE_RUNS:
        chance = "least(1, $for_each + $by_cost * CAST(cost_nanos AS DOUBLE))"
        params |= {"for_each": SAMPLE_RUNS / 2 / runs, "by_cost": SAMPLE_RUNS / 2 / sum(spent.values())}
        where += f" AND id_key % 16777216 < 16777216 * {chance}"
    sql = f"""SELECT id, task, {sides.is_after} AS is_after, CAST({chance} AS DOUBLE) AS chance, labels, steps,
        cost_nanos, cache_rate, parts, waste, model_spend FROM runs WHERE {where}"""
    return store.query(sql, params)


def _encoded(texts: pa.Array) -> tuple[list[str], Ints]:
    """In alphabetical order, so that ties do not depend on the order of the store's rows."""
    names = pc.unique(texts).sort()
    return names.to_pylist(), np.asarray(pc.index_in(texts, names), np.intp)


def sums(places: Ints, values: Floats, size: int) -> Floats:
    return np.bincount(places, values, size).astype(np.float64, copy=False)


def ratio(top: Floats, bottom: Floats, otherwise: float = 0.0) -> Floats:
    shape = np.broadcast_shapes(np.shape(top), np.shape(bottom))
    return np.divide(top, bottom, out=np.full(shape, otherwise, np.float64), where=bottom > 0)
