"""DuckDB's SQL as ClickHouse's. sqlglot does most of it; here is what it would leave with another meaning."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import sqlglot
from sqlglot import exp

from tailstop.errors import TailstopError
from tailstop_collector.store.tables import RUNS, SPANS, Parameters

TABLES = {"runs", "spans", "run_models", "run_tools"}
# ClickHouse takes the value at floor(level * n), counting from 0. Just below the level, that is the nearest rank.
BELOW_LEVEL = 1e-13

_LISTS = {field.name for field in (*RUNS, *SPANS) if field.type.num_fields}
_PARAMETER = re.compile(r"\$(\w+)")
_PLAIN_NAME = re.compile(r"[^\\\"`]*")


@lru_cache(maxsize=512)
def translate(sql: str) -> str:
    """Parameters stay as `$name`."""
    return _written(sqlglot.parse_one(sql, "duckdb"))


def translate_question(sql: str) -> str:
    """For a user's SELECT, which may name the store's tables and nothing else."""
    try:
        tree = sqlglot.parse_one(sql, "duckdb")
        _check_names(tree)
        return _written(tree)
    except (sqlglot.errors.SqlglotError, RecursionError, ValueError) as error:
        raise TailstopError(f"the query cannot be put into ClickHouse's SQL: {error}") from None


def bind(sql: str, parameters: Parameters) -> str:
    """Values are written in, since ClickHouse takes its own parameters in the URL, where a long list does not fit."""
    return _PARAMETER.sub(lambda found: _literal(parameters[found[1]]), sql) if parameters else sql


def _literal(value: object) -> str:
    if isinstance(value, str):
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    if isinstance(value, datetime):
        year = min(max(value.year, 1901), 2298)  # what its times can hold
        moment = value.astimezone(UTC) if year == value.year else datetime(year, 1, 1)
        return f"toDateTime64('{moment:%Y-%m-%d %H:%M:%S.%f}', 6, 'UTC')"
    if isinstance(value, list | tuple | set):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, int | float):
        return repr(value)
    raise TypeError(f"{type(value).__name__} cannot be a parameter")


def _check_names(tree: exp.Expr) -> None:
    for name in tree.find_all(exp.Identifier):
        if not _PLAIN_NAME.fullmatch(name.name):
            raise TailstopError("a name cannot hold a quote or a backslash")
    if any(test.args.get("field") for test in tree.find_all(exp.In)):  # there, `IN name` can read a table
        raise TailstopError("on ClickHouse, IN needs a list or a query in parentheses")
    known = TABLES | {cte.alias for cte in tree.find_all(exp.CTE)}
    for table in tree.find_all(exp.Table):
        if table.db or table.name not in known:
            raise TailstopError(f"on ClickHouse a query can only read {', '.join(sorted(TABLES))}")


def _written(tree: exp.Expr) -> str:
    for node in reversed(list(tree.walk())):
        if (rewrite := _REWRITES.get(type(node))) and (new := rewrite(node)) is not None:
            node.replace(new)
    return tree.sql("clickhouse", comments=False, unsupported_level=sqlglot.ErrorLevel.RAISE)


def _call(name: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.Anonymous(this=name, expressions=[argument.copy() for argument in arguments])


def _renamed(name: str) -> Callable[[exp.Expr], exp.Expr]:
    return lambda node: _call(name, *node.iter_expressions())


def _filled(template: str) -> Callable[[exp.Expr], exp.Expr]:
    """`{0}`, `{1}` and so on stand for the node's arguments."""

    def rewrite(node: exp.Expr) -> exp.Expr:
        arguments = (argument.sql("clickhouse", comments=False) for argument in node.iter_expressions())
        return exp.Var(this=template.format(*arguments))

    return rewrite


def _quantile(node: exp.PercentileDisc) -> exp.Expr:
    many = isinstance(node.expression, exp.Array)
    levels = node.expression.expressions if many else [node.expression]
    lowered = ", ".join(f"{max(0, float(level.name) - BELOW_LEVEL):.15f}" for level in levels)
    return _filled(f"{'quantilesExact' if many else 'quantileExactOrNull'}({lowered})({{0}})")(node)


def _subscript(node: exp.Bracket) -> exp.Expr | None:
    """A key that a map lacks gives NULL, where ClickHouse would give an empty text."""
    key = node.expressions[0]
    return _renamed("arrayElementOrNull")(node) if isinstance(key, exp.Var) or key.is_string else None


def _membership(node: exp.In) -> exp.Expr | None:
    """`IN (SELECT unnest($list))` becomes `IN $list`, which can use the primary key."""
    query = node.args.get("query")
    if query and isinstance(only := query.this.selects[0], exp.Explode) and isinstance(only.this, exp.Var):
        return exp.In(this=node.this, field=only.this)
    return None


def _select(node: exp.Select) -> None:
    """Several `unnest` go side by side, and ORDER BY takes an alias before a column of the same name."""
    lists = [found for column in node.expressions if isinstance(found := column.unalias(), exp.Explode)]
    if len(lists) > 1:
        zipped = _call("arrayJoin", _call("arrayZip", *(found.this for found in lists)))
        for place, found in enumerate(lists, 1):
            found.replace(_call("tupleElement", zipped, exp.Literal.number(place)))
    named = {column.alias: column.this for column in node.expressions if column.alias}
    for key in node.args["order"].expressions if node.args.get("order") else ():
        if isinstance(key.this, exp.Column) and not key.this.table and key.this.name in named:
            key.set("this", named[key.this.name].copy())


def _lookup(node: exp.Subquery) -> exp.Expr | None:
    """`(SELECT a FROM (…) WHERE b = outer)` becomes a look-up in a map, which is made once."""
    select = node.this
    if not isinstance(select, exp.Select) or not (where := select.args.get("where")) or len(select.selects) != 1:
        return None
    source, match = select.args["from_"].this if select.args.get("from_") else None, where.this
    if not (isinstance(source, exp.Subquery) and isinstance(match, exp.EQ) and isinstance(match.right, exp.Column)):
        return None
    if source.this.is_star or match.right.name in source.named_selects or isinstance(node.parent, exp.From | exp.In):
        return None
    table = _call("mapFromArrays", _call("groupArray", match.left), _call("groupArray", select.selects[0]))
    return _call("arrayElementOrNull", exp.select(table).from_(source).subquery(), match.right)


_REWRITES: dict[type[exp.Expr], Callable[[Any], exp.Expr | None]] = {
    exp.Placeholder: lambda node: exp.Var(this=f"${node.name}"),
    exp.Count: lambda node: _call("count") if isinstance(node.this, exp.Star) else None,
    # Over no rows these give NULL, where ClickHouse would give 0.
    exp.Sum: _renamed("sumOrNull"),
    exp.Avg: _renamed("avgOrNull"),
    exp.Min: _renamed("minOrNull"),
    exp.Max: _renamed("maxOrNull"),
    exp.Variance: _filled("if(count({0}) > 1, varSampStable({0}), NULL)"),
    exp.PercentileDisc: _quantile,
    exp.Lower: _renamed("lowerUTF8"),
    exp.Upper: _renamed("upperUTF8"),
    exp.LowerHex: _filled("trimLeft(lower(hex({0})), '0')"),
    exp.Length: lambda node: _call("length" if node.this.name in _LISTS else "lengthUTF8", node.this),
    exp.ArrayAppend: _renamed("arrayPushBack"),
    exp.MapKeys: _renamed("mapKeys"),
    exp.MapValues: _renamed("mapValues"),
    exp.TimeToUnix: _filled("(toUnixTimestamp64Micro(toDateTime64({0}, 6)) / 1e6)"),
    exp.UnixToTime: _filled("fromUnixTimestamp64Micro(toInt64(round(({0}) * 1e6)), 'UTC')"),
    exp.Bracket: _subscript,
    exp.In: _membership,
    exp.Select: _select,
    exp.Subquery: _lookup,
}
