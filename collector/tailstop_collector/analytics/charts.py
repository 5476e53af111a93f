"""Many runs, in bins and breakdowns whose size does not grow with the store."""

import math
from bisect import bisect_right
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.runs import RunSummary
from tailstop_collector.analytics.baselines import MIN_RUNS, RECENT_RUNS
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store import Store
from tailstop_collector.store.tables import Parameters

Measure = Literal["steps", "cost_usd"]

# Ten bins a decade, near even on a log scale. Each edge has two significant digits, so it can be typed into a filter.
EDGES = sorted(
    {-(-digits * 10**power // 10) for power in range(19) for digits in (10, 13, 16, 20, 25, 32, 40, 50, 63, 80)}
)
WHOLE_UNITS: dict[Measure, tuple[str, int]] = {"steps": ("steps", 1), "cost_usd": ("cost_nanos", NANOS_PER_USD)}

MINUTE, HOUR, DAY = 60, 3600, 86400
BUCKET_SECONDS = [1, 2, 5, 15, 30, MINUTE, 2 * MINUTE, 5 * MINUTE, 15 * MINUTE, 30 * MINUTE]
BUCKET_SECONDS += [HOUR, 2 * HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY, 28 * DAY, 364 * DAY]
FEW_BUCKETS, MAX_BUCKETS = 13, 36
RUNS_PER_BUCKET = 20  # with fewer, p95 and p99 are the same run


class Bin(Struct):
    low: float
    high: float  # not included
    runs: int = 0
    runaways: int = 0  # those that looped, hit a ceiling or were killed


class Distribution(Struct):
    zero: int  # runs at zero, which a log scale cannot show
    bins: list[Bin]


class Bucket(Struct):
    start: datetime
    end: datetime
    runs: int
    steps: list[int]  # p50, p95 and p99
    cost_usd: list[float]


class Share(Struct):
    worst_percent: int
    runs: int  # rounded up
    cost_usd: float
    least_usd: float  # the percentile at which these runs begin


class Yardstick(Struct):
    p50_steps: int
    p99_steps: int
    p50_cost_usd: float
    p99_cost_usd: float
    p99_context_tokens: int


def distribution(store: Store, selection: Selection, measure: Measure) -> Distribution:
    column, per_unit = WHOLE_UNITS[measure]
    where, parameters = selection.where()
    rows = store.query(
        f"""SELECT power, floor(amount / pow(10, power)) AS digits, count(*) AS runs,
               count(*) FILTER (runaway) AS runaways
        FROM (SELECT {column} AS amount, floor(log10(greatest({column}, 10))) - 1 AS power,
                     looped OR hit_ceiling OR status = 'killed' AS runaway FROM runs WHERE {where})
        GROUP BY power, digits""",
        parameters,
    )
    zero = 0
    bins: dict[int, Bin] = {}
    for row in rows.to_pylist():
        if index := bisect_right(EDGES, int(row["digits"]) * 10 ** int(row["power"])):
            found = bins.setdefault(index, Bin(EDGES[index - 1] / per_unit, EDGES[index] / per_unit))
            found.runs += row["runs"]
            found.runaways += row["runaways"]
        else:
            zero += row["runs"]
    return Distribution(zero, [bins[index] for index in sorted(bins)])


def bucket_seconds(store: Store, where: str, parameters: Parameters) -> int:
    [extent] = store.query(
        f"SELECT count(*) AS runs, epoch(max(started_at)) - epoch(min(started_at)) AS seconds FROM runs WHERE {where}",
        parameters,
    ).to_pylist()
    most = min(max(extent["runs"] // RUNS_PER_BUCKET, FEW_BUCKETS), MAX_BUCKETS)
    return next((each for each in BUCKET_SECONDS if (extent["seconds"] or 0) < each * most), BUCKET_SECONDS[-1])


def trend(store: Store, selection: Selection) -> list[Bucket]:
    where, parameters = selection.where()
    width = bucket_seconds(store, where, parameters)
    rows = store.query(
        f"""SELECT floor(epoch(started_at) / {width}) * {width} AS start, count(*) AS runs,
               quantile_disc(steps, [0.5, 0.95, 0.99]) AS step_marks,
               quantile_disc(cost_usd, [0.5, 0.95, 0.99]) AS cost_marks
        FROM runs WHERE {where} GROUP BY start ORDER BY start""",
        parameters,
    )
    since, until = selection.window()
    buckets = []
    for row in rows.to_pylist():
        start, end = _time(row["start"]), _time(row["start"] + width)
        ends = max(start, since or start), min(end, until or end)  # an interval never reaches outside the period
        buckets.append(Bucket(*ends, row["runs"], row["step_marks"], row["cost_marks"]))
    return buckets


def spend(store: Store, selection: Selection) -> list[Share]:
    """What the costliest 1%, 5%, 50% and 100% of runs spent."""
    where, parameters = selection.where()
    [whole] = store.query(
        f"""SELECT count(*) AS runs, quantile_disc(cost_usd, [0.99, 0.95, 0.5, 0.0]) AS marks
        FROM runs WHERE {where}""",
        parameters,
    ).to_pylist()
    if not whole["runs"]:
        return []
    marks = dict(zip((1, 5, 50, 100), whole["marks"], strict=True))
    sums = ", ".join(
        f"count(*) FILTER (cost_usd > $mark_{p}) AS runs_{p}, sum(cost_usd) FILTER (cost_usd > $mark_{p}) AS usd_{p}"
        for p in marks
    )
    [above] = store.query(
        f"SELECT {sums} FROM runs WHERE {where}", parameters | {f"mark_{p}": mark for p, mark in marks.items()}
    ).to_pylist()
    shares = []
    for percent, mark in marks.items():
        runs = math.ceil(whole["runs"] * percent / 100)
        # The rest of these runs cost exactly the percentile, so no sort is needed.
        shares.append(
            Share(percent, runs, (above[f"usd_{percent}"] or 0) + (runs - above[f"runs_{percent}"]) * mark, mark)
        )
    return shares


def yardstick(store: Store, run: RunSummary) -> Yardstick | None:
    """What a rule's baseline would be without this run, or None when its task has too little history."""
    rows = store.query(
        f"""SELECT quantile_disc(steps, 0.5) AS p50_steps, quantile_disc(steps, 0.99) AS p99_steps,
               quantile_disc(cost_usd, 0.5) AS p50_cost_usd, quantile_disc(cost_usd, 0.99) AS p99_cost_usd,
               quantile_disc(context_tokens, 0.99) AS p99_context_tokens
        FROM (SELECT steps, cost_usd, context_tokens FROM runs
              WHERE task = $task AND id != $id AND status IN ('finished', 'failed') AND steps + tool_calls > 0
              ORDER BY started_at DESC, id LIMIT {RECENT_RUNS})
        HAVING count(*) >= {MIN_RUNS}""",
        {"task": run.task, "id": run.id},
    )
    return next((Yardstick(**row) for row in rows.to_pylist()), None)


def _time(unix_seconds: float) -> datetime:
    return datetime.fromtimestamp(unix_seconds, UTC)


MAX_ROWS = 50
MAX_CHOICES = 200
MAX_VALUES_PER_LABEL = 20  # of the commonest, and as many of the newest


class ModelFigures(Struct):
    model: str
    runs: int
    calls: int
    errors: int
    tokens: int
    cost_usd: float
    p99_steps: int  # this and the rest are of the whole runs that used it
    estimated_runs: int
    p99_cost_usd: float
    loop_rate: float


class ToolFigures(Struct):
    tool: str
    runs: int
    calls: int
    errors: int
    seconds: float
    p99_calls: int  # in one run
    most_calls: int
    loop_rate: float  # of the runs that used it


class Trips(Struct):
    rule: str  # or a budget
    runs: int
    killed: int
    latest: datetime  # the last activity of any of these runs


class Choices(Struct):
    """The commonest values, the newest ones of each label, and when the newest run started: None in an empty store."""

    tasks: list[str]
    models: list[str]
    labels: list[str]  # name=value
    newest: datetime | None


def by_model(store: Store, selection: Selection) -> list[ModelFigures]:
    where, parameters = selection.where()
    rows = store.query(
        f"""SELECT model, count(*) AS runs, sum(model_steps)::BIGINT AS calls, sum(model_errors)::BIGINT AS errors,
               sum(model_input_tokens + model_output_tokens)::BIGINT AS tokens, sum(model_cost_usd) AS cost_usd,
               quantile_disc(steps, 0.99) AS p99_steps, quantile_disc(run_models.cost_usd, 0.99) AS p99_cost_usd,
               avg(looped::INTEGER) AS loop_rate, count(*) FILTER (cost_estimated) AS estimated_runs
        FROM run_models WHERE {where} GROUP BY model ORDER BY sum(model_cost_usd) DESC, model LIMIT {MAX_ROWS}""",
        parameters,
    )
    return msgspec.convert(rows.to_pylist(), list[ModelFigures])


def by_tool(store: Store, selection: Selection) -> list[ToolFigures]:
    where, parameters = selection.where()
    rows = store.query(
        f"""SELECT tool, count(*) AS runs, sum(tool_uses)::BIGINT AS calls, sum(tool_errors)::BIGINT AS errors,
               sum(tool_seconds) AS seconds, quantile_disc(tool_uses, 0.99) AS p99_calls, max(tool_uses) AS most_calls,
               avg(looped::INTEGER) AS loop_rate
        FROM run_tools WHERE {where} GROUP BY tool ORDER BY calls DESC, tool LIMIT {MAX_ROWS}""",
        parameters,
    )
    return msgspec.convert(rows.to_pylist(), list[ToolFigures])


def choices(store: Store) -> Choices:
    def commonest(value: str) -> list[str]:
        sql = f"SELECT v FROM (SELECT {value} AS v FROM runs) GROUP BY v ORDER BY count(*) DESC, v LIMIT {MAX_CHOICES}"
        return sorted(store.query(sql)["v"].to_pylist())

    # Limited for each name, so that a label with a value for every user does not crowd out `release`.
    labels = store.query(
        f"""SELECT k || '=' || v AS label FROM (
            SELECT k, v, least(row_number() OVER (PARTITION BY k ORDER BY uses DESC, v),
                               row_number() OVER (PARTITION BY k ORDER BY first_used DESC, v)) AS place
            FROM (SELECT k, v, count(*) AS uses, min(started_at) AS first_used
                  FROM (SELECT unnest(map_keys(labels)) AS k, unnest(map_values(labels)) AS v, started_at FROM runs)
                  GROUP BY k, v))
        WHERE place <= {MAX_VALUES_PER_LABEL} ORDER BY place, label LIMIT {MAX_CHOICES}"""
    )
    [newest] = store.query("SELECT max(started_at) AS newest FROM runs")["newest"].to_pylist()
    return Choices(commonest("task"), commonest("unnest(models)"), sorted(labels["label"].to_pylist()), newest)


def by_rule(store: Store, selection: Selection) -> list[Trips]:
    where, parameters = selection.where()
    rows = store.query(
        f"""SELECT rule, count(*) AS runs, count(*) FILTER (kill_rule = rule) AS killed, max(updated_at) AS latest
        FROM (SELECT unnest(list_distinct(list_append(flagged_rules, kill_rule))) AS rule, kill_rule, updated_at
              FROM runs WHERE (kill_rule IS NOT NULL OR len(flagged_rules) > 0) AND {where})
        GROUP BY rule ORDER BY latest DESC, rule LIMIT {MAX_CHOICES}""",
        parameters,
    )
    return msgspec.convert(rows.to_pylist(), list[Trips])
