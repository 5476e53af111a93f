"""Which runs a question is about, as SQL over `runs`."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from tailstop.core.expressions import COMPARISONS, Fact, Node, Number, Statistic, parse
from tailstop.core.rules import LOOP_FACTS, RUN_FACTS, parse_condition
from tailstop.core.runs import Status
from tailstop.errors import TailstopError
from tailstop_collector.analytics.baselines import aggregate, baselines_sql

UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
MARKS = ("looped", "hit_ceiling", "escalated")  # each is a condition by itself, in a filter but not in a rule
_MARK = re.compile(rf"\b({'|'.join(MARKS)})\b")


def moment(text: str) -> datetime:
    """An ISO time (UTC unless it says otherwise), Unix seconds, or an age such as `24h`."""
    text = text.strip()
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])", text):
            return datetime.now(UTC) - timedelta(**{UNITS[age[2]]: float(age[1])})
        if re.fullmatch(r"0|\d{9,10}(\.\d+)?", text):
            return datetime.fromtimestamp(float(text), UTC)
        # The "+" of an offset arrives as a space when the caller did not escape it.
        parsed = datetime.fromisoformat(re.sub(r"(?<=:\d\d)(\.\d+)? (\d\d:?\d\d)$", r"\1+\2", text))
    except (ValueError, OverflowError):
        raise TailstopError(f'"{text}" is neither a time such as 2027-01-31T09:00Z nor an age such as 24h') from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


@dataclass
class Selection:
    task: str | None = None
    status: Status | None = None
    model: str | None = None
    session: str | None = None
    rule: str | None = None
    label: list[str] | None = None
    since: str | None = None
    until: str | None = None
    search: str | None = None
    condition: str | None = None
    waste: str | None = None
    problem: str | None = None
    cost_rank: str | None = None  # such as 1-10: these places among the runs that match the rest, the costliest first

    def window(self) -> tuple[datetime | None, datetime | None]:
        return moment(self.since) if self.since else None, moment(self.until) if self.until else None

    def where(self) -> tuple[str, dict[str, Any]]:
        since, until = self.window()
        conditions = {
            "task": ("task = $task", self.task),
            "status": ("status = $status", self.status),
            "model": ("list_contains(models, $model)", self.model),
            "session": ("session = $session", self.session),
            "rule": ("(kill_rule = $rule OR list_contains(flagged_rules, $rule))", self.rule),
            "waste": ("list_contains(waste_kinds, $waste)", self.waste),
            "problem": ("problem = $problem", self.problem),
            "since": ("started_at >= $since", since),
            "until": ("started_at < $until", until),
            "search": (
                "contains(lower(replace(id || ' ' || task || ' ' || coalesce(session, '') || ' ' || story, '`', '')),"
                " lower(replace($search, '`', '')))",  # a story's backticks are not shown
                self.search,
            ),
        }
        clauses = [clause for clause, value in conditions.values() if value]
        parameters: dict[str, Any] = {name: value for name, (_, value) in conditions.items() if value}
        for index, label in enumerate(self.label or []):
            name, equals, value = label.partition("=")
            if not equals:
                raise TailstopError(f'label "{label}" needs the form name=value')
            clauses.append(f"labels[$label_name_{index}] = $label_value_{index}")
            parameters |= {f"label_name_{index}": name, f"label_value_{index}": value}
        if self.condition:
            clauses.append(f"({to_sql(self.condition)})")
        where = " AND ".join(clauses) or "true"
        return f"{where} AND {_ranked(where, self.cost_rank)}" if self.cost_rank else where, parameters


def _ranked(where: str, places: str) -> str:
    found = re.fullmatch(r"([1-9][0-9]{0,11})-([1-9][0-9]{0,11})", places)
    if not found or (first := int(found[1])) > (last := int(found[2])):
        raise TailstopError(f'cost_rank "{places}" needs a first and a last place, such as 1-10')
    page = f"LIMIT {last - first + 1} OFFSET {first - 1}"
    return f"id IN (SELECT id FROM runs WHERE {where} ORDER BY cost_usd DESC, id {page})"


def to_sql(expression: str) -> str:
    """A condition in the rules' language. Only parsed numbers and known names reach the query.

    A loop fact stands for its peak in the run, and a baseline for that of the run's task.
    """
    try:
        if not _MARK.search(expression):
            return _sql(parse_condition(expression))
        facts = [*RUN_FACTS, *LOOP_FACTS]
        return _sql(parse(_MARK.sub(r"(\1 > 0)", expression), [*facts, *MARKS], facts))
    except ValueError as error:
        raise TailstopError(f"the filter is not valid: {error}") from None


def _sql(node: Node) -> str:
    if isinstance(node, Number):
        return f"CAST({node.value!r} AS DOUBLE)"
    if isinstance(node, Fact):
        return f"CAST({node.name} AS DOUBLE)"
    if isinstance(node, Statistic):
        return f"(SELECT baseline FROM ({baselines_sql(f'{aggregate(node)} AS baseline')}) WHERE of_task = task)"
    operands = [_sql(operand) for operand in node.operands]
    if node.operator == "not":
        return f"(NOT {operands[0]})"
    if node.operator == "/":
        return f"({operands[0]} / nullif({operands[1]}, 0))"
    joined = f" {'=' if node.operator == '==' else node.operator} ".join(operands)
    return f"coalesce({joined}, false)" if node.operator in COMPARISONS else f"({joined})"
