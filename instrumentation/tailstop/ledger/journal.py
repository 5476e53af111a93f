"""What a run keeps beside its record: tool calls, approvals and a checkpoint. It goes when the run does.

Whoever changes a run's rows has locked that run.
"""

from typing import ClassVar, Literal, TypeVar

from msgspec import Struct, msgpack

from tailstop.ledger.answers import RunInfo
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.transaction import Operation, Transaction, encode

Kept = TypeVar("Kept")
Kind = Literal["call", "read", "write", "pending", "answered", "checkpoint", "thread"]

UPSERT = """INSERT INTO journal VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET run_key = excluded.run_key, kind = excluded.kind, at_ns = excluded.at_ns, record = excluded.record"""


def read(tx: Transaction, name: str, shape: type[Kept]) -> Kept | None:
    rows = tx.rows("SELECT record FROM journal WHERE key = ?", (key_of(name),))
    return msgpack.decode(rows[0][0], type=shape) if rows else None


def newest(tx: Transaction, kind: Kind, shape: type[Kept], run_id: str | None, limit: int) -> list[Kept]:
    of_run, run_keys = ("", ()) if run_id is None else ("AND run_key = ?", (key_of(run_id),))
    sql = f"SELECT record FROM journal WHERE kind = ? {of_run} ORDER BY at_ns DESC LIMIT ?"
    return [msgpack.decode(stored, type=shape) for (stored,) in tx.rows(sql, (kind, *run_keys, limit))]


def write(tx: Transaction, run: RunRecord, name: str, kind: Kind, record: object) -> None:
    if run.history.erased:
        return
    run.history.has_journal = True
    tx.write(UPSERT, (key_of(name), key_of(run.info.id), kind, tx.now, encode(record)))


def forget(tx: Transaction, run: RunRecord, kind: Kind) -> None:
    tx.write("DELETE FROM journal WHERE run_key = ? AND kind = ?", (key_of(run.info.id), kind))


class Checkpoint(Struct):
    data: bytes  # JSON
    state: str = ""


class SaveCheckpoint(Operation[None]):
    """It replaces the run's last one. A killed run may save too, since that is when it matters."""

    for_agents: ClassVar[bool] = True
    run: RunInfo
    checkpoint: Checkpoint

    def apply(self, tx: Transaction) -> None:
        write(tx, tx.run_or_new(self.run), f"checkpoint\n{self.run.id}", "checkpoint", self.checkpoint)


class LoadCheckpoint(Operation[Checkpoint | None]):
    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    run_id: str

    def apply(self, tx: Transaction) -> Checkpoint | None:
        return read(tx, f"checkpoint\n{self.run_id}", Checkpoint)


class FollowThread(Operation[str]):
    """The run in which a framework's saved thread goes on: its last one if it `resumes`, else the one given."""

    for_agents: ClassVar[bool] = True
    thread: str
    run: RunInfo
    resumes: bool

    def apply(self, tx: Transaction) -> str:
        name = f"thread\n{self.thread}"
        if self.resumes and (run_id := read(tx, name, str)):
            return run_id
        write(tx, tx.run_or_new(self.run), name, "thread", self.run.id)
        return self.run.id
