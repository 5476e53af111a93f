"""Alerts fire once, resolve, and can then fire again."""

from datetime import datetime
from typing import ClassVar, Literal

from msgspec import Struct, msgpack

from tailstop.core.budgets import SETTINGS, Amount, Measure
from tailstop.core.runs import Flag
from tailstop.core.webhooks import EventType
from tailstop.ledger import outbox
from tailstop.ledger.answers import RunInfo
from tailstop.ledger.covers import Cover
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.transaction import Operation, Transaction, encode

MOST_FLAGS = 50


class Alert(Struct, kw_only=True):
    """About a window rule or a shared budget. An alert about one run is a flag on that run."""

    rule: str
    kind: Literal["rule", "budget"]
    group: str
    reason: str
    fired_at: datetime
    resolved_at: datetime | None = None
    shadow: bool = False
    notify: list[str] | None = None


decode_alert = msgpack.Decoder(Alert).decode


def flag(tx: Transaction, run: RunRecord, new: Flag, notify: list[str] | None = None) -> None:
    tx.changed(run)
    if len(run.history.flags) < MOST_FLAGS:
        run.history.flags.append(new)
    if new.action == "alert" and not new.shadow:
        more = {"rule": new.rule, "reason": new.reason, "step": new.step, "group": None}
        outbox.send_about_run(tx, "alert.firing", run, notify, **more)


def alert_once(tx: Transaction, cover: Cover, reason: str) -> None:
    """A budget alerts once for each account, and again only after its ceilings have changed."""
    limit, account, shared = cover.limit, cover.account, cover.shared
    if account.alerted and account.alerted.get(limit.name) == limit.ceilings:
        return
    account.alerted = {**(account.alerted or {}), limit.name: limit.ceilings}
    if shared is None:
        flag(tx, cover.run, Flag(limit.name, "alert", reason, cover.run.account.steps), limit.notify)
        return
    at = outbox.moment(tx.now)
    alert = Alert(rule=limit.name, kind="budget", group=shared.value, reason=reason, fired_at=at, notify=limit.notify)
    _fire(tx, budget_alert_key(shared.key, limit.name), alert, shared.end_ns or None)


def watch(tx: Transaction, covers: list[Cover], after_the_fact: bool = False) -> None:
    """Alerts for budgets that stop nothing and have been passed, and resolves for those that were raised."""
    for cover in covers:
        limit, alerted = cover.limit, cover.account.alerted
        if alerted and alerted.get(limit.name, limit.ceilings) != limit.ceilings:
            del alerted[limit.name]
            if cover.shared:
                resolve(tx, budget_alert_key(cover.shared.key, limit.name))
        if (after_the_fact or not limit.stops) and (measure := passed(cover, tx.now)):
            alert_once(tx, cover, cover.reason(measure, tx.now))


def passed(cover: Cover, now_ns: int) -> Measure | None:
    return next((measure for measure in SETTINGS if cover.used(measure, now_ns) > getattr(cover.limit, measure)), None)


def budget_alert_key(account_key: bytes, name: str) -> bytes:
    return key_of(f"budget\n{account_key.hex()}\n{name}")


def resolve(tx: Transaction, key: bytes) -> None:
    for (stored,) in tx.rows("SELECT record FROM alerts WHERE key = ? AND resolved_ns IS NULL", (key,), [key]):
        alert = decode_alert(stored)
        alert.resolved_at = outbox.moment(tx.now)
        tx.write("UPDATE alerts SET resolved_ns = ?, record = ? WHERE key = ?", (tx.now, encode(alert), key))
        _tell(tx, "alert.resolved", alert)


class SetAlerts(Operation[None]):
    """Says for which groups a window rule holds now, each with its reason."""

    rule: str
    firing: dict[str, str]
    notify: list[str] | None = None
    shadow: bool = False

    def apply(self, tx: Transaction) -> None:
        rows = tx.rows("SELECT key, record FROM alerts WHERE resolved_ns IS NULL", (), [key_of(f"rule\n{self.rule}")])
        fresh = dict(self.firing)
        for key, stored in rows:
            alert = decode_alert(stored)
            if alert.kind != "rule" or alert.rule != self.rule:
                continue
            if alert.shadow != self.shadow or fresh.pop(alert.group, None) is None:
                resolve(tx, key)
        for group, reason in fresh.items():
            at = outbox.moment(tx.now)
            alert = Alert(
                rule=self.rule,
                kind="rule",
                group=group,
                reason=reason,
                fired_at=at,
                shadow=self.shadow,
                notify=self.notify,
            )
            _fire(tx, key_of(f"rule\n{self.rule}\n{group}\n{tx.now}"), alert, None)


class Notify(Operation[None]):
    """Alerts, once, about a run that no guard has seen."""

    run: RunInfo
    rule: str
    reason: str
    step: int
    notify: list[str] | None = None
    spent: Amount | None = None

    def apply(self, tx: Transaction) -> None:
        run = tx.run_or_new(self.run)
        if self.spent and not run.guarded:
            run.account.add(run.account.spent, -1)
            run.account.add(self.spent)
        if all(earlier.rule != self.rule for earlier in run.history.flags):
            flag(tx, run, Flag(self.rule, "alert", self.reason, self.step), self.notify)


class Alerts(Operation[list[Alert]]):
    """Those that are firing, then the latest that have resolved."""

    reads_only: ClassVar[bool] = True
    limit: int = 500

    def apply(self, tx: Transaction) -> list[Alert]:
        sql = "SELECT record FROM alerts ORDER BY resolved_ns DESC NULLS FIRST LIMIT ?"
        return [decode_alert(stored) for (stored,) in tx.rows(sql, (max(self.limit, 0),))]


def _fire(tx: Transaction, key: bytes, alert: Alert, ends_ns: int | None) -> None:
    tx.write(
        "INSERT INTO alerts VALUES (?, NULL, ?, ?)"
        " ON CONFLICT (key) DO UPDATE SET resolved_ns = NULL, record = excluded.record",
        (key, ends_ns, encode(alert)),
    )
    _tell(tx, "alert.firing", alert)


def _tell(tx: Transaction, kind: EventType, alert: Alert) -> None:
    if not alert.shadow:
        data = {
            "rule": alert.rule,
            "group": alert.group,
            "reason": alert.reason,
            "run_id": None,
            "url": tx.settings.dashboard_url,
        }
        outbox.send(tx, kind, data, alert.notify, f"{alert.rule}\n{alert.group}")
