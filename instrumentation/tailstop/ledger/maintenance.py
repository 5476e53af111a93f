"""Housekeeping: publishing the configuration, expiring holds, checking deadlines, pruning and erasing."""

from typing import ClassVar

from msgspec import field, msgpack

from tailstop.core.accounts import DAY_NS, RunInfo
from tailstop.core.budgets import UNLIMITED
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.refusal import Refusal
from tailstop.core.verdicts import Baselines
from tailstop.ledger import alerts, holds, outbox, pauses
from tailstop.ledger.memory import SESSION_NOTE
from tailstop.ledger.records import History, RunRecord, key_of
from tailstop.ledger.runs import judge_clock, limits_on, status_of
from tailstop.ledger.settings import GuardSettings, Published
from tailstop.ledger.transaction import Operation, Transaction, decode_account, decode_run, new_request_id

KEEP_RUN_NS = 2 * DAY_NS
KEEP_RUN_WITH_CEILING_NS = 35 * DAY_NS
KEEP_NOTE_NS = DAY_NS
KEEP_SESSION_NS = 90 * DAY_NS
KEEP_LOG_NS = 14 * DAY_NS
KEEP_EDIT_NS = 400 * DAY_NS

_encode_sorted = msgpack.Encoder(order="deterministic").encode


class Publish(Operation[None]):
    """The collector's configuration, which every process that uses this ledger then obeys."""

    config: Config
    baselines: Baselines = {}
    dashboard_url: str | None = None
    path: str | None = None

    def apply(self, tx: Transaction) -> None:
        record = _encode_sorted(Published(self.config, self.baselines, self.dashboard_url, self.path))
        sql = "UPDATE published SET version = version + 1, record = ? WHERE record IS NULL OR record <> ?"
        tx.write(sql, (record, record))
        outbox.cancel_removed(tx, self.config.webhooks)


class ForGuards(Operation[GuardSettings | None]):
    """The collector's settings, for a guard to apply by itself and to keep for an outage. None if they are `known`."""

    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    known: bytes = b""  # the digest of those that the sender has

    def apply(self, tx: Transaction) -> GuardSettings | None:
        settings, digest = tx.settings.for_guards
        return None if digest == self.known else settings


class Tick(Operation[None]):
    """Several transactions, one for each run or alert that is due, so that none holds up a call for long."""

    for_agents: ClassVar[bool] = True


def due_runs(tx: Transaction) -> list[str]:
    rows = tx.rows("SELECT record FROM runs WHERE due_ns <= ? ORDER BY due_ns LIMIT 1000", (tx.now,))
    return [decode_run(stored).info.id for (stored,) in rows]


def visit(tx: Transaction, run_id: str) -> None:
    if not (run := tx.run(run_id)):
        return
    holds.expire(tx, run, tx.now)
    leases = [hold.expires_ns for hold in run.holds.values() if hold.expires_ns]
    keep_ns = KEEP_RUN_WITH_CEILING_NS if run.capped or run.history.charged or run.history.has_journal else KEEP_RUN_NS
    keep_until = UNLIMITED if run.kill else run.active_ns + keep_ns
    if keep_until <= tx.now and not leases:
        tx.delete_run(run_id)
        return
    run.due_ns = min([keep_until, *leases])
    if (run.entries or leases) and not run.kill:  # a run that is known only by its calls may be over, so it is spared
        status_of(tx, [run], limits_on(tx, [run]))
        if run.running_since_ns and tx.settings.meter.has_timed_rules(run.info.task):
            judge_clock(tx, run)
            run.due_ns = min(run.due_ns, tx.now + max(NS_PER_SECOND, (tx.now - run.active_ns) // 20))


def prune(tx: Transaction) -> None:
    sql = "DELETE FROM memory WHERE at_ns < ? AND (value <> ? OR at_ns < ?)"
    tx.write(sql, (tx.now - KEEP_NOTE_NS, SESSION_NOTE, tx.now - KEEP_SESSION_NS))
    tx.write("DELETE FROM accounts WHERE keep_until_ns < ?", (tx.now,))
    sql = "DELETE FROM owners WHERE keep_until_ns < ? AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.key = owners.key)"
    tx.write(sql, (tx.now,))
    tx.write("DELETE FROM edits WHERE at_ns < ?", (tx.now - KEEP_EDIT_NS,))
    tx.write("DELETE FROM alerts WHERE resolved_ns < ?", (tx.now - KEEP_LOG_NS,))
    tx.write("DELETE FROM problems WHERE keep_until_ns < ?", (tx.now,))
    tx.write("DELETE FROM pauses WHERE ended_ns < ?", (tx.now - KEEP_LOG_NS,))
    tx.write("DELETE FROM outbox WHERE due_ns IS NULL AND created_ns < ?", (tx.now - KEEP_LOG_NS,))


class Erase(Operation[int]):
    """Removes the runs that any one of these selects, with their webhooks. Returns how many there were.

    A kill stays in force under a hash of the run's id, and what the runs spent stays in shared budgets.
    """

    run_ids: list[str] = []
    sessions: list[str] = []
    labels: dict[str, str] = {}
    before_ns: int | None = None
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> int:
        return tx.once(self.request_id, int, lambda: self._erase_selected(tx))

    def _erase_selected(self, tx: Transaction) -> int:
        ids = set(self.run_ids)
        if self.sessions or self.labels or self.before_ns:
            stored = (decode_run(record) for (record,) in tx.rows("SELECT record FROM runs"))
            ids.update(run.info.id for run in stored if self._selects(run))
        runs = [run for run_id in sorted(ids) if (run := tx.run(run_id)) and not run.history.erased]
        for run in runs:
            holds.expire(tx, run, UNLIMITED)
        for run in runs:
            _erase(tx, run)
        gone = {run_id.encode() for run_id in (*ids, *self.sessions)}
        for key, run_id in tx.rows("SELECT key, run_id FROM memory") if gone else ():
            if run_id in gone:
                tx.write("DELETE FROM memory WHERE key = ?", (key,))
        keys = {key_of(run_id) for run_id in ids}
        for delivery_id, run_key in tx.rows("SELECT id, run_key FROM outbox") if keys else ():
            if run_key in keys:
                tx.write("DELETE FROM outbox WHERE id = ?", (delivery_id,))
        self._blank_accounts(tx, ids)
        pauses.erase_ended(tx, self.sessions, self.labels)
        tx.scrub = bool(runs or self.sessions or self.labels)
        return len(runs)

    def names(self, info: RunInfo) -> bool:
        labelled = bool(self.labels) and self.labels.items() <= info.labels.items()
        return info.id in self.run_ids or info.session in self.sessions or labelled

    def _selects(self, run: RunRecord) -> bool:
        old = self.before_ns is not None and run.active_ns < self.before_ns
        return not run.history.erased and (self.names(run.info) or old)

    def _blank_accounts(self, tx: Transaction, run_ids: set[str]) -> None:
        """Takes the name off each account that was kept for an erased run, session or label."""
        scopes = {("run", run_id) for run_id in run_ids} | {("session", session) for session in self.sessions}
        scopes |= self.labels.items()
        stored = ((key, decode_account(record)) for key, record in tx.rows("SELECT key, record FROM accounts"))
        keys = [key for key, shared in stored if (shared.per, shared.value) in scopes]
        for key, shared in tx.accounts(keys).items():
            if key in keys:
                shared.value = ""
        names = {value for _, value in scopes}
        for key, record in tx.rows("SELECT key, record FROM alerts"):
            if alerts.decode_alert(record).group in names:
                tx.write("DELETE FROM alerts WHERE key = ?", (key,))


def _erase(tx: Transaction, run: RunRecord) -> None:
    run_id = run.info.id
    tx.delete_run(run_id)
    if run.kill:
        stop = Refusal("", run.kill.rule, "the run was killed, and its record erased", killed=True)
        marker = RunRecord(RunInfo("", ""), run.guarded, stop, history=History(erased=True))
        tx.write("INSERT INTO runs VALUES (?, ?, NULL, ?)", (key_of(run_id), UNLIMITED, msgpack.encode(marker)))
