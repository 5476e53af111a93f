"""Webhooks wait in the outbox until one process has delivered them.

An entry is written in the same transaction as the event that it reports, so neither exists without the other. Each
webhook has several lanes, and each lane with due entries gets a thread, so a slow endpoint holds up no other. A
thread claims an entry for a few seconds, posts it, and records the attempt. Failures are retried with a backoff.
An endpoint's `Retry-After` holds back all of its lanes, and its 410 ends the delivery.
"""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Any, ClassVar, Literal

from msgspec import Struct, field, msgpack

from tailstop import process
from tailstop.core.accounts import DAY_NS
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.format import run_page
from tailstop.core.identity import own_trace_id
from tailstop.core.webhooks import DRILL_LABEL, EventType, Notice, PostOutcome, Webhook
from tailstop.errors import TailstopError, log
from tailstop.ledger.errors import LedgerUnreachable
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.settings import COLLECTOR
from tailstop.ledger.transaction import Lane, Operation, Transaction, encode, new_request_id

LANES = 8  # deliveries to one endpoint at once. Events about one run or alert share a lane, which keeps their order.
CLAIM_NS = 15 * NS_PER_SECOND
LONGEST_PAUSE_SECONDS = 600
LONGEST_RETRY_AFTER_SECONDS = 3600
GIVE_UP_NS = 3 * DAY_NS
GONE = 410
REMOVED = "the webhook was removed"


class Delivery(Struct, kw_only=True):
    id: str  # the `webhook-id` header, the same at every attempt
    webhook: str
    type: EventType
    run_id: str | None = None
    state: Literal["pending", "delivered", "failed", "cancelled"] = "pending"
    created_at: datetime
    attempts: int = 0
    last_attempt_at: datetime | None = None
    next_attempt_at: datetime | None = None
    status: int | None = None
    error: str | None = None


class OutboxEntry(Struct):
    delivery: Delivery
    endpoint: Webhook  # kept because it may come from one process's own file
    notice: Notice
    give_up_ns: int
    source: str = ""  # whose configuration has the webhook; see `Settings.knows`


decode_entry = msgpack.Decoder(OutboxEntry).decode


def moment(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns / NS_PER_SECOND, UTC)


def send(
    tx: Transaction,
    kind: EventType,
    data: dict[str, Any],
    notify: list[str] | None,
    subject: str,
    *,
    to_slack: bool = True,
) -> list[str]:
    """Queues the event for the webhooks named, else for all that take its type. Returns the deliveries' ids."""
    notice = Notice(kind, moment(tx.now).isoformat().replace("+00:00", "Z"), data)
    run_id = data.get("run_id")
    lane = key_of(subject)[0] % LANES
    ids = []
    for hook in tx.settings.config.webhooks:
        if (hook.takes(kind) if notify is None else hook.name in notify) and (to_slack or hook.format != "slack"):
            delivery = Delivery(
                id=f"msg_{uuid.uuid4().hex}", webhook=hook.name, type=kind, run_id=run_id, created_at=moment(tx.now)
            )
            record = encode(
                OutboxEntry(delivery, hook, notice, tx.now + GIVE_UP_NS, tx.settings.source_of_webhook(hook))
            )
            row = (delivery.id, hook.name, lane, run_id and key_of(run_id), tx.now + len(tx.lanes), tx.now, record)
            tx.write("INSERT INTO outbox VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            tx.lanes.add((hook.name, lane))
            ids.append(delivery.id)
    return ids


def send_about_run(tx: Transaction, kind: EventType, run: RunRecord, notify: list[str] | None, **more: Any) -> None:
    info, dashboard = run.info, tx.settings.dashboard_url
    data = {
        "run_id": info.id,
        "trace_id": info.trace_id or own_trace_id(info.id),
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
    send(tx, kind, data, notify, info.id, to_slack=not (kind in ("run.killed", "run.resumed") and run.history.digested))


class SendTest(Operation[str]):
    webhook: str
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> str:
        return tx.once(self.request_id, str, lambda: self._queue(tx))

    def _queue(self, tx: Transaction) -> str:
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
        return [decode_entry(stored).delivery for (stored,) in rows]


class Redeliver(Operation[Delivery]):
    id: str
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> Delivery:
        entry, lane = _known(tx, self.id)
        tx.once(self.request_id, type(None), lambda: self._queue(tx, entry, lane))
        return entry.delivery

    def _queue(self, tx: Transaction, entry: OutboxEntry, lane: Lane) -> None:
        entry.delivery.state, entry.give_up_ns = "pending", tx.now + GIVE_UP_NS
        _save(tx, entry, tx.now)
        tx.lanes.add(lane)


class CancelDelivery(Operation[Delivery]):
    """One that is no longer pending stays as it is."""

    id: str

    def apply(self, tx: Transaction) -> Delivery:
        entry, _ = _known(tx, self.id)
        _cancel(tx, entry, entry.delivery.error)
        return entry.delivery


def cancel_removed(tx: Transaction, kept: list[Webhook]) -> None:
    """Cancels what waits for the collector's webhooks that are not among these."""
    names = {hook.name for hook in kept}
    for delivery_id, name in tx.rows("SELECT id, webhook FROM outbox WHERE due_ns IS NOT NULL ORDER BY id LIMIT 1000"):
        if name not in names and (found := _locked(tx, delivery_id)) and found[0].source == COLLECTOR:
            _cancel(tx, found[0], REMOVED)


def due_lanes(tx: Transaction) -> list[Lane]:
    rows = tx.rows("SELECT DISTINCT webhook, lane FROM outbox WHERE due_ns IS NOT NULL AND due_ns <= ?", (tx.now,))
    return [(webhook, lane) for webhook, lane in rows]


def next_in(tx: Transaction, lane: Lane) -> OutboxEntry | None:
    """The oldest due entry, addressed as the configuration now says. The lane stays locked for `claim`."""
    sql = "SELECT record FROM outbox WHERE webhook = ? AND lane = ? AND due_ns IS NOT NULL AND due_ns <= ?"
    while rows := tx.rows(f"{sql} ORDER BY created_ns LIMIT 1", (*lane, tx.now), [key_of(f"lane\n{lane}")]):
        entry, endpoint = decode_entry(rows[0][0]), tx.settings.webhook(lane[0])
        paused = tx.rows("SELECT at_ns FROM memory WHERE key = ? AND at_ns > ?", (_pause_key(lane[0]), tx.now))
        if endpoint is None and tx.settings.knows(entry.source):
            _cancel(tx, entry, REMOVED)
        elif paused and entry.delivery.type != "webhook.test":
            _save(tx, entry, paused[0][0])
        else:
            entry.endpoint = endpoint or entry.endpoint
            return entry
    return None


def claim(tx: Transaction, entry: OutboxEntry) -> None:
    """No other process takes it until this one has had time to try."""
    sql = "UPDATE outbox SET due_ns = ? WHERE id = ? AND due_ns IS NOT NULL"
    tx.write(sql, (tx.now + CLAIM_NS, entry.delivery.id))


def record_attempt(tx: Transaction, delivery_id: str, outcome: PostOutcome) -> None:
    if not (found := _locked(tx, delivery_id)) or found[0].delivery.state != "pending":
        return
    entry = found[0]
    delivery = entry.delivery
    delivery.attempts += 1
    status, error = outcome.status, outcome.error
    delivery.last_attempt_at, delivery.status, delivery.error = moment(tx.now), status, error
    if asked := min(outcome.retry_after_seconds, LONGEST_RETRY_AFTER_SECONDS):
        sql = "INSERT INTO memory VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET at_ns = excluded.at_ns"
        tx.write(sql, (_pause_key(delivery.webhook), b"", tx.now + int(asked * NS_PER_SECOND), b""))
    if error is None or status == GONE or tx.now > entry.give_up_ns or delivery.type == "webhook.test":
        delivery.state = "failed" if error else "delivered"
        _save(tx, entry, None)
    else:
        pause = min(2 ** min(delivery.attempts - 1, 20), LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1)
        _save(tx, entry, tx.now + int(max(pause, asked) * NS_PER_SECOND))


def _pause_key(webhook: str) -> int:
    """Of the note whose time says until when the endpoint has asked to be left alone."""
    return int.from_bytes(key_of(f"pause\n{webhook}")[:7])


def _cancel(tx: Transaction, entry: OutboxEntry, why: str | None) -> None:
    if entry.delivery.state == "pending":
        entry.delivery.state, entry.delivery.error = "cancelled", why
        _save(tx, entry, None)


def _known(tx: Transaction, delivery_id: str) -> tuple[OutboxEntry, Lane]:
    if not (found := _locked(tx, delivery_id)):
        raise TailstopError(f'no delivery has the id "{delivery_id}"')
    return found


def _locked(tx: Transaction, delivery_id: str) -> tuple[OutboxEntry, Lane] | None:
    sql = "SELECT record, webhook, lane FROM outbox WHERE id = ?"
    rows = tx.rows(sql, (delivery_id,), [key_of(delivery_id)]) if delivery_id.isidentifier() else []
    return (decode_entry(rows[0][0]), (rows[0][1], rows[0][2])) if rows else None


def _save(tx: Transaction, entry: OutboxEntry, due_ns: int | None) -> None:
    entry.delivery.next_attempt_at = moment(due_ns) if due_ns else None
    tx.write("UPDATE outbox SET due_ns = ?, record = ? WHERE id = ?", (due_ns, encode(entry), entry.delivery.id))


EXIT_WAIT_SECONDS = 2.0


class WebhookSender:
    """Runs the threads that deliver the outbox."""

    def __init__(self, transact: Callable[[Callable[[Transaction], Any], bool], Any], collector: bool) -> None:
        self._transact, self._collector = transact, collector
        self._closed = False
        self._reset()
        process.after_fork(self._reset)

    def start(self, lanes: Iterable[Lane]) -> None:
        with self._lock:
            for lane in lanes:
                self._woken.add(lane)
                if lane not in self._threads and not self._closed:
                    self._spawn(lane)

    def retry(self) -> None:
        self.start(self._transact(due_lanes, False))

    def wait(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        for thread in list(self._threads.values()):
            thread.join(max(0.0, give_up - time.monotonic()))

    def close(self) -> None:
        self.wait(EXIT_WAIT_SECONDS)
        self._closed = True

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[Lane, threading.Thread] = {}
        self._woken: set[Lane] = set()

    def _spawn(self, lane: Lane) -> None:
        thread = threading.Thread(target=self._work, args=(lane,), name="tailstop-webhook", daemon=True)
        try:
            thread.start()
            self._threads[lane] = thread
            # Python waits for this second thread at exit, in a multiprocessing child too, but only so long.
            threading.Thread(target=thread.join, args=(EXIT_WAIT_SECONDS,), daemon=False).start()
        except RuntimeError:
            log.warning('the process is exiting, so the webhook "%s" waits for the next one', lane[0])

    def _work(self, lane: Lane) -> None:
        while True:
            with self._lock:
                if lane not in self._woken or self._closed:
                    del self._threads[lane]
                    return
                self._woken.discard(lane)
            try:
                self._drain(lane)
            except LedgerUnreachable as error:
                log.warning("webhooks wait: %s", error)
            except Exception:
                log.exception("Tailstop failed while delivering a webhook")

    def _drain(self, lane: Lane) -> None:
        with process.importing():
            from tailstop.webhooks import post

        while not self._closed and (entry := self._transact(partial(self._claim, lane=lane), True)):
            delivery = entry.delivery
            outcome = post(entry.endpoint, delivery.id, entry.notice)
            if outcome.error:
                log.warning('the webhook "%s" was not delivered: %s', delivery.webhook, outcome.error)
            self._transact(partial(record_attempt, delivery_id=delivery.id, outcome=outcome), True)

    def _claim(self, tx: Transaction, lane: Lane) -> OutboxEntry | None:
        """An agent's process may lack the collector's secrets, and then leaves the entry to it."""
        from tailstop.webhooks import unset_variable

        entry = next_in(tx, lane)
        if entry is None or (unset_variable(entry.endpoint) and not self._collector):
            return None
        claim(tx, entry)
        return entry
