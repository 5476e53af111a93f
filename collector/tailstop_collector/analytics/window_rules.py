"""Rules over the runs of the last so many minutes. The ledger makes each alert fire once and resolve.

A rule that pauses a group judges it afterwards only by what has happened since that pause ended. Otherwise the same
spending would pause it again at once.
"""

import glob
import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from functools import cache, partial
from operator import itemgetter
from typing import Any

import xxhash

from tailstop.core.config import Config
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.expressions import BEFORE, Fact, Statistic, compiled, explained, leaves
from tailstop.core.pauses import Pause
from tailstop.core.rules import Rule, window_seconds
from tailstop.core.selectors import matches_any
from tailstop.ledger import Alerts, Ledger, Pauses, SetAlerts, StartPause
from tailstop_collector.analytics.baselines import aggregate
from tailstop_collector.store import Store

Leaf = Fact | Statistic
Figures = dict[str, float]

_FIGURES = {
    "runs": "count(*)",
    "loop_rate": "avg(CAST(looped AS INTEGER))",
    "ceiling_rate": "avg(CAST(hit_ceiling AS INTEGER))",
    "escalation_rate": "avg(CAST(escalated AS INTEGER))",
    "kill_rate": "avg(CAST(status = 'killed' AS INTEGER))",
    "cost_variance": "coalesce(var_samp(cost_usd), 0)",
    "spend_usd": f"coalesce(sum(window_nanos), 0) / {NANOS_PER_USD}",
    "cache_rate": "sum(runs.cache_rate * input_tokens) / nullif(sum(input_tokens) FILTER (runs.cache_rate >= 0), 0)",
    "wasted_usd": "sum(runs.wasted_usd)",
}
# The list in a run's row, the tool of one of its entries, and the figure.
_TOOL_FIGURES = {
    "tool_uses": ("tool_use", "one.name", "sum(one.uses)"),
    "tool_error_rate": ("tool_use", "one.name", "sum(one.errors) / sum(one.uses)"),
    "tool_results_usd": ("parts", "one.tool", f"sum(one.nanos) FILTER (one.kind = 'tool_results') / {NANOS_PER_USD}"),
}
_SUMS = {"runs", "cost_variance", "spend_usd", "wasted_usd", "tool_uses", "tool_results_usd"}  # 0 over no runs
_WITH_SPEND = """
    runs LEFT JOIN (
        SELECT run_id, sum(cost_nanos) AS window_nanos FROM spans
        WHERE counted AND end_ns >= {since_ns:d} {until} GROUP BY run_id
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
        if groups and rule.then == "pause" and not rule.shadow:
            _pause_groups(store, ledger, rule, groups, now_ns)


def _pause_groups(store: Store, ledger: Ledger, rule: Rule, groups: dict[str, str], now_ns: int) -> None:
    latest = {pause.group: pause for pause in reversed(ledger.do(Pauses(ended=True))) if pause.rule == rule.name}
    firing_since = cache(partial(firing, store, rule, now_ns))
    for group in groups:
        last = latest.get(group)
        if last and not last.ended_at:
            continue
        since_ns = int(last.ended_at.timestamp() * NS_PER_SECOND) if last and last.ended_at else 0
        if reason := firing_since(since_ns).get(group):
            ledger.do(StartPause(_pause_of(rule, group, reason, last, now_ns)))


def _pause_of(rule: Rule, group: str, reason: str, last: Pause | None, now_ns: int) -> Pause:
    """Each collector of a fleet works out the same id, so they make one pause."""
    name = f"{rule.name}\n{group}\n{last.id if last else ''}"
    length = timedelta(seconds=window_seconds(rule.pause_for or rule.over or ""))
    pause = Pause(
        id=f"pause-{xxhash.xxh3_64_hexdigest(name.encode())[:12]}",
        task=None if rule.task == "*" else rule.task,
        labels=dict(rule.labels),
        by=f"the rule {rule.name}",
        reason=reason,
        rule=rule.name,
        group=group,
        notify=rule.notify,
        until=datetime.fromtimestamp(now_ns / NS_PER_SECOND, UTC) + length,
    )
    per = rule.per or "task"
    if per == "task":
        pause.task = glob.escape(group)  # a name from a trace is no pattern
    elif per == "session":
        pause.session = group
    elif per != "all":
        pause.labels[per] = glob.escape(group)
    return pause


def firing(store: Store, rule: Rule, now_ns: int, earliest_ns: int | None = None) -> dict[str, str]:
    """The groups for which the rule holds, each with the reason. With `earliest_ns`, only by their runs since then."""
    condition = rule.condition
    holds = compiled(condition, lambda leaf: itemgetter(str(leaf)))
    return {
        group: f"{explained(condition, figures)} over the last {rule.over}"
        for group, figures in _groups(store, rule, now_ns, earliest_ns)
        if holds(figures)
    }


def _groups(store: Store, rule: Rule, now_ns: int, earliest_ns: int | None) -> Iterator[tuple[str, Figures]]:
    """A group that has runs in only one of the two windows has none in the other."""
    length_ns = window_seconds(rule.over or "") * NS_PER_SECOND
    since_ns, now, before = max(0, now_ns - length_ns), list[Leaf](), list[Leaf]()
    for leaf in dict.fromkeys(leaves(rule.condition)):
        if isinstance(leaf, Statistic) and not isinstance(leaf.fact, str):
            before.append(leaf.fact)
        else:
            now.append(leaf)
    present = _figures(store, rule, now, max(since_ns, earliest_ns or 0), None)
    past = _figures(store, rule, before, max(0, since_ns - length_ns), since_ns) if before else {}
    pattern = rule.task if rule.per in (None, "task") else rule.labels.get(rule.per or "", "*")
    for group in present | past or ["all" if pattern == "*" else pattern]:  # silence is what `runs < 1` asks about
        if earliest_ns is not None and not present.get(group, {}).get("runs"):
            continue
        figures = _complete(present.get(group, {}), now)
        yield group, figures | {f"{BEFORE}({name})": x for name, x in _complete(past.get(group, {}), before).items()}


def _complete(found: Figures, wanted: list[Leaf]) -> Figures:
    return {name: found.get(name, 0.0 if name in _SUMS else math.nan) for name in map(str, wanted)}


def _figures(store: Store, rule: Rule, wanted: list[Leaf], since_ns: int, until_ns: int | None) -> dict[str, Figures]:
    """By group. A figure that is not known is left out."""
    where, parameters = _selected(store, rule, since_ns, until_ns)
    per = rule.per or "task"
    if per in ("task", "session"):
        group = per
    else:
        group, parameters = ("'all'", parameters) if per == "all" else ("labels[$per]", parameters | {"per": per})
    columns = {str(leaf): aggregate(leaf) for leaf in wanted if isinstance(leaf, Statistic)}
    columns |= {name: _FIGURES[name] for name in ["runs", *map(str, wanted)] if name in _FIGURES}
    until = "" if until_ns is None else f"AND end_ns < {until_ns:d}"
    source = _WITH_SPEND.format(since_ns=since_ns, until=until) if "spend_usd" in columns else "runs"
    queries = [f"SELECT {group} AS group_name, {_named(columns)} FROM {source} WHERE {where}"]
    for name in filter(_TOOL_FIGURES.__contains__, map(str, wanted)):
        listed, tool, figure = _TOOL_FIGURES[name]
        chosen = f"list_contains($tools, {tool})" if "tools" in parameters else "true"
        entries = f"SELECT {group} AS group_name, unnest({listed}) AS one FROM runs WHERE {where}"
        queries.append(f"SELECT group_name, {_named({name: figure})} FROM ({entries}) AS listed WHERE {chosen}")
    groups: dict[str, Figures] = {"all": {}} if per == "all" else {}
    for sql in queries:
        for row in store.query(f"{sql} GROUP BY group_name", parameters).to_pylist():
            if (name := row.pop("group_name")) is not None:
                groups.setdefault(name, {}).update((key, value) for key, value in row.items() if value is not None)
    return groups


def _named(columns: dict[str, str]) -> str:
    return ", ".join(f'CAST({sql} AS DOUBLE) AS "{name}"' for name, sql in columns.items())


def _selected(store: Store, rule: Rule, since_ns: int, until_ns: int | None) -> tuple[str, dict[str, Any]]:
    """Patterns are matched here and not in SQL, so that they mean the same as in every other rule."""
    since = datetime.fromtimestamp(since_ns / NS_PER_SECOND, UTC)
    clauses = ["updated_at >= $since", *([] if until_ns is None else [f"start_ns < {until_ns:d}"])]
    parameters: dict[str, Any] = {"since": since}
    patterns = [(None, rule.task)] if rule.task != "*" else []
    for index, (label, pattern) in enumerate([*patterns, *rule.labels.items()]):
        column, named = ("task", {}) if label is None else (f"labels[$label_{index}]", {f"label_{index}": label})
        sql = f"SELECT DISTINCT {column} AS seen FROM runs WHERE updated_at >= $since AND {column} IS NOT NULL"
        seen = store.query(sql, {"since": since, **named})["seen"].to_pylist()
        matching = [value for value in seen if fnmatchcase(value, pattern)]
        clauses.append(f"list_contains($values_{index}, {column})" if matching else "false")
        parameters |= {f"values_{index}": matching, **named} if matching else {}
    if rule.tool:
        uses = "(SELECT id_key AS user_key, unnest(tool_use) AS one FROM runs WHERE updated_at >= $since) AS uses"
        seen = store.query(f"SELECT DISTINCT one.name AS seen FROM {uses}", {"since": since})["seen"].to_pylist()
        tools = [name for name in seen if matches_any(name, [rule.tool])]
        users = f"id_key IN (SELECT user_key FROM {uses} WHERE list_contains($tools, one.name))"
        clauses.append(users if tools else "false")
        parameters |= {"tools": tools} if tools else {}
    return " AND ".join(clauses), parameters
