"""The language of a rule's `when`: `parse` reads it into a tree, and `compiled` makes a function of that.

The function is made of closures, so no text is ever run as code. A fault is a ValueError that says what to write.
"""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

from msgspec import Struct

MAX_LENGTH = 2000
MAX_DEPTH = 32
MAX_NUMBER = 1e18

STATISTIC = re.compile(r"p[1-9][0-9]?|mean|max")
BEFORE = "before"  # the same figure, in the window before
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

_TOKEN = re.compile(r"[0-9.][0-9A-Za-z_.]*%?|[A-Za-z_][A-Za-z0-9_]*|[<>=!]=|&&|\|\||\S")
_NUMBER = re.compile(r"([0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:e[0-9]+)?%?")
_BINDING = {"or": 1, "and": 2, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5, "*": 6, "/": 6}
_NOT_BINDING, _MINUS_BINDING = 3, 7
_MISTAKEN_FOR = {"=": "==", "&&": "and", "&": "and", "AND": "and", "||": "or", "|": "or", "OR": "or", "!": "not"}


class Number(Struct, frozen=True):
    value: float


class Fact(Struct, frozen=True):
    name: str

    def __str__(self) -> str:
        return self.name


class Statistic(Struct, frozen=True):
    """A figure over many runs, such as p99(steps) or before(spend_usd)."""

    function: str
    fact: "str | Fact | Statistic"  # a name, except in `before`

    def __str__(self) -> str:
        return f"{self.function}({self.fact})"


class Compound(Struct, frozen=True):
    operator: str
    operands: tuple["Node", ...]  # one for `not`, two or more for `and` and `or`, else two
    text: str  # as it was written
    depth: int


Node = Number | Fact | Statistic | Compound


def parse(text: str, facts: Collection[str], measurable: Collection[str]) -> Compound:
    """A condition on `facts`, and on statistics of the `measurable` ones."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the condition has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    parser = _Parser(text, facts, measurable)
    node = parser.expression(0, 0)
    if parser.token:
        raise parser.unexpected("an operator")
    if not isinstance(node, Compound) or not _is_condition(node):
        raise ValueError(f'"{text.strip()}" is a number, not a condition; compare it, as in "steps > 50"')
    return node


def leaves(node: Node) -> Iterator[Fact | Statistic]:
    if isinstance(node, Compound):
        for operand in node.operands:
            yield from leaves(operand)
    elif not isinstance(node, Number):
        yield node


def _is_condition(node: Node) -> bool:
    return isinstance(node, Compound) and node.operator not in "+-*/"


class _Parser:
    def __init__(self, text: str, facts: Collection[str], measurable: Collection[str]) -> None:
        self.text, self.facts, self.measurable = text, facts, measurable
        self.matches = _TOKEN.finditer(text)
        self.token, self.start, self.consumed = "", 0, 0
        self.advance()

    def advance(self) -> str:
        token, match = self.token, next(self.matches, None)
        self.consumed = self.start + len(token)
        self.token, self.start = (match[0], match.start()) if match else ("", len(self.text))
        return token

    def expect(self, token: str) -> None:
        if self.token != token:
            raise self.unexpected(f'"{token}"')
        self.advance()

    def unexpected(self, wanted: str) -> ValueError:
        if not self.token:
            return ValueError(f"the condition ends where {wanted} should follow")
        if self.token in _MISTAKEN_FOR:
            return ValueError(f'write "{_MISTAKEN_FOR[self.token]}" for "{self.token}" at column {self.start + 1}')
        return ValueError(f"expected {wanted} at column {self.start + 1}, not {self.token!r}")

    def expression(self, binding: int, depth: int) -> Node:
        _check_depth(depth)
        start = self.start
        node = self.operand(depth)
        while _BINDING.get(self.token, 0) > binding:
            operator = self.advance()
            operands = [node, self.expression(_BINDING[operator], depth + 1)]
            while operator in ("and", "or") and self.token == operator:
                self.advance()
                operands.append(self.expression(_BINDING[operator], depth + 1))
            node = self.operation(operator, operands, start)
        return node

    def operand(self, depth: int) -> Node:
        start = self.start
        if self.token == "not":
            return self.operation(self.advance(), [self.expression(_NOT_BINDING, depth + 1)], start)
        if self.token == "-":
            return self.operation(self.advance(), [Number(0), self.expression(_MINUS_BINDING, depth + 1)], start)
        if self.token == "(":
            self.advance()
            node = self.expression(0, depth + 1)
            self.expect(")")
            return node
        if self.token and self.token[0] in "0123456789.":
            return _number(self.advance())
        if not self.token.isidentifier() or self.token in _BINDING:
            raise self.unexpected("a fact or a number")
        name = self.advance()
        if name == BEFORE and self.token == "(":
            return self.before(depth)
        return self.statistic(name) if self.token == "(" else Fact(_known(name, self.facts))

    def before(self, depth: int) -> Statistic:
        self.advance()
        figure = self.expression(0, depth + 1)
        if not isinstance(figure, Fact | Statistic) or (isinstance(figure, Statistic) and figure.function == BEFORE):
            raise ValueError('"before" takes one figure, as in "before(spend_usd)" or "before(p95(steps))"')
        self.expect(")")
        return Statistic(BEFORE, figure)

    def statistic(self, function: str) -> Statistic:
        if not STATISTIC.fullmatch(function):
            raise ValueError(f'unknown function "{function}"; there are p1 to p99, mean and max, as in "p99(steps)"')
        self.advance()
        if not self.token.isidentifier():
            raise self.unexpected("a fact")
        if self.token in self.facts and self.token not in self.measurable:
            raise ValueError(f'"{self.token}" is a figure of many runs; compare it with "before({self.token})"')
        fact = _known(self.advance(), self.measurable)
        self.expect(")")
        return Statistic(function, fact)

    def operation(self, operator: str, operands: list[Node], start: int) -> Compound:
        text = " ".join(self.text[start : self.consumed].split())
        joins_conditions = operator in ("and", "or", "not")
        if any(_is_condition(operand) != joins_conditions for operand in operands):
            needs = 'conditions such as "steps > 50"' if joins_conditions else 'numbers; join conditions with "and"'
            raise ValueError(f'in "{text}", "{operator}" needs {needs}')
        depth = 1 + max(operand.depth if isinstance(operand, Compound) else 0 for operand in operands)
        _check_depth(depth)
        return Compound(operator, tuple(operands), text, depth)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"the condition is nested more than {MAX_DEPTH} deep")


def _number(token: str) -> Number:
    if not _NUMBER.fullmatch(token):
        raise ValueError(f'"{token}" is not a number; write it with no unit, as in 0.5, 200_000 or 5%')
    value = float(token[:-1]) / 100 if token.endswith("%") else float(token)
    if value > MAX_NUMBER:
        raise ValueError(f"{token} is too large; the limit is {MAX_NUMBER:g}")
    return Number(value)


def _known(name: str, names: Collection[str]) -> str:
    if name in names:
        return name
    close = get_close_matches(name.lower(), names, n=1)
    hint = f'did you mean "{close[0]}"?' if close else f"the facts here are {', '.join(names)}"
    raise ValueError(f'unknown fact "{name}"; {hint}')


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


def explained(condition: Compound, figures: Mapping[str, float]) -> str:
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
    if not isinstance(node, Compound):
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
