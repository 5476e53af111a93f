"""Notes that let any guard tell which run a transcript continues."""

from typing import ClassVar

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.identity import owner_in
from tailstop.core.tokens import digest_of
from tailstop.ledger.transaction import Operation, Transaction, marks

# The value of a note that outlasts its run. A session's first run takes the session's id, which must not be used again.
SESSION_NOTE = b"session"


class Recalled(Struct):
    key: int
    value: bytes
    run_id: str
    session: str | None
    idle_seconds: float
    killed: bool


def _private(key: int, owner: str) -> int:
    """Each personal token has notes of its own, so that none can steer a call of another's."""
    return int.from_bytes(digest_of(f"{owner}\n{key}")[:8]) >> 1 if owner else key


def session_key(session: str) -> int:
    """Of the note that names a session's latest run."""
    return xxh3_64_intdigest(repr(("session", session)).encode()) >> 1


def keep(tx: Transaction, run_id: str, notes: dict[int, bytes]) -> None:
    if owner := owner_in(tx.known_run(run_id).info.labels):
        notes = {_private(key, owner): value for key, value in notes.items()}
    tx.write_many(
        "INSERT INTO memory VALUES {} ON CONFLICT (key) DO UPDATE"
        " SET run_id = excluded.run_id, at_ns = excluded.at_ns, value = excluded.value",
        [(key, run_id.encode(), tx.now, notes[key]) for key in sorted(notes)],
    )


class Recall(Operation[Recalled | None]):
    """The note under the first of these keys that has one."""

    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    keys: list[int]
    owner: str = ""

    def apply(self, tx: Transaction) -> Recalled | None:
        keys = [_private(key, tx.owner or self.owner) for key in self.keys]
        sql = f"SELECT key, run_id, at_ns, value FROM memory WHERE key IN ({marks(self.keys)})"
        rows = tx.rows(sql, keys) if keys else []
        for stored_key, run_id, at_ns, value in sorted(rows, key=lambda row: keys.index(row[0])):
            key = self.keys[keys.index(stored_key)]
            if run := tx.run(run_id.decode()):
                idle_seconds = max(0, tx.now - run.active_ns) / NS_PER_SECOND
                return Recalled(key, value, run.info.id, run.info.session, idle_seconds, run.kill is not None)
            if value == SESSION_NOTE:
                return Recalled(key, value, run_id.decode(), None, max(0, tx.now - at_ns) / NS_PER_SECOND, killed=False)
        return None
