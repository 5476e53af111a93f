"""How ClickHouse is laid out. A row is changed by writing it again with a higher `version`; the views give the last."""

from collections.abc import Collection
from itertools import pairwise

import pyarrow as pa

from tailstop_collector.runs.state import FORMAT_VERSION
from tailstop_collector.store.tables import NULLABLE, RUNS, SPANS

_VERSIONED = [("version", pa.int64()), ("deleted", pa.bool_())]
RUN_ROWS = pa.schema([*RUNS, *_VERSIONED])
SPAN_ROWS = pa.schema(
    [
        *SPANS,
        ("detail", pa.binary()),
        ("named", pa.bool_()),  # the span itself names its run
        ("former", pa.list_(pa.string())),  # runs that it has moved from, under which a copy may linger
        *_VERSIONED,
    ]
)

_TYPES = {
    pa.int64(): "Int64",
    pa.float64(): "Float64",
    pa.bool_(): "Bool",
    pa.string(): "String",
    pa.binary(): "String",
    pa.timestamp("us", "UTC"): "DateTime64(6, 'UTC')",
    pa.map_(pa.string(), pa.string()): "Map(String, String)",
}


def _type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"Array({_type(kind.value_type)})"
    if pa.types.is_struct(kind):
        return f"Tuple({', '.join(f'{field.name} {_type(field.type)}' for field in kind)})"
    return _TYPES[kind]


def _column(field: pa.Field) -> str:
    kind = _type(field.type)
    if field.name in NULLABLE:
        kind = f"Nullable({kind})"
    return f'"{field.name}" {kind} CODEC(ZSTD)'


def _columns(schema: pa.Schema) -> str:
    return ", ".join(map(_column, schema))


def _add_columns(table: str, schema: pa.Schema) -> str:
    changes = (f'ADD COLUMN IF NOT EXISTS {_column(field)} AFTER "{last.name}"' for last, field in pairwise(schema))
    return f"ALTER TABLE {table} {', '.join(changes)}"


def _latest(schema: pa.Schema, table: str) -> str:
    names = ", ".join(f'"{name}"' for name in schema.names)
    return f"SELECT {names} FROM {table} FINAL WHERE NOT deleted"


def has_all_columns(found: Collection[str]) -> bool:
    """`found` has each column of the database as `table.column`."""
    wanted = [*(f"spans.{name}" for name in SPANS.names), *(f"runs.{name}" for name in RUNS.names)]
    return all(name in found for name in wanted)


# These make a store, or migrate one. Each can be run again, since collectors may start together or be killed halfway.
SCHEMA = [
    f"""CREATE TABLE IF NOT EXISTS span_rows ({_columns(SPAN_ROWS)},
            INDEX by_run run_id TYPE bloom_filter(0.001), INDEX by_end end_ns TYPE minmax)
        ENGINE = ReplacingMergeTree(version) ORDER BY (run_id, trace_id, span_id) SETTINGS index_granularity = 2048""",
    f"""CREATE TABLE IF NOT EXISTS run_rows ({_columns(RUN_ROWS)},
            INDEX by_id id TYPE bloom_filter(0.001), INDEX by_session session TYPE bloom_filter(0.001))
        ENGINE = ReplacingMergeTree(version) ORDER BY (id_key, id) SETTINGS index_granularity = 2048""",
    """CREATE TABLE IF NOT EXISTS trace_runs (trace_id String, seq Int64, run_id String, version Int64)
        ENGINE = ReplacingMergeTree(version) ORDER BY (trace_id, seq) SETTINGS index_granularity = 512""",
    """CREATE MATERIALIZED VIEW IF NOT EXISTS trace_runs_feed TO trace_runs AS
        SELECT trace_id, min(seq) AS seq, run_id, max(version) AS version FROM span_rows
        WHERE NOT deleted AND (named OR run_id != trace_id) GROUP BY trace_id, run_id""",
    _add_columns("span_rows", SPAN_ROWS),
    _add_columns("run_rows", RUN_ROWS),
    f"CREATE OR REPLACE VIEW spans AS {_latest(SPANS, 'span_rows')}",
    f"CREATE OR REPLACE VIEW runs AS {_latest(RUNS, 'run_rows')}",
    """CREATE OR REPLACE VIEW run_models AS SELECT runs.*, one.name AS model, one.steps AS model_steps,
        one.errors AS model_errors, one.input_tokens AS model_input_tokens, one.output_tokens AS model_output_tokens,
        one.cost_nanos / 1e9 AS model_cost_usd, one.busy_ns / 1e9 AS model_seconds
        FROM runs ARRAY JOIN model_use AS one""",
    """CREATE OR REPLACE VIEW run_tools AS SELECT runs.*, one.name AS tool, one.uses AS tool_uses,
        one.errors AS tool_errors, one.busy_ns / 1e9 AS tool_seconds FROM runs ARRAY JOIN tool_use AS one""",
    """CREATE TABLE IF NOT EXISTS meta_rows (format Int64, ledger_cursor Int64)
        ENGINE = ReplacingMergeTree ORDER BY format""",
    f"INSERT INTO meta_rows SELECT {FORMAT_VERSION}, max(ledger_cursor) FROM meta_rows FINAL",
    "CREATE VIEW IF NOT EXISTS meta AS SELECT * FROM meta_rows FINAL ORDER BY format DESC",
]
