"""How the DuckDB file is opened and laid out. No table has an index or a key: an upsert on one can corrupt it."""

import os
from pathlib import Path

import duckdb
import pyarrow as pa

from tailstop_collector.runs.state import FORMAT_VERSION
from tailstop_collector.store.tables import NULLABLE, RUNS, SPANS, check_format

FILE = "spans.duckdb"
MAX_THREADS = 4  # each needs its share of the memory
# Small row groups keep a checkpoint, and so the slowest commit, short.
OPTIONS = "ROW_GROUP_SIZE 16384, STORAGE_VERSION 'v1.5.0'"
TABLES = {"spans": SPANS, "runs": RUNS}
VIEWS = """
    CREATE OR REPLACE VIEW run_models AS SELECT * EXCLUDE (one), one.name AS model, one.steps AS model_steps,
        one.errors AS model_errors, one.input_tokens AS model_input_tokens, one.output_tokens AS model_output_tokens,
        one.cost_nanos / 1e9 AS model_cost_usd, one.busy_ns / 1e9 AS model_seconds
    FROM (SELECT *, unnest(model_use) AS one FROM runs);
    CREATE OR REPLACE VIEW run_tools AS SELECT * EXCLUDE (one), one.name AS tool, one.uses AS tool_uses,
        one.errors AS tool_errors, one.busy_ns / 1e9 AS tool_seconds
    FROM (SELECT *, unnest(tool_use) AS one FROM runs);
"""
_SEALED = dict.fromkeys(
    ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements"), False
)


def connect(path: Path, scratch: Path) -> duckdb.DuckDBPyConnection:
    """The file is attached as `store`. Nothing else can be reached afterwards but the folder `scratch`."""
    connection = duckdb.connect(
        config={
            "memory_limit": os.environ.get("TAILSTOP_STORE_MEMORY") or "256MB",
            "threads": min(os.cpu_count() or 1, MAX_THREADS),
            "temp_directory": str(scratch / "spill"),
            **_SEALED,
        }
    )
    attach(connection, path, "store")
    connection.execute(f"""
        USE store; SET GLOBAL TimeZone = 'UTC'; SET GLOBAL late_materialization_max_rows = 2000;
        SET allowed_directories = [{_literal(scratch)}];
        SET enable_external_access = false; SET lock_configuration = true
    """)
    if not connection.execute("SHOW TABLES").fetchall():
        _create(connection)
    check_format(connection.execute("SELECT format FROM meta").fetchall()[0][0], path)
    return connection


def empty_store() -> duckdb.DuckDBPyConnection:
    """The tables with no rows, in memory."""
    connection = duckdb.connect(config={**_SEALED, "memory_limit": "64MB", "threads": 1, "temp_directory": ""})
    connection.execute("SET TimeZone = 'UTC'; SET enable_external_access = false")
    _create(connection)
    return connection


def attach(connection: duckdb.DuckDBPyConnection, path: Path, name: str) -> None:
    connection.execute(f"ATTACH {_literal(path)} AS {name} ({OPTIONS})")


def outdated_tables(connection: duckdb.DuckDBPyConnection) -> dict[str, pa.Schema]:
    """The tables that lack columns, each with those that it has."""
    found = {table: connection.table(table).limit(0).to_arrow_table().schema for table in TABLES}
    return {table: schema for table, schema in found.items() if schema.names != TABLES[table].names}


def migrate(connection: duckdb.DuckDBPyConnection) -> None:
    """Copies each outdated table into a new one. It is one transaction, so a crash leaves the earlier format whole."""
    connection.begin()
    for table, stored in outdated_tables(connection).items():
        values = (f'"{field.name}"' if field.name in stored.names else _empty(field) for field in TABLES[table])
        _create_table(connection, "migrated", TABLES[table])
        connection.execute(f"INSERT INTO migrated SELECT {', '.join(values)} FROM {table}")
        connection.execute(f"DROP TABLE {table}; ALTER TABLE migrated RENAME TO {table}")
    connection.execute(f"{VIEWS} UPDATE meta SET format = {FORMAT_VERSION}")
    connection.commit()
    connection.execute("CHECKPOINT")


def _empty(field: pa.Field) -> str:
    """What ClickHouse gives a new column too."""
    kind = field.type
    if field.name in NULLABLE:
        return "NULL"
    if pa.types.is_nested(kind):
        return "MAP {}" if pa.types.is_map(kind) else "[]"
    if pa.types.is_timestamp(kind):
        return "to_timestamp(0)"
    return "0" if pa.types.is_primitive(kind) else "''"


def _create_table(connection: duckdb.DuckDBPyConnection, table: str, schema: pa.Schema) -> None:
    types = connection.from_arrow(schema.empty_table()).types
    columns = (
        f'"{name}" {kind}' + (" USING COMPRESSION zstd" if kind.id == "blob" else "")
        for name, kind in zip(schema.names, types, strict=True)
    )
    connection.execute(f"CREATE TABLE {table} ({', '.join(columns)})")


def _create(connection: duckdb.DuckDBPyConnection) -> None:
    connection.begin()
    for table, schema in TABLES.items():
        _create_table(connection, table, schema)
    connection.execute(VIEWS)
    connection.execute("CREATE TABLE meta (format INTEGER, ledger_cursor BIGINT, recoveries BIGINT, staged BIGINT)")
    connection.execute(f"INSERT INTO meta VALUES ({FORMAT_VERSION}, 0, 0, 0)")
    connection.commit()


def _literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"
