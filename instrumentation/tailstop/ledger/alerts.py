"""Alerts fire once, resolve, and can then fire again."""

from datetime import datetime
from typing import ClassVar, Literal

from msgspec import Struct, msgpack

from tailstop.core.accounts import AppliedLimit, Overrun, RunInfo
from tailstop.core.budgets import Amount
from tailstop.core.runs import Flag
from tailstop.core.webhooks import EventType
from tailstop.ledger import outbox
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.settings import COLLECTOR
from tailstop.ledger.transaction import Operation, Transaction, encode

MOST_FLAGS = 50


class Alert(Struct, kw_only=True):
    """About a window rule, a shared budget or a problem. An alert about one run is a flag on that run."""

    rule: str
    kind: Literal["rule", "budget", "problem"]
    group: str
    reason: str
    fired_at: datetime
    resolved_at: datetime | None = None
    shadow: bool = False
    notify: list[str] | None = None


class StoredAlert(Alert, kw_only=True):
    """An alert with what a tick needs to tell that its budget is gone."""

    account: bytes = b""  # the shared account's key
    source: str = COLLECTOR  # the configuration that the budget came from
    terms: bytes = b""  # see `Settings.terms`


decode_alert = msgpack.Decoder(Alert).decode
_decode_stored = msgpack.Decoder(StoredAlert).decode


def flag(tx: Transaction, run: RunRecord, new: Flag, notify: list[str] | None = None) -> None:
    tx.changed(run)
    if len(run.history.flags) < MOST_FLAGS:
        run.history.flags.append(new)
    if new.action == "alert" and not new.shadow:
        more = {"rule": new.rule, "reason": new.reason, "step": new.step, "group": None}
        outbox.send_about_run(tx, "alert.firing", run, notify, **more)


def alert_once(tx: Transaction, applied: AppliedLimit, reason: str) -> None:
    """A budget alerts once for each account, and again only after its ceilings have changed."""
    limit, account, shared = applied.limit, applied.account, applied.shared
    if account.alerted and account.alerted.get(limit.name) == limit.ceilings:
        return
    account.alerted = {**(account.alerted or {}), limit.name: limit.ceilings}
    if shared is None:
        run = tx.known_run(applied.run.info.id)
        flag(tx, run, Flag(limit.name, "alert", reason, run.account.steps), limit.notify)
        return
    alert = StoredAlert(
        rule=limit.name,
        kind="budget",
        group=shared.value,
        reason=reason,
        fired_at=outbox.moment(tx.now),
        notify=limit.notify,
        account=shared.key,
        source=tx.settings.source_of(limit.name),
        terms=tx.settings.terms(limit.name, shared.value) or b"",
    )
    fire(tx, budget_alert_key(shared.key, limit.name), alert, shared.end_ns or None)


def watch(tx: Transaction, limits: list[AppliedLimit], after_the_fact: bool = False) -> None:
    """Alerts for each passed limit that cannot refuse the call, and resolves alerts whose ceilings have changed."""
    for applied in limits:
        limit, alerted = applied.limit, applied.account.alerted
        if alerted and alerted.get(limit.name, limit.ceilings) != limit.ceilings:
            del alerted[limit.name]
            if applied.shared:
                resolve(tx, budget_alert_key(applied.shared.key, limit.name))
        if (after_the_fact or not limit.stops) and (measure := applied.passed(tx.now)):
            alert_once(tx, applied, Overrun(applied, measure).reason(tx.now))


def outdated(tx: Transaction) -> list[bytes]:
    """The keys of the firing alerts whose window has ended, or whose budget was removed or changed."""
    rows = tx.rows("SELECT key, ends_ns, record FROM alerts WHERE resolved_ns IS NULL")
    return [key for key, ends_ns, stored in rows if _is_outdated(tx, ends_ns, _decode_stored(stored))]


def retire(tx: Transaction, key: bytes) -> None:
    """Resolves an outdated alert. Its account can then alert again, should the budget come back."""
    sql = "SELECT ends_ns, record FROM alerts WHERE key = ? AND resolved_ns IS NULL"
    for _, stored in tx.rows(sql, (key,)):
        account_key = _decode_stored(stored).account
        shared = tx.accounts([account_key]).get(account_key)
        for ends_ns, current in tx.rows(sql, (key,)):  # a call may have fired it anew before the account was locked
            if _is_outdated(tx, ends_ns, alert := _decode_stored(current)):
                if shared and shared.account.alerted:
                    shared.account.alerted.pop(alert.rule, None)
                resolve(tx, key)


def _is_outdated(tx: Transaction, ends_ns: int | None, alert: StoredAlert) -> bool:
    if ends_ns is not None and ends_ns <= tx.now:
        return True
    if alert.kind != "budget" or not tx.settings.knows(alert.source):
        return False
    terms = tx.settings.terms(alert.rule, alert.group)
    return terms is None or alert.terms not in (b"", terms)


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
            fire(tx, key_of(f"rule\n{self.rule}\n{group}\n{tx.now}"), alert, None)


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
            run.account.set_spent(self.spent)
        if all(earlier.rule != self.rule for earlier in run.history.flags):
            flag(tx, run, Flag(self.rule, "alert", self.reason, self.step), self.notify)


class Alerts(Operation[list[Alert]]):
    """Those that are firing, then the latest that have resolved."""

    reads_only: ClassVar[bool] = True
    limit: int = 500

    def apply(self, tx: Transaction) -> list[Alert]:
        sql = "SELECT record FROM alerts ORDER BY resolved_ns DESC NULLS FIRST LIMIT ?"
        return [decode_alert(stored) for (stored,) in tx.rows(sql, (max(self.limit, 0),))]


def prolong(tx: Transaction, key: bytes, ends_ns: int) -> bool:
    """False if the alert is not firing."""
    sql = "UPDATE alerts SET ends_ns = ? WHERE key = ? AND resolved_ns IS NULL RETURNING 1"
    return bool(tx.rows(sql, (ends_ns, key), [key]))


def fire(tx: Transaction, key: bytes, alert: Alert, ends_ns: int | None) -> None:
    tx.write(
        "INSERT INTO alerts VALUES (?, NULL, ?, ?)"
        " ON CONFLICT (key) DO UPDATE SET resolved_ns = NULL, ends_ns = excluded.ends_ns, record = excluded.record",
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
