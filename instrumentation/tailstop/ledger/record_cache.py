"""The decoded record of a busy run, kept between its operations.

A full transaction takes four statements and decodes the record. Most admits and settles touch just one run, so they
are applied to the cached record with no lock, and one UPDATE stores the outcome if the stored record and the
published configuration are still as they were. In any other case the cached record is thrown away, and the engine
applies the operation again in a full transaction.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from tailstop.ledger.database import Database, Row, Session
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.settings import Settings
from tailstop.ledger.transaction import NeedsLocks, Operation, Result, Transaction, encode

IF_UNCHANGED = "WHERE key = ? AND record = ? AND (SELECT version FROM published) = ?"
UPDATE = f"UPDATE runs SET record = ? {IF_UNCHANGED}"
UPDATE_WITH_DUE = f"UPDATE runs SET due_ns = ?, record = ? {IF_UNCHANGED}"  # slower, since `due_ns` has an index


class DeferredSession:
    """It cannot read, and puts off its writes."""

    def __init__(self) -> None:
        self.writes: list[tuple[str, Sequence[Any]]] = []

    def rows(self, sql: str, parameters: Sequence[Any] = (), locks: Sequence[bytes] = ()) -> list[Row]:
        raise NeedsLocks

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self.writes.append((sql, parameters))


class CachedRun:
    def __init__(self, record: RunRecord, settings: Settings, settings_version: int | None) -> None:
        self._record, self._settings_version = record, settings_version
        self._key, self._stored = key_of(record.info.id), encode(record)
        session = DeferredSession()
        self._writes = session.writes
        # One transaction serves every operation, since one that passes `only_run` has left nothing else in it.
        self._tx = Transaction(session, 0, False, lambda *_: settings)
        self._tx.preload(self._key, record)
        self._in_use = threading.Lock()  # a failure leaves it locked for good, since the record may be half changed

    def apply(self, operation: Operation[Result], database: Database, now: int, wait: bool, owner: str) -> Result:
        """After NeedsLocks or WouldBlock, nothing has been stored."""
        if not self._in_use.acquire(False):
            raise NeedsLocks
        tx, record, due_ns = self._tx, self._record, self._record.due_ns
        tx.now, tx.owner = now, owner
        result = operation.apply(tx)
        if tx.only_run() is not record:
            raise NeedsLocks
        before, self._stored = self._stored, encode(record)
        sql, parameters = UPDATE, [self._stored, self._key, before, self._settings_version]
        if record.due_ns != due_ns:
            sql, parameters = UPDATE_WITH_DUE, [record.due_ns, *parameters]
        if self._writes:
            stored = database.transact(partial(self._update_and_write, sql, parameters), True, wait)
            self._writes.clear()
        else:
            stored = database.update_row(self._key, sql, parameters, wait)
        if not stored:
            raise NeedsLocks
        self._in_use.release()
        return result

    def _update_and_write(self, sql: str, parameters: Sequence[Any], session: Session) -> bool:
        if not session.rows(f"{sql} RETURNING 1", parameters, [self._key]):
            return False
        for statement in self._writes:
            session.write(*statement)
        return True
