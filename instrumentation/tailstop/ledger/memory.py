"""Notes that let any guard tell which run a transcript continues."""

from typing import ClassVar

from msgspec import Struct

from tailstop.core.events import NS_PER_SECOND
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


def keep(tx: Transaction, run_id: str, notes: dict[int, bytes]) -> None:
    for key in sorted(notes):
        tx.write(
            "INSERT INTO memory VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE"
            " SET run_id = excluded.run_id, at_ns = excluded.at_ns, value = excluded.value",
            (key, run_id.encode(), tx.now, notes[key]),
        )


class Recall(Operation[Recalled | None]):
    """The note under the first of these keys that has one."""

    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    keys: list[int]

    def apply(self, tx: Transaction) -> Recalled | None:
        sql = f"SELECT key, run_id, at_ns, value FROM memory WHERE key IN ({marks(self.keys)})"
        rows = tx.rows(sql, self.keys) if self.keys else []
        for key, run_id, at_ns, value in sorted(rows, key=lambda row: self.keys.index(row[0])):
            if run := tx.run(run_id.decode()):
                idle_seconds = max(0, tx.now - run.active_ns) / NS_PER_SECOND
                return Recalled(key, value, run.info.id, run.info.session, idle_seconds, run.kill is not None)
            if value == SESSION_NOTE:
                return Recalled(key, value, run_id.decode(), None, max(0, tx.now - at_ns) / NS_PER_SECOND, killed=False)
        return None
