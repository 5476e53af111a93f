"""What a run keeps beside its record: tool calls, approvals and a checkpoint. They are deleted with the run.

An operation loads the run, which locks it, before it changes any of these rows.
"""

from typing import ClassVar, Literal, TypeVar

from msgspec import Struct, msgpack

from tailstop.core.accounts import RunInfo
from tailstop.core.identity import owner_in
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.transaction import Operation, Transaction, encode

Record = TypeVar("Record")
Kind = Literal["call", "read", "write", "pending", "answered", "checkpoint", "thread"]

UPSERT = """INSERT INTO journal VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET run_key = excluded.run_key, kind = excluded.kind, at_ns = excluded.at_ns, record = excluded.record"""


def read(tx: Transaction, name: str, shape: type[Record]) -> Record | None:
    rows = tx.rows("SELECT record FROM journal WHERE key = ?", (key_of(name),))
    return msgpack.decode(rows[0][0], type=shape) if rows else None


def newest(tx: Transaction, kind: Kind, shape: type[Record], run_id: str | None, limit: int) -> list[Record]:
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
        return read(tx, f"checkpoint\n{self.run_id}", Checkpoint) if tx.run(self.run_id) else None


class FollowThread(Operation[str]):
    """Chooses the run for a framework's saved thread: the thread's last run if it `resumes`, else the one given."""

    for_agents: ClassVar[bool] = True
    thread: str
    run: RunInfo
    resumes: bool

    def apply(self, tx: Transaction) -> str:
        owner = owner_in(self.run.labels)
        name = f"thread of {owner}\n{self.thread}" if owner else f"thread\n{self.thread}"
        if self.resumes and (run_id := read(tx, name, str)):
            return run_id
        write(tx, tx.run_or_new(self.run), name, "thread", self.run.id)
        return self.run.id
