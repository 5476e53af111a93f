"""Starting and ending pauses.

Those in force are part of `Settings`. Each change raises the version of the published settings, which every operation
checks anyway. So a pause binds the very next call in every process, and a call reads nothing more for it.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import ClassVar

from msgspec import structs

from tailstop.core.pauses import Pause, pause_on
from tailstop.core.refusal import Refusal
from tailstop.core.webhooks import EventType
from tailstop.errors import TailstopError
from tailstop.ledger import outbox
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.settings import decode_pause
from tailstop.ledger.transaction import Operation, Transaction, encode


def refusal_by_pause(
    tx: Transaction, chain: Sequence[RunRecord], labels: dict[str, str] | None = None
) -> Refusal | None:
    """A pause on a run binds the runs inside it. `labels` are a call's own, and cannot free it from its run's."""
    if not (pauses := tx.settings.pauses):
        return None
    run = chain[0]
    seen = [(member.info, member.info.labels) for member in chain]
    for info, its_labels in [*seen, (run.info, run.info.labels | labels)] if labels else seen:
        if pause := pause_on(pauses, tx.now, info.task, info.session, its_labels):
            return pause.refusal(run.info.id, run.account.steps)
    return None


class StartPause(Operation[Pause]):
    """A pause with the same id stays as it is, even if it has ended."""

    pause: Pause
    by: str | None = None  # replaces the pause's own; a personal token's name arrives here

    def apply(self, tx: Transaction) -> Pause:
        if known := _locked(tx, self.pause.id):
            return known
        pause = structs.replace(self.pause, by=self.by or self.pause.by, started_at=outbox.moment(tx.now))
        _tell(tx, "pause.started", pause)
        tx.write("INSERT INTO pauses VALUES (?, NULL, ?)", (key_of(pause.id), encode(pause)))
        publish_change(tx)
        return pause


class EndPause(Operation[Pause]):
    """One that has ended stays as it is."""

    id: str
    by: str | None = None  # None when its time has run out

    def apply(self, tx: Transaction) -> Pause:
        if not (pause := _locked(tx, self.id)):
            raise UnknownPause(f'there is no pause "{self.id}"')
        if not pause.ended_at:
            early = pause.holds_at(tx.now)
            pause.ended_at, pause.ended_by = (outbox.moment(tx.now), self.by) if early else (pause.until, None)
            _tell(tx, "pause.ended", pause)
            tx.write(
                "UPDATE pauses SET ended_ns = ?, record = ? WHERE key = ?", (tx.now, encode(pause), key_of(self.id))
            )
            publish_change(tx)
        return pause


class UnknownPause(TailstopError):
    pass


class Pauses(Operation[list[Pause]]):
    """The newest first."""

    reads_only: ClassVar[bool] = True
    ended: bool = False  # also those that have ended

    def apply(self, tx: Transaction) -> list[Pause]:
        rows = tx.rows("SELECT record FROM pauses" + ("" if self.ended else " WHERE ended_ns IS NULL"))
        found = [decode_pause(stored) for (stored,) in rows]
        for pause in found:
            if not pause.ended_at and not pause.holds_at(tx.now):  # no tick has come by yet
                pause.ended_at = pause.until
        found.sort(key=lambda pause: (pause.started_at, pause.id), reverse=True)
        return [pause for pause in found if self.ended or not pause.ended_at]


def run_out(tx: Transaction) -> list[str]:
    """The ids of the pauses whose time has passed, and whose end has not been told."""
    return [pause.id for pause in tx.settings.pauses if not pause.holds_at(tx.now)]


def erase_ended(tx: Transaction, sessions: list[str], labels: dict[str, str]) -> None:
    """One that is in force stays, since erasing lifts no limit."""
    for key, stored in tx.rows("SELECT key, record FROM pauses WHERE ended_ns IS NOT NULL"):
        pause = decode_pause(stored)
        if pause.session in sessions or labels.items() & pause.labels.items():
            tx.write("DELETE FROM pauses WHERE key = ?", (key,))


def publish_change(tx: Transaction) -> None:
    tx.write("UPDATE published SET version = version + 1")
    tx.durable = True


def _locked(tx: Transaction, pause_id: str) -> Pause | None:
    key = key_of(pause_id)
    rows = tx.rows("SELECT record FROM pauses WHERE key = ?", (key,), [key_of(f"lock\n{pause_id}")])
    return decode_pause(rows[0][0]) if rows else None


def _tell(tx: Transaction, kind: EventType, pause: Pause) -> None:
    dashboard = tx.settings.dashboard_url
    data = {
        "pause_id": pause.id,
        "task": pause.task,
        "labels": pause.labels,
        "session": pause.session,
        "all": pause.task is None and pause.session is None and not pause.labels,
        "until": _text(pause.until),
        "by": pause.ended_by if pause.ended_at else pause.by,
        "reason": pause.reason,
        "rule": pause.rule,
        "run_id": None,
        "url": f"{dashboard.rstrip('/')}/problems" if dashboard else None,
    }
    outbox.send(tx, kind, data, pause.notify, pause.id)


def _text(at: datetime | None) -> str | None:
    return at.isoformat(timespec="seconds").replace("+00:00", "Z") if at else None
