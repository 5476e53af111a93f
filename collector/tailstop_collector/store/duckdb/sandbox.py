"""What a user's SQL may be, and what it may cost. DuckDB's settings shut out the network and other files.

DuckDB's memory limit does not cover the values that an expression makes, and one expression cannot be interrupted.
So functions that can make a huge value from a small one check its length first, and slower growth is watched.
"""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import msgspec
import psutil
import pyarrow as pa

from tailstop.errors import TailstopError

# Other table functions read files, run further SQL or change the database, even inside a SELECT.
TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
PATH_CHARACTERS = frozenset("./\\")

MAX_MADE_LENGTH = 10_000  # DuckDB works on 2,048 rows at once, in each of its threads
SPARE_BYTES = 128 << 20  # beyond DuckDB's own memory limit
WATCH_EVERY_SECONDS = 0.02

_NUMBER = "TRY_CAST(CAST({0} AS VARCHAR) AS {1})"
# A range's start, stop and step, as numbers or else as seconds.
_A, _B, _C = (
    f"coalesce({_NUMBER.format(name, 'DOUBLE')}, epoch({_NUMBER.format(name, kind)}))"
    for name, kind in (("a", "TIMESTAMP"), ("b", "TIMESTAMP"), ("c", "INTERVAL"))
)
_STEPPED = {"a": _A, "a, b": f"{_B} - {_A}", "a, b, c": f"({_B} - {_A}) / nullif({_C}, 0)"}
_RESIZED = {"a, b": "b", "a, b, c": "b"}
# For each function and list of parameters, how many characters or items it would add.
_GROWTH = {
    "repeat": {"a, b": "len(a) * CAST(b AS DOUBLE)"},
    "lpad": {"a, b, c": "b"},
    "rpad": {"a, b, c": "b"},
    "bitstring": {"a, b": "b"},
    "list_resize": _RESIZED,
    "array_resize": _RESIZED,
    "range": _STEPPED,
    "generate_series": _STEPPED,
    "replace": {"a, b, c": "(len(a) - len(system.main.replace(a, b, ''))) / greatest(len(b), 1) * (len(c) - len(b))"},
}
_FORMATTERS = ("printf", "format")
# A width of five digits, or one that an argument gives.
_WIDE_FIELD = re.compile(r"(%[-+ #,.\d]*?|\{[^}]*?)[1-9]\d{4}|%[-+ #,.\d]*\*|\{[^}]*\{\d*\}")


@contextmanager
def supervised(connection: duckdb.DuckDBPyConnection, seconds: float) -> Iterator[None]:
    """Interrupts the connection when the block takes too long, or the process grows too much during it."""
    [(limit,)] = connection.execute("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()
    process, ended, causes = psutil.Process(), threading.Event(), list[str]()
    deadline, most_bytes = time.monotonic() + seconds, process.memory_info().rss + limit + SPARE_BYTES

    def watch() -> None:
        while not ended.wait(WATCH_EVERY_SECONDS):
            if time.monotonic() > deadline:
                causes.append(f"the query was stopped after {seconds:g} s")
            elif process.memory_info().rss > most_bytes:
                causes.append("the query was stopped for its memory; narrow it, or raise TAILSTOP_STORE_MEMORY")
            if causes:
                connection.interrupt()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except (duckdb.Error, OSError, pa.ArrowException) as error:
        raise TailstopError(causes[0] if causes else str(error)) from error
    finally:
        ended.set()
        watcher.join()


def check_question(connection: duckdb.DuckDBPyConnection, sql: str) -> None:
    """It also redefines, on this connection, those functions of the query that must check their result's length."""
    [(serialized,)] = connection.execute("SELECT json_serialize_sql($sql)", {"sql": sql}).fetchall()
    try:
        tree = msgspec.json.decode(serialized)
    except RecursionError:
        raise TailstopError("the query is nested too deeply") from None
    if tree.get("error_type") == "parser":
        raise TailstopError(tree["error_message"])
    if tree["error"] or len(tree["statements"]) != 1:
        raise TailstopError("only one SELECT statement can be asked; the store is read-only")
    for node in _nodes(tree):
        if node.get("type") == "TABLE_FUNCTION" and (name := node["function"]["function_name"]) not in TABLE_FUNCTIONS:
            raise TailstopError(f"{name}() is not allowed: a query can only read the store's tables")
        if node.get("type") == "BASE_TABLE" and PATH_CHARACTERS.intersection(node["table_name"] + node["schema_name"]):
            raise TailstopError("files are not allowed: a query can only read the store's tables")
        if node.get("class") == "FUNCTION":
            _limit_growth(connection, node)


def _limit_growth(connection: duckdb.DuckDBPyConnection, call: dict[str, Any]) -> None:
    name = call["function_name"].lower()
    refusal = f"{name}() may add at most {MAX_MADE_LENGTH:,} characters or items"
    if name in _FORMATTERS and any(_WIDE_FIELD.search(str(node.get("text"))) for node in _nodes(call)):
        raise TailstopError(refusal)
    if name in _GROWTH:
        if "system" in (call["schema"].lower(), call["catalog"].lower()):
            raise TailstopError(f"write {name}() without a schema")
        # The check is inside an argument, since DuckDB would work out a constant branch of a CASE ahead of it.
        forms = (
            f"({names}) AS system.main.{name}"
            f"(CASE WHEN {length} > {MAX_MADE_LENGTH} THEN error('{refusal}') ELSE a END{names.removeprefix('a')})"
            for names, length in _GROWTH[name].items()
        )
        connection.execute(f'CREATE TEMP MACRO IF NOT EXISTS "{name}" {", ".join(forms)}')


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node
