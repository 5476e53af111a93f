"""Rules over the runs of the last so many minutes. The ledger makes each alert fire once and resolve."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from operator import itemgetter
from typing import Any

from tailstop.core.config import Config
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.expressions import compiled, explained
from tailstop.core.rules import Rule, window_seconds
from tailstop.ledger import Alerts, Ledger, SetAlerts
from tailstop_collector.analytics.baselines import aggregate
from tailstop_collector.store import Store

_FIGURES = {
    "runs": "count(*)",
    "loop_rate": "avg(CAST(looped AS INTEGER))",
    "ceiling_rate": "avg(CAST(hit_ceiling AS INTEGER))",
    "escalation_rate": "avg(CAST(escalated AS INTEGER))",
    "kill_rate": "avg(CAST(status = 'killed' AS INTEGER))",
    "cost_variance": "coalesce(var_samp(cost_usd), 0)",
    "spend_usd": f"coalesce(sum(window_nanos), 0) / {NANOS_PER_USD}",
}
_WITH_SPEND = """
    runs LEFT JOIN (
        SELECT run_id, sum(cost_nanos) AS window_nanos FROM spans
        WHERE counted AND end_ns >= {since_ns:d} GROUP BY run_id
    ) AS spent ON run_id = id
"""


def tick(store: Store, ledger: Ledger, config: Config, now_ns: int) -> None:
    rules = {rule.name: rule for rule in config.rules if rule.over and rule.enabled}
    open_alerts = {alert.rule for alert in ledger.do(Alerts()) if alert.kind == "rule" and not alert.resolved_at}
    for name in open_alerts - rules.keys():
        ledger.do(SetAlerts(name, {}))
    for name, rule in rules.items():
        groups = firing(store, rule, now_ns)
        if groups or name in open_alerts:
            ledger.do(SetAlerts(name, groups, notify=rule.notify, shadow=rule.shadow))


def firing(store: Store, rule: Rule, now_ns: int) -> dict[str, str]:
    """The groups for which the rule holds, each with the reason."""
    condition = rule.condition
    holds = compiled(condition, lambda leaf: itemgetter(str(leaf)))
    return {
        group: f"{explained(condition, figures)} over the last {rule.over}"
        for group, figures in _groups(store, rule, now_ns)
        if holds(figures)
    }


def _groups(store: Store, rule: Rule, now_ns: int) -> Iterator[tuple[str, dict[str, float]]]:
    since_ns = max(0, now_ns - window_seconds(rule.over or "") * NS_PER_SECOND)
    where, parameters = _selected(store, rule, datetime.fromtimestamp(since_ns / NS_PER_SECOND, UTC))
    per = rule.per or "task"
    if per in ("task", "session"):
        group = per
    else:
        group, parameters = ("'all'", parameters) if per == "all" else ("labels[$per]", parameters | {"per": per})
    columns = {name: f"CAST({_FIGURES[name]} AS DOUBLE)" for name in rule.facts}
    columns |= {str(statistic): aggregate(statistic) for statistic in rule.statistics}
    selected = [f"{group} AS group_name", *(f'{sql} AS "{name}"' for name, sql in columns.items())]
    source = _WITH_SPEND.format(since_ns=since_ns) if "spend_usd" in columns else "runs"
    sql = f"SELECT {', '.join(selected)} FROM {source} WHERE {where}"
    for row in store.query(sql if per == "all" and columns else f"{sql} GROUP BY group_name", parameters).to_pylist():
        if (name := row.pop("group_name")) is not None:
            yield name, {figure: math.nan if value is None else value for figure, value in row.items()}


def _selected(store: Store, rule: Rule, since: datetime) -> tuple[str, dict[str, Any]]:
    """Patterns are matched here and not in SQL, so that they mean the same as in every other rule."""
    clauses = ["updated_at >= $since"]
    parameters: dict[str, Any] = {"since": since}
    patterns = [(None, rule.task)] if rule.task != "*" else []
    for index, (label, pattern) in enumerate([*patterns, *rule.labels.items()]):
        column, named = ("task", {}) if label is None else (f"labels[$label_{index}]", {f"label_{index}": label})
        sql = f"SELECT DISTINCT {column} AS seen FROM runs WHERE updated_at >= $since AND {column} IS NOT NULL"
        seen = store.query(sql, {"since": since, **named})["seen"].to_pylist()
        matching = [value for value in seen if fnmatchcase(value, pattern)]
        clauses.append(f"list_contains($values_{index}, {column})" if matching else "false")
        parameters |= {f"values_{index}": matching, **named} if matching else {}
    return " AND ".join(clauses), parameters
