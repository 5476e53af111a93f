"""Connections to the DuckDB file: a pool of readers, and one that writes.

Plain appends go to the write-ahead log. The log is applied to the tables when it is full, before a transaction, and
before any read, by the thread that needs it and under the write lock. `purge` copies the file while writing goes on,
keeps a journal of the commits made meanwhile, and replays that onto the copy before it swaps the two.
"""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import duckdb
import pyarrow as pa

from tailstop.errors import TailstopError
from tailstop_collector.store import waiting
from tailstop_collector.store.duckdb.sandbox import check_question, supervised
from tailstop_collector.store.duckdb.schema import FILE, TABLES, attach, connect, migrate, outdated_tables
from tailstop_collector.store.duckdb.wal import WriteAheadLog
from tailstop_collector.store.errors import Overloaded
from tailstop_collector.store.tables import Parameters, Rows

Connection = duckdb.DuckDBPyConnection
Statement = Callable[[Connection], object]

BATCH_ROWS = 16_384
MAX_JOURNAL_BYTES = 128 << 20
WRITER_SECONDS = 60  # that a reader waits for its turn to apply the log
WATCH_EVERY_SECONDS = 5
_OUTAGES = (
    *(duckdb.FatalException, duckdb.IOException, duckdb.OutOfMemoryException),
    *(duckdb.ConnectionException, duckdb.TransactionException, duckdb.InterruptException),
)


class DuckDB:
    """Any thread may read, and sees all that has been written. Writes take turns under a lock."""

    def __init__(self, folder: Path, scratch: Path, make_room: Callable[[], None]) -> None:
        self._make_room = make_room
        self._path, self._scratch = folder.resolve() / FILE, scratch.resolve()
        self._idle: list[Connection] = []
        self._busy: dict[Connection, float] = {}  # and since when
        self._readers = threading.Condition()
        self._writing, self._copying = threading.RLock(), threading.Lock()
        self._writes: list[Statement] | None = None  # of the open transaction
        self._journal: list[Statement] | None = None  # what has been committed since a rewrite began
        self._journal_bytes = 0
        try:
            self._open()
        except (duckdb.Error, OSError) as error:
            raise TailstopError(f"cannot open {self._path}: {error}") from error
        self._closed = threading.Event()
        threading.Thread(target=self._interrupt_late_readers, name="tailstop-deadlines", daemon=True).start()

    def query(self, sql: str, parameters: Parameters = None) -> pa.Table:
        with self._reader() as reader:
            return reader.sql(sql, params=parameters or None).to_arrow_table()

    @contextmanager
    def stream(self, sql: str, parameters: Parameters = None) -> Iterator[pa.RecordBatchReader]:
        with self._reader() as reader, reader.sql(sql, params=parameters or None).to_arrow_reader(BATCH_ROWS) as rows:
            yield rows

    @contextmanager
    def ask(self, sql: str, seconds: float) -> Iterator[pa.RecordBatchReader]:
        # On a connection of its own, since the sandbox redefines functions there.
        with self._reader() as reader, closing(reader.cursor().execute("USE store")) as own, supervised(own, seconds):
            check_question(own, sql)
            own.execute("BEGIN TRANSACTION READ ONLY")
            with own.sql(sql).to_arrow_reader(BATCH_ROWS) as rows:
                yield rows

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """On disk when the block has ended."""
        with self._writing:
            self._flush()
            with self._transaction():
                yield

    def execute(self, sql: str, parameters: Parameters = None) -> None:
        """Only inside a transaction."""
        self._write(lambda connection: connection.execute(sql, parameters))

    def append(self, rows: Rows) -> None:
        """Part of the open transaction if there is one. Else it is one of its own, and much quicker."""
        with self._writing:
            if self._writes is not None:
                self._insert(rows)
                return
            if self._wal.full:
                self._flush()
            self._wal.add(rows)

    def recover(self) -> None:
        """After a fatal error, such as a checkpoint that could not be written, DuckDB must be opened anew."""
        with self._writing:
            try:
                self._writer.execute("SELECT count(*) FROM meta").fetchall()
            except duckdb.Error:
                self._journal = None  # the commit that failed may be on disk after all
                self._reopen()

    def copy_to(self, folder: Path) -> None:
        with self._copy(journal=None) as copy:
            shutil.move(copy, folder / FILE)

    def purge(self) -> None:
        """Deleted rows stay in the file until their blocks are reused, so this writes it anew. Writing goes on."""
        with self._copy(journal=[]) as copy, self._writing:
            with self._reader() as connection, _attached(connection, copy):
                if self._journal is None:
                    raise Overloaded("too many spans arrived while the store's file was written anew")
                connection.execute("USE fresh; BEGIN")
                for write in self._journal:
                    write(connection)
                connection.execute("COMMIT; CHECKPOINT fresh")
            self._reopen(copy)

    def close(self) -> None:
        self._closed.set()
        self._disconnect()

    def _interrupt_late_readers(self) -> None:
        while not self._closed.wait(WATCH_EVERY_SECONDS):
            with self._readers, suppress(duckdb.ConnectionException):
                for reader, since in self._busy.items():
                    if time.monotonic() - since > waiting.LONGEST_SECONDS:
                        reader.interrupt()

    def _disconnect(self) -> None:
        for connection in (*self._idle, *self._busy, self._writer):
            connection.close()
        self._wal.close()
        self._idle.clear()

    def _open(self) -> None:
        self._writer = connect(self._path, self._scratch)
        [(applied,)] = self._writer.execute("SELECT staged FROM meta").fetchall()
        outdated = outdated_tables(self._writer)
        self._wal = WriteAheadLog(self._path.parent, applied, TABLES | outdated)
        if outdated:
            self._flush()  # first, since the log's rows have the columns that the tables have now
            migrate(self._writer)

    def _reopen(self, successor: Path | None = None) -> None:
        with self._readers:
            if not self._readers.wait_for(lambda: not self._busy, timeout=5):
                raise Overloaded("the store is busy with a long export or query")
            if successor:
                self._writer.execute("CHECKPOINT")  # a log left over would be replayed onto the successor
            self._disconnect()
            try:
                if successor:
                    successor.replace(self._path)
            finally:
                self._open()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._make_room()
        self._writer.begin()
        writes = self._writes = []
        try:
            yield
        except BaseException:
            self._writer.rollback()
            raise
        finally:
            self._writes = None
        self._writer.commit()
        if self._journal is not None:
            self._journal = self._journal + writes if self._journal_bytes < MAX_JOURNAL_BYTES else None

    def _write(self, write: Statement) -> None:
        assert self._writes is not None
        write(self._writer)
        self._writes.append(write)

    def _insert(self, rows: Rows) -> None:
        self._journal_bytes += rows.spans.nbytes + rows.runs.nbytes
        if rows.replaced:
            sql = "DELETE FROM runs WHERE revision >= $least AND revision IN (SELECT unnest($revisions))"
            self.execute(sql, {"least": min(rows.replaced), "revisions": rows.replaced})
        if rows.spans:
            self._write(lambda connection: connection.from_arrow(rows.spans).insert_into("spans"))
        if rows.runs:
            self._write(lambda connection: connection.from_arrow(rows.runs).insert_into("runs"))

    def _flush(self) -> None:
        if not self._wal:
            return
        if not self._writing.acquire(timeout=WRITER_SECONDS):
            raise Overloaded(f"a write to the store has not finished in {WRITER_SECONDS} s")
        try:
            if self._wal:
                with self._transaction():
                    self._insert(self._wal.gathered())
                    self.execute(f"UPDATE meta SET staged = {self._wal.number}")
                self._wal.clear()
        finally:
            self._writing.release()

    @contextmanager
    def _copy(self, journal: list[Statement] | None) -> Iterator[Path]:
        path = self._scratch / FILE
        with self._copying:
            try:
                with self._reader() as reader, _attached(reader, path):
                    with self._writing:
                        reader.execute("BEGIN; SELECT count(*) FROM meta").fetchall()  # fixes what the copy sees
                        self._journal, self._journal_bytes = journal, 0
                    reader.execute("COPY FROM DATABASE store TO fresh; COMMIT")
                yield path
            except duckdb.Error as error:
                raise Overloaded(f"the store's file could not be copied: {error}") from error
            finally:
                with self._writing:
                    self._journal = None
                for leftover in self._scratch.glob(f"{FILE}*"):
                    leftover.unlink()

    @contextmanager
    def _reader(self) -> Iterator[Connection]:
        try:
            self._flush()
            with self._readers:
                reader = self._idle.pop() if self._idle else self._writer.cursor().execute("USE store")
                self._busy[reader] = time.monotonic()
            try:
                yield reader
            finally:
                with self._readers:
                    del self._busy[reader]
                    self._idle.append(reader)
                    self._readers.notify_all()
        except duckdb.Error as error:
            if "Corrupt database file" in str(error):
                raise Overloaded(
                    f"{self._path} is damaged; restore a backup, or move {self._path.parent} away to start anew"
                ) from error
            if isinstance(error, _OUTAGES):
                raise Overloaded(f"the store cannot answer now: {error}") from error
            raise


@contextmanager
def _attached(connection: Connection, path: Path) -> Iterator[None]:
    attach(connection, path, "fresh")
    try:
        yield
    finally:
        with suppress(duckdb.TransactionException):  # there is none, unless something failed
            connection.rollback()
        connection.execute("USE store; DETACH fresh")
