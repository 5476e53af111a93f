"""The ledger in PostgreSQL, which any number of collectors share.

A direct connection keeps its settings and its prepared statements. Behind a pooler each transaction may get another
server connection, so there nothing is kept: a transaction brings its settings along, and its statements are sent whole.
"""

import re
import select
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote

import psycopg
from psycopg import errors
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from tailstop import process
from tailstop.deadline import on_thread, seconds_left
from tailstop.errors import TailstopError
from tailstop.ledger.database import Row, Session, T, migration
from tailstop.ledger.errors import LedgerUnreachable, NotAllowed, OperationFailed

CONNECTIONS = 10
CONNECT_SECONDS = 5
TIMEOUT_SECONDS = 10.0  # for one round trip, outside any deadline
ATTEMPTS = 3

DEFAULTS = {
    "connect_timeout": CONNECT_SECONDS,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 10,
    "application_name": "tailstop",
}
# A collector that freezes in a transaction must not keep its locks.
SETTINGS = (b"search_path = tailstop", b"idle_in_transaction_session_timeout = '10s'", b"lock_timeout = '15s'")
FOR_SESSION = b";".join(
    b"SET " + setting
    for setting in (
        *SETTINGS,
        b"default_transaction_isolation = 'read committed'",
        b"plan_cache_mode = force_generic_plan",
    )
)
FOR_TRANSACTION = b";".join([b"SET TRANSACTION ISOLATION LEVEL READ COMMITTED", *(b"SET LOCAL " + s for s in SETTINGS)])
# A failed connection has no error code. These are the words of PostgreSQL and PgBouncer for a wrong user or database.
REFUSED = re.compile(r"authentication failed|no password supplied|pg_hba|does not exist|no such (user|database)")

_inherited: list[object] = []  # a child keeps its parent's connections, since closing one would end it for both


class Connection(psycopg.Connection[Row]):
    """Sends a transaction's statements in as few round trips as it has reads, and plans each only once."""

    def set_up(self) -> None:
        self._loader = Transformer(self)
        self._names: dict[str, bytes] = {}
        self._unsent: list[bytes] = []
        # A pooler makes up the process id that it gives a client.
        self._pooled = self._exec(b"SELECT pg_backend_pid()").get_value(0, 0) != b"%d" % self.pgconn.backend_pid
        if not self._pooled:
            self._exec(FOR_SESSION)

    def run(self, work: Callable[[Session], T], writes: bool, prepares: bool = True) -> T:
        self._writes, self._prepares, self._unsent = writes, prepares and not self._pooled, []
        try:
            result = work(self)
            if writes:
                self._send(b"COMMIT")
        except BaseException:
            if self.pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
                with suppress(psycopg.Error, TimeoutError):
                    self._exec(b"ROLLBACK")
            raise
        return result

    def rows(self, sql: str, parameters: Sequence[Any] = (), locks: Sequence[bytes] = ()) -> list[Row]:
        for lock in locks:
            self.write("SELECT pg_advisory_xact_lock(?)", (int.from_bytes(lock[:8], signed=True),))
        result = self._send(self._statement(sql, parameters))
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self._unsent.append(self._statement(sql, parameters))

    def _statement(self, sql: str, parameters: Sequence[Any]) -> bytes:
        literals = [self._literal(value) for value in parameters]
        if not self._prepares:
            return _filled(sql, [b"(%b)" % literal for literal in literals])
        if (name := self._names.get(sql)) is None:
            name = b"s%d" % len(self._names)
            numbered = _filled(sql, [b"$%d" % (n + 1) for n in range(len(literals))])
            self._exec(b"PREPARE %b AS %b" % (name, numbered))
            self._names[sql] = name
        return b"EXECUTE %b(%b)" % (name, b",".join(literals)) if literals else b"EXECUTE " + name

    def _literal(self, value: object) -> bytes:
        if type(value) is int:
            return b"%d" % value
        if type(value) is bytes:
            return b"E'\\\\x%b'" % value.hex().encode()
        return psycopg.sql.Literal(value).as_bytes(self)

    def _send(self, last: bytes) -> PGresult:
        statements, self._unsent = [*self._unsent, last], []
        if self.pgconn.transaction_status == TransactionStatus.IDLE:
            statements[:0] = [b"BEGIN"] * self._writes + [FOR_TRANSACTION] * self._pooled
        return self._exec(b";".join(statements))

    def _exec(self, statements: bytes) -> PGresult:
        """Gives the last one's result. A cursor would take several times the CPU that the server does."""
        pgconn, end = self.pgconn, time.monotonic() + seconds_left(TIMEOUT_SECONDS)
        results = []
        try:
            pgconn.send_query(statements)
            while pgconn.flush():
                self._wait(select.POLLIN | select.POLLOUT, end)
            while True:
                while pgconn.is_busy():
                    self._wait(select.POLLIN, end)
                if (result := pgconn.get_result()) is None:
                    break
                results.append(result)
        except BaseException:
            self.close()  # its answer may still come
            raise
        if results[-1].status == ExecStatus.FATAL_ERROR:
            if self.closed:
                raise psycopg.OperationalError(results[-1].get_error_message())
            raise errors.error_from_result(results[-1])
        return results[-1]

    def _wait(self, events: int, end: float) -> None:
        """In Python, where libpq's own wait would heed neither a deadline nor Ctrl-C."""
        poll = select.poll()
        poll.register(self.pgconn.socket, events)
        if (seconds := end - time.monotonic()) <= 0 or not poll.poll(seconds * 1000):
            raise TimeoutError
        self.pgconn.consume_input()


class Postgres:
    """Connects at first use."""

    local = False

    def __init__(self, address: str) -> None:
        try:
            self._options: dict[str, Any] = {**DEFAULTS, **conninfo_to_dict(_with_password_escaped(address))}
        except psycopg.ProgrammingError:
            raise TailstopError(
                "the ledger's address is malformed; write postgresql://user:password@host/name"
            ) from None
        self._options.update(autocommit=True, prepare_threshold=None)
        self.address = "/".join(str(self._options.get(part, "")) for part in ("host", "port", "dbname"))
        self._place = f"in PostgreSQL at {self._options.get('host', 'localhost')}"
        self._has_tables = False
        self._idle: list[Connection] = []
        self._places = threading.Semaphore(CONNECTIONS)
        process.after_fork(self._leave_parents_connections)

    def transact(self, work: Callable[[Session], T], writes: bool, wait: bool = True) -> T:
        attempts_left = ATTEMPTS
        while True:
            attempts_left -= 1
            try:
                return self._attempt(work, writes)
            except TimeoutError:
                raise LedgerUnreachable(f"the ledger {self._place} does not answer in time") from None
            except (psycopg.OperationalError, psycopg.InternalError) as error:
                if not attempts_left or isinstance(error, errors.LockNotAvailable):
                    raise LedgerUnreachable(self._cause(error)) from None
                if not isinstance(error, errors.DeadlockDetected):
                    self.close()  # after a restart or a failover, the idle connections are no good either
            except errors.InsufficientPrivilege as error:
                raise NotAllowed(self._cause(error)) from None
            except psycopg.Error as error:
                raise OperationFailed(self._cause(error)) from None

    def update_row(self, lock: bytes, sql: str, parameters: Sequence[Any], wait: bool = True) -> bool:
        # With no BEGIN, the lock and the statement that are sent together are one transaction.
        return self.transact(lambda session: bool(session.rows(f"{sql} RETURNING 1", parameters, [lock])), False)

    def sync(self) -> None:
        """A commit has done that."""

    def scrub(self) -> None:
        """PostgreSQL's own vacuum does that."""

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _leave_parents_connections(self) -> None:
        _inherited.append(self._idle)
        self._idle, self._places = [], threading.Semaphore(CONNECTIONS)

    def _attempt(self, work: Callable[[Session], T], writes: bool) -> T:
        """psycopg's own pool connects in the background, so its callers would wait out a timeout and get no cause."""
        places, connection = self._places, None
        if not places.acquire(timeout=seconds_left(TIMEOUT_SECONDS)):
            raise TimeoutError
        try:
            with suppress(IndexError):
                connection = self._idle.pop()
            connection = connection or self._connect()
            if not self._has_tables:
                connection.run(partial(_prepare, place=self._place), writes=True, prepares=False)
                self._has_tables = True
            return connection.run(work, writes)
        finally:
            if connection and connection.pgconn.transaction_status == TransactionStatus.IDLE:
                self._idle.append(connection)
            elif connection:
                connection.close()
            places.release()

    def _connect(self) -> Connection:
        try:
            connection = on_thread(partial(Connection.connect, **self._options), seconds_left(TIMEOUT_SECONDS))
        except psycopg.OperationalError as error:
            raise (NotAllowed if REFUSED.search(str(error)) else LedgerUnreachable)(self._cause(error)) from None
        connection.set_up()
        return connection

    def _cause(self, error: psycopg.Error) -> str:
        first_line = str(error).partition("\n")[0]
        return f"the ledger {self._place} cannot be used: {first_line}"


def _filled(sql: str, values: Sequence[bytes]) -> bytes:
    first, *rest = sql.encode().split(b"?")
    return first + b"".join(value + part for value, part in zip(values, rest, strict=True))


def _with_password_escaped(address: str) -> str:
    """libpq would take what follows a bare `@` or `/` for the host, and quote it in its errors."""
    return re.sub(r"^(\w+://[^:/?]*:)([^?]*)@", lambda found: f"{found[1]}{quote(found[2], safe='%')}@", address)


def _prepare(session: Session, place: str) -> None:
    session.write("SELECT pg_advisory_xact_lock(hashtext('tailstop'))")
    # `to_regclass` reads this connection's cache, which misses what another made while we waited for the lock.
    [(schema, table)] = session.rows(
        "SELECT (SELECT 1 FROM pg_namespace WHERE nspname = 'tailstop'),"
        " (SELECT 1 FROM pg_tables WHERE schemaname = 'tailstop' AND tablename = 'published')"
    )
    if schema is None:
        session.write("CREATE SCHEMA tailstop")
    found = 0 if table is None else session.rows("SELECT format FROM published")[0][0]
    for statement in migration(found, "BIGINT", place):
        session.write(statement)
