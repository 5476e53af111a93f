"""Runs by model, tool and rule, and the values that a filter can take."""

from datetime import datetime

import msgspec
from msgspec import Struct

from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store import Store

MAX_ROWS = 50
MAX_CHOICES = 200
MAX_VALUES_PER_LABEL = 20


class ModelUse(Struct):
    model: str
    runs: int
    calls: int
    errors: int
    tokens: int
    cost_usd: float
    p99_steps: int  # this and the rest are of the whole runs that used it
    p99_cost_usd: float
    loop_rate: float


class ToolUse(Struct):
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
    """The commonest values, and when the newest run started: None in an empty store."""

    tasks: list[str]
    models: list[str]
    labels: list[str]  # name=value
    newest: datetime | None


def by_model(store: Store, selection: Selection) -> list[ModelUse]:
    where, parameters = selection.where()
    rows = store.query(
        f"""SELECT model, count(*) AS runs, sum(model_steps)::BIGINT AS calls, sum(model_errors)::BIGINT AS errors,
               sum(model_input_tokens + model_output_tokens)::BIGINT AS tokens, sum(model_cost_usd) AS cost_usd,
               quantile_disc(steps, 0.99) AS p99_steps, quantile_disc(run_models.cost_usd, 0.99) AS p99_cost_usd,
               avg(looped::INTEGER) AS loop_rate
        FROM run_models WHERE {where} GROUP BY model ORDER BY sum(model_cost_usd) DESC, model LIMIT {MAX_ROWS}""",
        parameters,
    )
    return msgspec.convert(rows.to_pylist(), list[ModelUse])


def by_tool(store: Store, selection: Selection) -> list[ToolUse]:
    where, parameters = selection.where()
    rows = store.query(
        f"""SELECT tool, count(*) AS runs, sum(tool_uses)::BIGINT AS calls, sum(tool_errors)::BIGINT AS errors,
               sum(tool_seconds) AS seconds, quantile_disc(tool_uses, 0.99) AS p99_calls, max(tool_uses) AS most_calls,
               avg(looped::INTEGER) AS loop_rate
        FROM run_tools WHERE {where} GROUP BY tool ORDER BY calls DESC, tool LIMIT {MAX_ROWS}""",
        parameters,
    )
    return msgspec.convert(rows.to_pylist(), list[ToolUse])


def choices(store: Store) -> Choices:
    def commonest(value: str) -> list[str]:
        sql = f"SELECT v FROM (SELECT {value} AS v FROM runs) GROUP BY v ORDER BY count(*) DESC, v LIMIT {MAX_CHOICES}"
        return sorted(store.query(sql)["v"].to_pylist())

    # Limited for each name, so that a label with a value for every user does not crowd out `release`.
    labels = store.query(
        f"""SELECT k || '=' || v AS label
        FROM (SELECT unnest(map_keys(labels)) AS k, unnest(map_values(labels)) AS v FROM runs) GROUP BY k, v
        QUALIFY row_number() OVER (PARTITION BY k ORDER BY count(*) DESC, v) <= {MAX_VALUES_PER_LABEL}
        ORDER BY count(*) DESC, label LIMIT {MAX_CHOICES}"""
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
