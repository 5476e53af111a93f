"""What a user's SQL may be. DuckDB's own settings shut out the network and all files but the store's."""

from collections.abc import Iterator
from typing import Any

import duckdb
import msgspec

from tailstop.errors import TailstopError

# Other table functions read files, run further SQL or change the database, even inside a SELECT.
TABLE_FUNCTIONS = {"range", "generate_series", "unnest", "json_each", "json_tree"}
PATH_CHARACTERS = frozenset("./\\")


def check_question(connection: duckdb.DuckDBPyConnection, sql: str) -> None:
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


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            yield node
            pending += node.values()
        elif isinstance(node, list):
            pending += node
