"""All that is particular to DuckDB. The rest of the store speaks plain SQL with `$name` parameters, and Arrow."""

import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from tailstop.faults import TailstopError
from tailstop_collector.store.duck_file import FILE, attach, connect
from tailstop_collector.store.duck_sandbox import check_question
from tailstop_collector.store.faults import Overloaded

Parameters = Mapping[str, Any] | None
Connection = duckdb.DuckDBPyConnection
Write = Callable[[Connection], object]
OnWriter = Callable[[Callable[[], Any]], Any]

BATCH_ROWS = 16_384
MAX_JOURNAL_BYTES = 128 << 20
_OUTAGES = (duckdb.FatalException, duckdb.IOException, duckdb.OutOfMemoryException, duckdb.ConnectionException)


class DuckDB:
    """Any thread may read. One thread writes, inside `transaction`."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._path, self._scratch = folder.resolve() / FILE, scratch.resolve()
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._readers = threading.Condition()
        self._copying = threading.Lock()
        self._writes: list[Write] = []  # of the open transaction
        self._journal: list[Write] | None = None  # what has been committed since a rewrite began
        self._journal_bytes = 0
        try:
            self._writer = connect(self._path, self._scratch)
        except duckdb.Error as error:
            raise TailstopError(f"cannot open {self._path}: {error}") from error

    def query(self, sql: str, parameters: Parameters = None) -> pa.Table:
        with self._reader() as reader:
            return reader.sql(sql, params=parameters or None).to_arrow_table()

    @contextmanager
    def stream(self, sql: str, parameters: Parameters = None) -> Iterator[pa.RecordBatchReader]:
        with self._reader() as reader, reader.sql(sql, params=parameters or None).to_arrow_reader(BATCH_ROWS) as rows:
            yield rows

    @contextmanager
    def ask(self, sql: str, seconds: float) -> Iterator[pa.RecordBatchReader]:
        """`stream` for a user's SQL, which may read the tables and nothing else."""
        with self._reader() as reader:
            reader.execute("BEGIN TRANSACTION READ ONLY")
            alarm = threading.Timer(seconds, reader.interrupt)
            alarm.start()
            try:
                check_question(reader, sql)
                with reader.sql(sql).to_arrow_reader(BATCH_ROWS) as rows:
                    yield rows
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
        self._writes = []
        try:
            yield
        except BaseException:
            self._writer.rollback()
            raise
        self._writer.commit()
        if self._journal is not None:
            self._journal = self._journal + self._writes if self._journal_bytes < MAX_JOURNAL_BYTES else None

    def execute(self, sql: str, parameters: Parameters = None) -> None:
        self._write(lambda connection: connection.execute(sql, parameters))

    def append_spans(self, rows: pa.RecordBatch) -> None:
        self._append("spans", rows)

    def replace_runs(self, rows: pa.RecordBatch, revisions: Sequence[int]) -> None:
        """`revisions` are those of the rows that these succeed."""
        if revisions:
            listed = ",".join(map(str, revisions))
            self.execute(f"DELETE FROM runs WHERE revision >= {min(revisions)} AND revision IN ({listed})")
        self._append("runs", rows)

    def recover(self) -> None:
        """After a fatal error, such as a checkpoint that could not be written, DuckDB must be opened anew."""
        try:
            self._writer.execute("SELECT count(*) FROM meta").fetchall()
        except duckdb.Error:
            self._journal = None  # the commit that failed may be on disk after all
            self._reopen()

    def copy_to(self, folder: Path) -> None:
        """A consistent copy, made while writing goes on."""
        with self._copy(lambda begin: begin()) as copy:
            shutil.move(copy, folder / FILE)

    def purge(self, on_writer: OnWriter) -> None:
        """Deleted rows stay in the file until their blocks are reused, so this writes it anew. Writing goes on."""

        def begin_both(begin_copy: Callable[[], None]) -> None:
            begin_copy()
            self._journal, self._journal_bytes = [], 0

        with self._copy(lambda begin: on_writer(lambda: begin_both(begin))) as copy:
            on_writer(lambda: self._adopt(copy))

    def close(self) -> None:
        for connection in (*self._idle, *self._busy, self._writer):
            connection.close()
        self._idle.clear()

    def _append(self, table: str, rows: pa.RecordBatch) -> None:
        if self._journal is not None:
            self._journal_bytes += rows.nbytes
        self._write(lambda connection: connection.from_arrow(rows).insert_into(table))

    def _write(self, write: Write) -> None:
        write(self._writer)
        self._writes.append(write)

    @contextmanager
    def _copy(self, at_the_right_moment: OnWriter) -> Iterator[Path]:
        path = self._scratch / FILE

        def begin() -> None:
            reader.execute("BEGIN; SELECT count(*) FROM meta").fetchall()

        with self._copying:
            try:
                with self._reader() as reader, self._attached(reader, path):
                    at_the_right_moment(begin)
                    reader.execute("COPY FROM DATABASE store TO fresh; COMMIT")
                yield path
            except duckdb.Error as error:
                raise Overloaded(f"the store's file could not be copied: {error}") from error
            finally:
                self._journal = None
                for leftover in self._scratch.glob(f"{FILE}*"):
                    leftover.unlink()

    def _adopt(self, copy: Path) -> None:
        journal, self._journal = self._journal, None
        if journal is None:
            raise Overloaded("too many spans arrived while the store's file was written anew")
        with self._reader() as connection, self._attached(connection, copy):
            connection.execute("USE fresh; BEGIN")
            for write in journal:
                write(connection)
            connection.execute("COMMIT; CHECKPOINT fresh")
        self._reopen(copy)

    @contextmanager
    def _attached(self, connection: Connection, path: Path) -> Iterator[None]:
        attach(connection, path, "fresh")
        try:
            yield
        finally:
            with suppress(duckdb.TransactionException):  # there is none, unless something failed
                connection.rollback()
            connection.execute("USE store; DETACH fresh")

    @contextmanager
    def _reader(self) -> Iterator[Connection]:
        try:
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
        except _OUTAGES as error:
            raise Overloaded(f"the store cannot answer now: {error}") from error

    def _reopen(self, successor: Path | None = None) -> None:
        with self._readers:
            if not self._readers.wait_for(lambda: not self._busy, timeout=5):
                raise Overloaded("the store is busy with a long export or query")
            if successor:
                self._writer.execute("CHECKPOINT")  # a log left over would be replayed onto the successor
            self.close()
            try:
                if successor:
                    successor.replace(self._path)
            finally:
                self._writer = connect(self._path, self._scratch)
