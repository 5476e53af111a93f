"""The ledger in a file that a machine's processes share."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tailstop import process
from tailstop.ledger.database import Row, Session, T, check_format, new_ledger
from tailstop.ledger.errors import LedgerUnreachable, WouldBlock

PATIENCE_SECONDS = 10
REMEDIES = {
    **dict.fromkeys(
        (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB),
        "; stop what uses it and restore a backup, or move it away, which forgets its kills and spending",
    ),
    **dict.fromkeys(
        (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY),
        "; set TAILSTOP_HOME to a folder that can be written, or TAILSTOP_URL to a collector",
    ),
}

_mutex = threading.RLock()
_open: "weakref.WeakSet[SqliteFile]" = weakref.WeakSet()


class SqliteFile:
    local = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._in_use = False
        self.transact(lambda _: None, writes=False)

    def transact(self, work: Callable[[Session], T], writes: bool, wait: bool = True) -> T:
        give_up = 0.0
        while True:
            try:
                with _mutex if wait else self._free_mutex():
                    return self._attempt(work, writes)
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.ProgrammingError | sqlite3.IntegrityError):
                    raise
                give_up = give_up or time.monotonic() + PATIENCE_SECONDS
                code = error.sqlite_errorcode & 0xFF
                if code == sqlite3.SQLITE_BUSY and not wait:
                    raise WouldBlock from None
                if code != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    remedy = REMEDIES.get(code, "")
                    raise LedgerUnreachable(f"the ledger {self.path} cannot be used: {error}{remedy}") from error
            # SQLite's own busy handler backs off so far that one process can starve for seconds.
            time.sleep(random.uniform(0.0001, 0.002))

    def rows(self, sql: str, parameters: Sequence[Any] = (), locks: Sequence[bytes] = ()) -> list[Row]:
        return self._execute(sql, parameters).fetchall()

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self._execute(sql, parameters)

    def swap(self, lock: bytes, sql: str, parameters: Sequence[Any], wait: bool = True) -> bool:
        with _mutex if wait else self._free_mutex():
            if self._in_use or not self._connection:
                return False
            try:
                return self._execute(sql, parameters).rowcount == 1
            except sqlite3.DatabaseError:
                return False

    def sync(self) -> None:
        # SQLite holds no lock on the log, so closing it here drops none.
        with _mutex, self.path.with_name(f"{self.path.name}-wal").open("ab") as log:
            os.fsync(log.fileno())

    def scrub(self) -> None:
        with _mutex:
            (self._connection or self._connect()).executescript(
                "PRAGMA busy_timeout=1000; PRAGMA wal_checkpoint(TRUNCATE); PRAGMA busy_timeout=0"
            )

    def close(self) -> None:
        with _mutex:
            if self._connection:
                self._connection.close()
                self._connection = None

    @contextmanager
    def _free_mutex(self) -> Iterator[None]:
        if not _mutex.acquire(blocking=False):
            raise WouldBlock
        try:
            if not self._connection:
                raise WouldBlock
            yield
        finally:
            _mutex.release()

    def _attempt(self, work: Callable[[Session], T], writes: bool) -> T:
        if self._in_use:
            raise LedgerUnreachable("a finaliser or signal handler called the ledger in the middle of a transaction")
        connection = self._connection or self._connect()
        try:
            self._in_use = True
            self._execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            result = work(self)
            self._execute("COMMIT")
            return result
        finally:
            self._in_use = False
            if connection.in_transaction:
                connection.rollback()

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            _prepare(connection, self.path)
        except BaseException:
            connection.close()
            raise
        self._connection, self._execute = connection, connection.cursor().execute
        _open.add(self)
        return connection


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    def is_new() -> bool:
        return not connection.execute("SELECT 1 FROM sqlite_master").fetchall()

    if is_new():
        path.chmod(0o600)
        connection.executescript("PRAGMA auto_vacuum=FULL; PRAGMA journal_mode=WAL; BEGIN IMMEDIATE")
        for statement in new_ledger("INTEGER") if is_new() else ():
            connection.execute(statement)
        connection.commit()
    check_format(connection.execute("SELECT format FROM published").fetchall()[0][0], str(path))
    connection.executescript("PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON; PRAGMA journal_size_limit=8388608")


def _before_fork() -> None:
    """A child inherits SQLite's idea of its locks but not the locks, and its commits then vanish."""
    _mutex.acquire()
    for file in list(_open):
        file.close()


def _in_child() -> None:
    global _mutex
    _mutex = threading.RLock()


process.before_fork(_before_fork, after_in_parent=lambda: _mutex.release())
process.after_fork(_in_child)
