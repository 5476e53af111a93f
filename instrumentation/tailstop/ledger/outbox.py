"""Webhooks wait here, written in the same transaction as what they tell of, until one process has delivered them."""

import random
import uuid
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from msgspec import Struct, msgpack

from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.format import run_page
from tailstop.core.webhooks import DRILL_LABEL, EventType, Notice, Webhook
from tailstop.errors import TailstopError
from tailstop.ledger.records import DAY_NS, RunRecord, key_of
from tailstop.ledger.transaction import Lane, Operation, Transaction, encode

LANES = 8  # deliveries to one endpoint at once. Events about one run or alert share a lane, which keeps their order.
CLAIM_NS = 15 * NS_PER_SECOND
LONGEST_PAUSE_SECONDS = 600
GIVE_UP_NS = 3 * DAY_NS


class Delivery(Struct, kw_only=True):
    id: str  # the `webhook-id` header, the same at every attempt
    webhook: str
    type: EventType
    run_id: str | None = None
    state: Literal["pending", "delivered", "failed"] = "pending"
    created_at: datetime
    attempts: int = 0
    last_attempt_at: datetime | None = None
    next_attempt_at: datetime | None = None
    status: int | None = None
    error: str | None = None


class Letter(Struct):
    delivery: Delivery
    endpoint: Webhook  # kept because it may come from one process's own file
    notice: Notice
    give_up_ns: int


decode_letter = msgpack.Decoder(Letter).decode


def moment(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns / NS_PER_SECOND, UTC)


def send(tx: Transaction, kind: EventType, data: dict[str, Any], notify: list[str] | None, subject: str) -> list[str]:
    """Queues the event for the webhooks named, else for all that take its type. Returns the deliveries' ids."""
    notice = Notice(kind, moment(tx.now).isoformat().replace("+00:00", "Z"), data)
    run_id = data.get("run_id")
    lane = key_of(subject)[0] % LANES
    ids = []
    for hook in tx.settings.config.webhooks:
        if hook.name in notify if notify is not None else hook.events is None or kind in hook.events:
            delivery = Delivery(
                id=f"msg_{uuid.uuid4().hex}", webhook=hook.name, type=kind, run_id=run_id, created_at=moment(tx.now)
            )
            record = encode(Letter(delivery, hook, notice, tx.now + GIVE_UP_NS))
            row = (delivery.id, hook.name, lane, run_id and key_of(run_id), tx.now + len(tx.lanes), tx.now, record)
            tx.write("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            tx.lanes.add((hook.name, lane))
            ids.append(delivery.id)
    return ids


def send_about_run(tx: Transaction, kind: EventType, run: RunRecord, notify: list[str] | None, **more: Any) -> None:
    info, dashboard = run.info, tx.settings.dashboard_url
    data = {
        "run_id": info.id,
        "session": info.session or None,
        "task": info.task,
        "labels": info.labels,
        **more,
        "tokens": run.account.tokens,
        "cost_usd": run.account.nanos / NANOS_PER_USD,
        "resource": info.resource,
        "url": run_page(dashboard, info.id) if dashboard else None,
        "drill": DRILL_LABEL in info.labels,
    }
    send(tx, kind, data, notify, info.id)


class SendTest(Operation[str]):
    webhook: str

    def apply(self, tx: Transaction) -> str:
        if not tx.settings.webhook(self.webhook):
            known = ", ".join(hook.name for hook in tx.settings.config.webhooks) or "none"
            raise TailstopError(f'no webhook is named "{self.webhook}"; the configuration has: {known}')
        return send(tx, "webhook.test", {"webhook": self.webhook}, [self.webhook], self.webhook)[0]


class Deliveries(Operation[list[Delivery]]):
    """The newest first."""

    reads_only: ClassVar[bool] = True
    limit: int = 100

    def apply(self, tx: Transaction) -> list[Delivery]:
        rows = tx.rows("SELECT record FROM outbox ORDER BY created_ns DESC LIMIT ?", (max(self.limit, 0),))
        return [decode_letter(stored).delivery for (stored,) in rows]


class Redeliver(Operation[Delivery]):
    id: str

    def apply(self, tx: Transaction) -> Delivery:
        if not (found := _locked(tx, self.id)):
            raise TailstopError(f'no delivery has the id "{self.id}"')
        letter, lane = found
        letter.delivery.state, letter.give_up_ns = "pending", tx.now + GIVE_UP_NS
        _save(tx, letter, tx.now)
        tx.lanes.add(lane)
        return letter.delivery


def due_lanes(tx: Transaction) -> list[Lane]:
    rows = tx.rows("SELECT DISTINCT webhook, lane FROM outbox WHERE due_ns IS NOT NULL AND due_ns <= ?", (tx.now,))
    return [(webhook, lane) for webhook, lane in rows]


def next_in(tx: Transaction, lane: Lane) -> Letter | None:
    """The oldest due letter, addressed as the configuration now says. The lane stays locked for `claim`."""
    sql = "SELECT record FROM outbox WHERE webhook = ? AND lane = ? AND due_ns IS NOT NULL AND due_ns <= ?"
    rows = tx.rows(f"{sql} ORDER BY created_ns LIMIT 1", (*lane, tx.now), [key_of(f"lane\n{lane}")])
    if not rows:
        return None
    letter = decode_letter(rows[0][0])
    letter.endpoint = tx.settings.webhook(lane[0]) or letter.endpoint
    return letter


def claim(tx: Transaction, letter: Letter) -> None:
    """No other process takes it until this one has had time to try."""
    sql = "UPDATE outbox SET due_ns = ? WHERE id = ? AND due_ns IS NOT NULL"
    tx.write(sql, (tx.now + CLAIM_NS, letter.delivery.id))


def record_attempt(tx: Transaction, delivery_id: str, status: int | None, error: str | None) -> None:
    if not (found := _locked(tx, delivery_id)) or found[0].delivery.state != "pending":
        return
    letter = found[0]
    delivery = letter.delivery
    delivery.attempts += 1
    delivery.last_attempt_at, delivery.status, delivery.error = moment(tx.now), status, error
    if error is None or tx.now > letter.give_up_ns or delivery.type == "webhook.test":
        delivery.state = "failed" if error else "delivered"
        _save(tx, letter, None)
    else:
        pause = min(2 ** min(delivery.attempts - 1, 20), LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)
        _save(tx, letter, tx.now + int(pause * NS_PER_SECOND))


def _locked(tx: Transaction, delivery_id: str) -> tuple[Letter, Lane] | None:
    sql = "SELECT record, webhook, lane FROM outbox WHERE id = ?"
    rows = tx.rows(sql, (delivery_id,), [key_of(delivery_id)]) if delivery_id.isidentifier() else []
    return (decode_letter(rows[0][0]), (rows[0][1], rows[0][2])) if rows else None


def _save(tx: Transaction, letter: Letter, due_ns: int | None) -> None:
    letter.delivery.next_attempt_at = moment(due_ns) if due_ns else None
    tx.write("UPDATE outbox SET due_ns = ?, record = ? WHERE id = ?", (due_ns, encode(letter), letter.delivery.id))
