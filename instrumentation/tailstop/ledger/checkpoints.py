"""Where a run stood, for the next process that starts it."""

from typing import ClassVar

from msgspec import Struct

from tailstop.ledger import journal
from tailstop.ledger.answers import RunInfo
from tailstop.ledger.transaction import Operation, Transaction


class Checkpoint(Struct):
    data: bytes  # JSON
    state: str = ""


class SaveCheckpoint(Operation[None]):
    """It replaces the run's last one. A killed run may save too, since that is when it matters."""

    for_agents: ClassVar[bool] = True
    run: RunInfo
    checkpoint: Checkpoint

    def apply(self, tx: Transaction) -> None:
        journal.write(tx, tx.run_or_new(self.run), f"checkpoint\n{self.run.id}", "checkpoint", self.checkpoint)


class LoadCheckpoint(Operation[Checkpoint | None]):
    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    run_id: str

    def apply(self, tx: Transaction) -> Checkpoint | None:
        return journal.read(tx, f"checkpoint\n{self.run_id}", Checkpoint)


class FollowThread(Operation[str]):
    """The run in which a framework's saved thread goes on: its last one if it `resumes`, else the one given."""

    for_agents: ClassVar[bool] = True
    thread: str
    run: RunInfo
    resumes: bool

    def apply(self, tx: Transaction) -> str:
        name = f"thread\n{self.thread}"
        if self.resumes and (run_id := journal.read(tx, name, str)):
            return run_id
        journal.write(tx, tx.run_or_new(self.run), name, "thread", self.run.id)
        return self.run.id
