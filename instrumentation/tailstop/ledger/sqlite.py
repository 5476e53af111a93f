"""The ledger in a file that a machine's processes share."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tailstop import process
from tailstop.deadline import seconds_left
from tailstop.errors import TailstopError
from tailstop.ledger.database import Row, Session, T, migration
from tailstop.ledger.errors import LedgerUnreachable, WouldBlock

PATIENCE_SECONDS = 10
# An event loop waits this long for another thread's transaction. If it gave up at once, its operation would go to a
# thread too, and be in the way of the next, so that a busy loop would never get the ledger back.
TURN_SECONDS = 0.002
SHORTEST_WAIT_SECONDS = 0.2
# A checkpoint waits for the disk, so we make them ourselves, when the caller can wait.
CHECKPOINT_AFTER_WRITES = 1000
KEPT_LOG_BYTES = 20 << 20  # it is slower to grow the log again than to overwrite it; a longer one is checkpointed
MEASURE_LOG_AFTER_WRITES = 50
NETWORK_DISKS = ("nfs", "cifs", "smb", "ceph", "lustre", "afs", "fuse.sshfs", "fuse.glusterfs", "fuse.gcsfuse")
MOUNTS = Path("/proc/self/mounts")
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
    address = "local"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._in_use = False
        self._writes = 0  # since the last checkpoint
        self._turns = 0  # that threads have had
        self._log = path.with_name(f"{path.name}-wal")
        self.transact(lambda _: None, writes=False)

    def transact(self, work: Callable[[Session], T], writes: bool, wait: bool = True) -> T:
        give_up = 0.0
        while True:
            try:
                mutex = self._lock(writes, wait)
                try:
                    return self._attempt(work, writes)
                finally:
                    mutex.release()
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.ProgrammingError | sqlite3.IntegrityError):
                    raise
                give_up = give_up or time.monotonic() + seconds_left(PATIENCE_SECONDS)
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

    def update_row(self, lock: bytes, sql: str, parameters: Sequence[Any], wait: bool = True) -> bool:
        mutex = self._lock(True, wait)
        try:
            if self._in_use or not self._connection:
                return False
            self._count_write()
            return self._execute(sql, parameters).rowcount == 1
        except sqlite3.DatabaseError:
            return False
        finally:
            mutex.release()

    def sync(self) -> None:
        # SQLite holds no lock on the log, so closing it here drops none.
        with _mutex, self._log.open("ab") as log:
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

    def _lock(self, writes: bool, wait: bool) -> "threading.RLock":
        """Takes the mutex, for the caller to release."""
        mutex = _mutex
        if not wait and (not self._connection or (writes and self._writes >= CHECKPOINT_AFTER_WRITES)):
            raise WouldBlock
        if not mutex.acquire(True, TURN_SECONDS):
            if not wait:
                raise WouldBlock
            turns, seconds = self._turns, max(seconds_left(PATIENCE_SECONDS), SHORTEST_WAIT_SECONDS)
            while not mutex.acquire(True, seconds):
                if turns == self._turns:  # a queue of this process's threads is no fault while it moves
                    raise LedgerUnreachable(f"the disk of the ledger {self.path} does not answer")
                turns = self._turns
        self._turns += 1
        return mutex

    def _count_write(self) -> None:
        """The checkpoint comes before the write, because the first write after one waits for the disk too."""
        self._writes += 1
        if self._writes > CHECKPOINT_AFTER_WRITES:
            self._checkpoint()
            self._writes = 0  # only now, so that an event loop does not wait its turn behind the disk
        elif self._writes % MEASURE_LOG_AFTER_WRITES == 0:
            self._measure_log()

    def _measure_log(self) -> None:
        """Large transactions, and processes that end early, make it long in few writes."""
        with suppress(OSError):
            if self._log.stat().st_size > KEPT_LOG_BYTES:
                self._writes = CHECKPOINT_AFTER_WRITES

    def _checkpoint(self) -> None:
        """Keeps writers out meanwhile, from a second connection, since the one that checkpoints may hold no lock.

        Before SQLite 3.51.3 a commit that meets a checkpoint can damage the file (sqlite.org/wal.html#walresetbug).
        """
        with closing(sqlite3.connect(self.path, timeout=0, isolation_level=None)) as writers_lock:
            writers_lock.execute("BEGIN IMMEDIATE")
            self._execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _attempt(self, work: Callable[[Session], T], writes: bool) -> T:
        if self._in_use:
            raise LedgerUnreachable("a finaliser or signal handler called the ledger in the middle of a transaction")
        connection = self._connection or self._connect()
        try:
            self._in_use = True
            if writes:
                self._count_write()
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
        self._measure_log()
        return connection


class SqliteInMemory(SqliteFile):
    """A ledger that ends with this object."""

    def __init__(self) -> None:
        self._own_mutex = threading.RLock()
        super().__init__(Path(":memory:"))

    def sync(self) -> None:
        """It has no disk."""

    def _lock(self, writes: bool, wait: bool) -> "threading.RLock":
        """The files' mutex may be held by a thread that waits for a disk."""
        self._own_mutex.acquire()
        return self._own_mutex

    def _count_write(self) -> None:
        """It has no log."""

    def _connect(self) -> sqlite3.Connection:
        connection = self._connection = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, connection.close).atexit = False
        connection.executescript(";".join(migration(0, "INTEGER", "in memory")))
        self._execute = connection.cursor().execute
        return connection


def refuse_network_disk(folder: Path) -> None:
    """SQLite's log needs memory that all of its users share, and a network disk's locks cannot be relied on."""
    try:
        mounts = [line.split() for line in MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:  # not Linux
        return
    kinds = {place.replace("\\040", " "): kind for _, place, kind, *_ in mounts}
    folder = folder.resolve()
    kind = next((kinds[str(place)] for place in (folder, *folder.parents) if str(place) in kinds), "")
    if kind.startswith(NETWORK_DISKS):
        raise TailstopError(
            f"{folder} is on a network disk ({kind}), where a ledger would be damaged; set TAILSTOP_HOME to a folder"
            " on a local disk, or TAILSTOP_URL to a collector"
        )


def _prepare(connection: sqlite3.Connection, path: Path) -> None:
    def is_new() -> bool:
        return not connection.execute("SELECT 1 FROM sqlite_master").fetchall()

    def still_to_do() -> list[str]:
        found = 0 if is_new() else connection.execute("SELECT format FROM published").fetchall()[0][0]
        return migration(found, "INTEGER", str(path))

    if is_new():
        path.chmod(0o600)
        connection.executescript("PRAGMA auto_vacuum=FULL; PRAGMA journal_mode=WAL")
    if still_to_do():
        connection.execute("BEGIN IMMEDIATE")
        for statement in still_to_do():  # another process may have had the lock first
            connection.execute(statement)
        connection.commit()
    connection.executescript("PRAGMA synchronous=NORMAL; PRAGMA secure_delete=ON")
    connection.execute(f"PRAGMA journal_size_limit={KEPT_LOG_BYTES}")
    connection.execute("PRAGMA wal_autocheckpoint=0")  # see `_checkpoint`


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
