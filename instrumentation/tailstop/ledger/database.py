"""What the ledger needs of a database, and the tables that it keeps there."""

import os
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, Protocol, TypeVar

from tailstop.errors import TailstopError

Row = tuple[Any, ...]
T = TypeVar("T")

FORMAT_1 = [
    "CREATE TABLE published (format BIGINT NOT NULL, version BIGINT NOT NULL, record BYTEA)",
    "INSERT INTO published VALUES (1, 0, NULL)",
    "CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL)",
    "INSERT INTO counters VALUES ('changes', {changes}), ('kills', 0), ('refusals', 0), ('identity', {identity})",
    "CREATE TABLE runs (key BYTEA PRIMARY KEY, due_ns BIGINT NOT NULL, changed BIGINT, record BYTEA NOT NULL)",
    "CREATE INDEX runs_due ON runs (due_ns)",
    "CREATE INDEX runs_changed ON runs (changed) WHERE changed IS NOT NULL",
    "CREATE TABLE accounts (key BYTEA PRIMARY KEY, keep_until_ns BIGINT NOT NULL, record BYTEA NOT NULL)",
    "CREATE TABLE memory (key {integer} PRIMARY KEY, run_id BYTEA NOT NULL, at_ns BIGINT NOT NULL, value BYTEA)",
    "CREATE TABLE alerts (key BYTEA PRIMARY KEY, resolved_ns BIGINT, ends_ns BIGINT, record BYTEA NOT NULL)",
    """CREATE TABLE outbox (id TEXT PRIMARY KEY, webhook TEXT NOT NULL, lane BIGINT NOT NULL, run_key BYTEA,
        created_ns BIGINT NOT NULL, due_ns BIGINT, record BYTEA NOT NULL)""",
    "CREATE INDEX outbox_due ON outbox (webhook, lane, created_ns) WHERE due_ns IS NOT NULL",
    "CREATE INDEX outbox_created ON outbox (created_ns)",
    """CREATE TABLE journal (key BYTEA PRIMARY KEY, run_key BYTEA NOT NULL, kind TEXT NOT NULL, at_ns BIGINT NOT NULL,
        record BYTEA NOT NULL)""",
    "CREATE INDEX journal_run ON journal (run_key, kind)",
    "CREATE INDEX journal_kind ON journal (kind, at_ns)",
]
FORMAT_2 = [
    "CREATE TABLE tokens (key BYTEA PRIMARY KEY, record BYTEA NOT NULL)",
    "CREATE TABLE owners (key BYTEA PRIMARY KEY, keep_until_ns BIGINT NOT NULL, record BYTEA NOT NULL)",
    "CREATE INDEX owners_keep ON owners (keep_until_ns)",
    "CREATE TABLE edits (key {integer} PRIMARY KEY, at_ns BIGINT NOT NULL, record BYTEA NOT NULL)",
    "CREATE TABLE pauses (key BYTEA PRIMARY KEY, ended_ns BIGINT, record BYTEA NOT NULL)",
    "CREATE TABLE problems (key BYTEA PRIMARY KEY, keep_until_ns BIGINT NOT NULL, record BYTEA NOT NULL)",
]
# Each list brings the format before it to its own. A list that has been released never changes.
MIGRATIONS = [FORMAT_1, FORMAT_2]
FORMAT = len(MIGRATIONS)


class Session(Protocol):
    """One transaction. Statements take `?` parameters."""

    def rows(self, sql: str, parameters: Sequence[Any] = (), locks: Sequence[bytes] = ()) -> list[Row]:
        """Reads once no other transaction has any of `locks`, which are taken in order and kept to the end."""

    def write(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        """May be put off until the next read or the commit."""


class Database(Protocol):
    local: bool
    address: str  # tells it from other ledgers, and holds no secret

    def transact(self, work: Callable[[Session], T], writes: bool, wait: bool = True) -> T:
        """Commits unless `work` raises. It may call `work` more than once. Only a local one is asked not to `wait`."""

    def update_row(self, lock: bytes, sql: str, parameters: Sequence[Any], wait: bool = True) -> bool:
        """Whether this statement, as a transaction of its own, changed a row. False for any trouble too."""

    def sync(self) -> None:
        """Makes what is committed outlast a power cut."""

    def scrub(self) -> None:
        """Leaves no copy of deleted rows where that can be helped."""

    def close(self) -> None: ...


def migration(found: int, integer: str, place: str) -> list[str]:
    """The statements that bring a ledger from the format `found`, which is 0 for an empty database, to ours.

    Run them in one transaction, so that a process which is killed halfway leaves the ledger as it was. `integer` is
    the database's type for a whole-number key.
    """
    if found > FORMAT:
        raise TailstopError(
            f"the ledger {place} has format {found}, newer than this Tailstop's {FORMAT}; upgrade Tailstop"
        )
    if found == FORMAT:
        return []
    identity = int.from_bytes(os.urandom(7))
    changes = time.time_ns() // 1000  # past the cursor that a store kept from a ledger that was lost
    statements = [*chain.from_iterable(MIGRATIONS[found:]), f"UPDATE published SET format = {FORMAT}"]
    return [statement.format(integer=integer, identity=identity, changes=changes) for statement in statements]
