"""The ledger in PostgreSQL, which any number of collectors share."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGresult
from psycopg_pool import ConnectionPool, PoolTimeout

from tailstop import process
from tailstop.errors import TailstopError
from tailstop.ledger.database import Row, Session, T, check_format, new_ledger
from tailstop.ledger.errors import LedgerUnreachable

CONNECTIONS = 10
PATIENCE_SECONDS = 3
ATTEMPTS = 3

DEFAULTS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "keepalives_idle": 10, "application_name": "tailstop"}
# A collector that freezes in a transaction must not keep its locks.
SESSION = """SET search_path = tailstop; SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '15s';
    SET plan_cache_mode = force_generic_plan"""

_inherited_pools: list[object] = []  # a child keeps these, since finalising one would wait for threads that it lacks

logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # it warns of every attempt, and an outage is logged once


class Connection(psycopg.Connection[Row]):
    """Sends a transaction's statements in as few round trips as it has reads, and plans each only once."""

    def set_up(self) -> None:
        self.execute(SESSION)
        self._loader = Transformer(self)
        self._names: dict[str, bytes] = {}
        self._unsent: list[bytes] = []

    def run(self, work: Callable[[Session], T], writes: bool) -> T:
        self._unsent = [b"BEGIN"] if writes else []
        try:
            result = work(self)
            if writes:
                self._send(b"COMMIT")
        except BaseException:
            if not self.closed:
                self.rollback()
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
        if (name := self._names.get(sql)) is None:
            first, *rest = sql.split("?")
            numbered = first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
            name = b"s%d" % len(self._names)
            self._exec(b"PREPARE %b AS %b" % (name, numbered.encode()))
            self._names[sql] = name
        return (
            b"EXECUTE %b(%b)" % (name, b",".join(map(self._literal, parameters))) if parameters else b"EXECUTE " + name
        )

    def _literal(self, value: object) -> bytes:
        if type(value) is int:
            return b"%d" % value
        if type(value) is bytes:
            return b"E'\\\\x%b'" % value.hex().encode()
        return psycopg.sql.Literal(value).as_bytes(self)

    def _send(self, last: bytes) -> PGresult:
        statements, self._unsent = [*self._unsent, last], []
        return self._exec(b";".join(statements))

    def _exec(self, statements: bytes) -> PGresult:
        """Gives the last one's result. A cursor would take several times the CPU that the server does."""
        result = self.pgconn.exec_(statements)
        if result.status == ExecStatus.FATAL_ERROR:
            if self.closed:
                raise psycopg.OperationalError(result.get_error_message())
            raise errors.error_from_result(result)
        return result


class Postgres:
    local = False

    def __init__(self, address: str) -> None:
        try:
            self._options: dict[str, Any] = {**DEFAULTS, **conninfo_to_dict(address)}
        except psycopg.ProgrammingError:
            raise TailstopError(
                "the ledger's address is malformed; write postgresql://user:password@host/name"
            ) from None
        self._options.update(autocommit=True, prepare_threshold=None)
        self.address = "/".join(str(self._options.get(part, "")) for part in ("host", "port", "dbname"))
        self._place = f"in PostgreSQL at {self._options.get('host', 'localhost')}"
        self._open_pool: ConnectionPool[Connection] | None = None
        try:
            with psycopg.connect(**self._options) as connection:
                _prepare(connection, self._place)
        except psycopg.Error as error:
            raise self._unreachable(error) from None
        self._pool()
        process.after_fork(self._leave_parents_pool)

    def transact(self, work: Callable[[Session], T], writes: bool, wait: bool = True) -> T:
        pool, attempts_left = self._pool(), ATTEMPTS
        while True:
            attempts_left -= 1
            try:
                connection = pool.getconn()
                try:
                    return connection.run(work, writes)
                finally:
                    pool.putconn(connection)
            except (psycopg.OperationalError, psycopg.InternalError) as error:
                if not attempts_left or isinstance(error, PoolTimeout | errors.LockNotAvailable):
                    raise self._unreachable(error) from None
                if not isinstance(error, errors.DeadlockDetected):
                    pool.drain()  # after a restart or a failover, the idle connections are no good either

    def update_row(self, lock: bytes, sql: str, parameters: Sequence[Any], wait: bool = True) -> bool:
        # With no BEGIN, the lock and the statement that are sent together are one transaction.
        return self.transact(lambda session: bool(session.rows(f"{sql} RETURNING 1", parameters, [lock])), False)

    def sync(self) -> None:
        """A commit has done that."""

    def scrub(self) -> None:
        """PostgreSQL's own vacuum does that."""

    def close(self) -> None:
        pool, self._open_pool = self._open_pool, None
        if pool:
            pool.close()

    def _leave_parents_pool(self) -> None:
        _inherited_pools.append(self._open_pool)
        self._open_pool = None

    def _pool(self) -> ConnectionPool[Connection]:
        if (pool := self._open_pool) is None:
            pool = self._open_pool = ConnectionPool(
                connection_class=Connection,
                kwargs=self._options,
                configure=Connection.set_up,
                min_size=1,
                max_size=CONNECTIONS,
                timeout=PATIENCE_SECONDS,
                reconnect_timeout=2,  # the next caller starts afresh, so the pool's backoff never grows long
                open=True,
            )
        return pool

    def _unreachable(self, error: psycopg.Error) -> LedgerUnreachable:
        return LedgerUnreachable(f"the ledger {self._place} cannot be used: {str(error).splitlines()[0]}")


def _prepare(connection: psycopg.Connection[Row], place: str) -> None:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('tailstop'))")
        connection.execute(SESSION)
        [(schema, table)] = connection.execute("SELECT to_regnamespace('tailstop'), to_regclass('tailstop.published')")
        if schema is None:
            connection.execute("CREATE SCHEMA tailstop")
        for statement in new_ledger("BIGINT") if table is None else ():
            connection.execute(statement)
        [(found,)] = connection.execute("SELECT format FROM published")
    check_format(found, place)
