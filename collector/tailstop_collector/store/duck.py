"""All that is particular to DuckDB. The rest of the store speaks plain SQL with `$name` parameters, and Arrow.

No table has an index or a key: an upsert on one can corrupt it.
"""

import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from tailstop.faults import TailstopError
from tailstop_collector.store.duck_sandbox import check_question
from tailstop_collector.store.tables import FORMAT_VERSION, RUNS, SPANS

Parameters = Mapping[str, Any] | None

FILE = "spans.duckdb"
BATCH_ROWS = 16_384
SETTINGS: dict[str, Any] = {
    "memory_limit": "256MB",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
# Small row groups keep a checkpoint, and so the slowest commit, short.
FILE_OPTIONS = "ROW_GROUP_SIZE 16384, STORAGE_VERSION 'v1.5.0'"
VIEWS = """
    CREATE VIEW run_models AS SELECT * EXCLUDE (one), one.name AS model, one.steps AS model_steps,
        one.errors AS model_errors, one.input_tokens AS model_input_tokens, one.output_tokens AS model_output_tokens,
        one.cost_nanos / 1e9 AS model_cost_usd, one.busy_ns / 1e9 AS model_seconds
    FROM (SELECT *, unnest(model_use) AS one FROM runs);
    CREATE VIEW run_tools AS SELECT * EXCLUDE (one), one.name AS tool, one.uses AS tool_uses,
        one.errors AS tool_errors, one.busy_ns / 1e9 AS tool_seconds
    FROM (SELECT *, unnest(tool_use) AS one FROM runs);
"""


class DuckDB:
    """Any thread may read. One thread writes, inside `transaction`."""

    shared = False  # no other collector writes here

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._path = folder.resolve() / FILE
        self._scratch = scratch.resolve()
        self._idle: list[duckdb.DuckDBPyConnection] = []
        self._busy: set[duckdb.DuckDBPyConnection] = set()
        self._readers = threading.Condition()
        try:
            self._open()
        except duckdb.Error as error:
            raise TailstopError(f"cannot open {self._path}: {error}") from error

    def query(self, sql: str, parameters: Parameters = None) -> pa.Table:
        with self._reader() as reader:
            return reader.sql(sql, params=parameters or None).to_arrow_table()

    @contextmanager
    def stream(self, sql: str, parameters: Parameters = None) -> Iterator[pa.RecordBatchReader]:
        with (
            self._reader() as reader,
            reader.sql(sql, params=parameters or None).to_arrow_reader(BATCH_ROWS) as batches,
        ):
            yield batches

    @contextmanager
    def ask(self, sql: str, seconds: float) -> Iterator[pa.RecordBatchReader]:
        """`stream` for a user's SQL, which may read the tables and nothing else."""
        with self._reader() as reader:
            alarm = threading.Timer(seconds, reader.interrupt)
            alarm.start()
            reader.execute("BEGIN TRANSACTION READ ONLY")
            try:
                check_question(reader, sql)
                with reader.sql(sql).to_arrow_reader(BATCH_ROWS) as batches:
                    yield batches
            except (duckdb.Error, OSError, pa.ArrowException) as error:
                late = alarm.finished.is_set()
                raise TailstopError(f"the query was stopped after {seconds:g} s" if late else str(error)) from error
            finally:
                alarm.cancel()
                alarm.join()
                reader.rollback()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """On disk when the block has ended."""
        self._writer.begin()
        try:
            yield
        except BaseException:
            self._writer.rollback()
            raise
        self._writer.commit()

    def execute(self, sql: str, parameters: Parameters = None) -> None:
        self._writer.execute(sql, parameters)

    def append_spans(self, rows: pa.RecordBatch) -> None:
        self._writer.from_arrow(rows).insert_into("spans")

    def replace_runs(self, rows: pa.RecordBatch, revisions: Sequence[int]) -> None:
        """`revisions` are those of the rows that these succeed."""
        if revisions:
            listed = ",".join(map(str, revisions))
            self._writer.execute(f"DELETE FROM runs WHERE revision >= {min(revisions)} AND revision IN ({listed})")
        self._writer.from_arrow(rows).insert_into("runs")

    def recover(self) -> None:
        """After a fatal error, such as a checkpoint that could not be written, DuckDB must be opened anew."""
        try:
            self._writer.execute("SELECT count(*) FROM meta").fetchall()
        except duckdb.Error:
            with self._closed():
                pass

    def copy_to(self, folder: Path) -> None:
        """A consistent copy without the rows that were deleted, made while writing goes on."""
        name = f"copy_{threading.get_native_id()}"
        copy = self._scratch / f"{name}.duckdb"
        try:
            with self._reader() as reader:
                reader.execute(f"ATTACH {_literal(copy)} AS {name} ({FILE_OPTIONS})")
                try:
                    reader.execute(f"COPY FROM DATABASE store TO {name}")
                finally:
                    reader.execute(f"DETACH {name}")
            shutil.move(copy, folder / FILE)
        finally:
            copy.unlink(missing_ok=True)

    def purge(self) -> None:
        """Deleted rows stay in the file until their blocks are reused, so this writes it anew."""
        self.copy_to(self._scratch)
        self._writer.execute("FORCE CHECKPOINT")  # a log left over would be replayed onto the new file
        with self._closed():
            (self._scratch / FILE).replace(self._path)

    def close(self) -> None:
        for connection in (*self._idle, *self._busy, self._writer):
            connection.close()
        self._idle.clear()

    def _open(self) -> None:
        self._writer = writer = duckdb.connect(config={**SETTINGS, "temp_directory": str(self._scratch / "spill")})
        writer.execute(f"ATTACH {_literal(self._path)} AS store ({FILE_OPTIONS}); USE store")
        writer.execute(f"SET GLOBAL TimeZone = 'UTC'; SET allowed_directories = [{_literal(self._scratch)}]")
        writer.execute("SET enable_external_access = false; SET lock_configuration = true")
        if not writer.execute("SHOW TABLES").fetchall():
            self._create()

    def _create(self) -> None:
        with self.transaction():
            for table, schema in {"spans": SPANS, "runs": RUNS}.items():
                types = self._writer.from_arrow(schema.empty_table()).types
                columns = (
                    f'"{name}" {kind}' + (" USING COMPRESSION zstd" if kind.id == "blob" else "")
                    for name, kind in zip(schema.names, types, strict=True)
                )
                self.execute(f"CREATE TABLE {table} ({', '.join(columns)})")
            self.execute(VIEWS)
            self.execute(
                f"CREATE TABLE meta AS SELECT {FORMAT_VERSION} AS format, 0::BIGINT AS ledger_cursor, 0 AS recoveries"
            )

    @contextmanager
    def _reader(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._readers:
            reader = self._idle.pop() if self._idle else self._writer.cursor().execute("USE store")
            self._busy.add(reader)
        try:
            yield reader
        finally:
            with self._readers:
                self._busy.remove(reader)
                self._idle.append(reader)
                self._readers.notify_all()

    @contextmanager
    def _closed(self) -> Iterator[None]:
        with self._readers:
            if not self._readers.wait_for(lambda: not self._busy, timeout=20):
                raise TailstopError("the store is busy with a long export or query; try again when that has ended")
            self.close()
            try:
                yield
            finally:
                self._open()


def _literal(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"
