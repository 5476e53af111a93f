"""Turns a parsed expression into a function, made of closures so that no text is ever run as code."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tailstop.core.expressions import Fact, Node, Number, Operation, Statistic, leaves

Subject = TypeVar("Subject")
Reader = Callable[[Subject], float]

# Dividing by zero gives NaN, with which no comparison holds.
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": lambda left, right: left < right or left > right,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: left / right if right else math.nan,
}


def compiled(node: Node, bind: Callable[[Fact | Statistic], Reader[Subject] | float]) -> Reader[Subject]:
    """`bind` gives a leaf's value where that is known by now, or else the function that reads it."""
    return _as_reader(_folded(node, bind))


def explained(condition: Operation, figures: Mapping[str, float]) -> str:
    """The condition, and the values that made it hold."""
    names = dict.fromkeys(map(str, leaves(condition)))
    values = ", ".join(f"{name} is {_figure(figures[name])}" for name in names)
    return f"{condition.text} ({values})" if values else condition.text


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _as_reader(part: Reader[Subject] | float) -> Reader[Subject]:
    return part if callable(part) else lambda _: part


def _folded(node: Node, bind: Callable[[Fact | Statistic], Reader[Subject] | float]) -> Reader[Subject] | float:
    if isinstance(node, Number):
        return node.value
    if not isinstance(node, Operation):
        return bind(node)
    if node.operator not in _OPERATORS:
        return _joined(node.operator, [compiled(operand, bind) for operand in node.operands])
    apply = _OPERATORS[node.operator]
    left, right = (_folded(operand, bind) for operand in node.operands)
    if not callable(left) and not callable(right):
        return float(apply(left, right))
    read = _as_reader(left)
    if callable(right):
        return lambda subject: apply(read(subject), right(subject))
    return lambda subject: apply(read(subject), right)


def _joined(word: str, parts: list[Reader[Subject]]) -> Reader[Subject]:
    if word == "not":
        return lambda subject: not parts[0](subject)
    decisive = word == "or"

    def holds(subject: Subject) -> bool:
        for part in parts:
            if bool(part(subject)) is decisive:
                return decisive
        return not decisive

    return holds
