"""The rules' language as SQL over `runs`. Only parsed numbers and known names reach the query."""

from tailstop.core.expressions import COMPARISONS, Fact, Node, Number, Statistic
from tailstop.core.rules import parse_condition
from tailstop.errors import TailstopError
from tailstop_collector.analytics.baselines import aggregate, baselines_sql


def to_sql(expression: str) -> str:
    """A loop fact stands for its peak in the run, and a baseline for that of the run's task."""
    try:
        return _sql(parse_condition(expression))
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
