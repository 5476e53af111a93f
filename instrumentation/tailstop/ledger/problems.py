"""Counting each problem as it happens, so that people hear of it once and not for every run.

The store has a problem's runs and figures. The ledger keeps only what decides who is told: how often it has happened
since it opened, and whether a person has muted or resolved it. A problem opens when it first happens, when it happens
after it was resolved, and when it happens after a quiet day.
"""

from datetime import datetime
from typing import Any, ClassVar

from msgspec import Struct, field, msgpack

from tailstop.core.accounts import DAY_NS
from tailstop.core.budgets import UNLIMITED
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.format import duration
from tailstop.core.problems import ProblemStatus, Signature, title
from tailstop.core.webhooks import DRILL_LABEL
from tailstop.ledger import alerts, outbox
from tailstop.ledger.records import key_of
from tailstop.ledger.transaction import Operation, Transaction, encode, marks, new_request_id

QUIET_NS = DAY_NS
KEEP_NS = 2 * DAY_NS  # unless a person has decided on it
FAILING = "repeated-failure"  # the name of the built-in alert
IDS_AT_ONCE = 500


class ProblemState(Struct, omit_defaults=True):
    id: str
    runs: int = 0  # these two count from when it opened
    nanos: int = 0
    failed_ns: list[int] = []  # the latest failures
    last_ns: int = 0
    status: ProblemStatus = "open"  # as a person last set it
    decided_at: datetime | None = None
    muted_until: datetime | None = None
    by: str | None = None
    reason: str | None = None

    def is_muted(self, now: datetime) -> bool:
        return self.status == "muted" and (self.muted_until is None or now < self.muted_until)


class Occurrence(Struct):
    signature: Signature
    run_id: str
    session: str | None
    labels: dict[str, str]
    nanos: int


class Counted(Struct):
    fields: dict[str, Any]  # for a webhook
    is_news: bool  # it has just opened or grown tenfold, and is not muted


_decode = msgpack.Decoder(ProblemState).decode


def count(tx: Transaction, occurrence: Occurrence) -> Counted:
    signature, now = occurrence.signature, outbox.moment(tx.now)
    state = _locked(tx, signature.id)
    recurs = state.status == "resolved" and state.decided_at and outbox.moment(state.last_ns) <= state.decided_at
    unmuted = state.status == "muted" and not state.is_muted(now)
    if recurs or unmuted or tx.now - state.last_ns > QUIET_NS:
        state.runs, state.nanos, state.failed_ns = 0, 0, []
    if unmuted:
        state.status, state.muted_until = "open", None
    state.runs, state.nanos = state.runs + 1, min(state.nanos + occurrence.nanos, UNLIMITED)
    state.last_ns = tx.now + 1000  # after a decision at this same moment, whose time is in microseconds
    if signature.kind == "failure" and not state.is_muted(now):
        _watch_failures(tx, signature, state)
    _save(tx, state)
    dashboard = tx.settings.dashboard_url
    problem = {
        "id": state.id,
        "title": title(signature.kind, signature.tool, signature.rule),
        "runs": state.runs,
        "usd": state.nanos / NANOS_PER_USD,
        "url": f"{dashboard.rstrip('/')}/problems?id={state.id}" if dashboard else None,
    }
    return Counted({"problem": problem}, str(state.runs).rstrip("0") == "1" and not state.is_muted(now))


def count_failure(tx: Transaction, failure: Occurrence) -> None:
    if DRILL_LABEL not in failure.labels and (counted := count(tx, failure)).is_news:
        problem = counted.fields["problem"]
        data = {
            "run_id": failure.run_id,
            "session": failure.session,
            "task": failure.signature.task,
            "labels": failure.labels,
            "url": problem["url"],
            **counted.fields,
        }
        outbox.send(tx, "problem.opened" if problem["runs"] == 1 else "problem.grew", data, None, problem["id"])


def _watch_failures(tx: Transaction, signature: Signature, state: ProblemState) -> None:
    """The alert resolves once a whole window has passed with no such failure."""
    config = tx.settings.config
    enough, window_ns = config.alert_after_failures, int(config.failure_window_seconds * NS_PER_SECOND)
    if not enough:
        return
    state.failed_ns = [at for at in [*state.failed_ns, tx.now] if at > tx.now - window_ns][-enough:]
    key = _alert_key(state.id)
    if not alerts.prolong(tx, key, tx.now + window_ns) and len(state.failed_ns) == enough:
        after = f", after an error from `{signature.tool}`" if signature.tool else ""
        within = duration(config.failure_window_seconds)
        reason = f"{enough} runs failed in the same way within {within}{after} (problem {state.id})"
        alert = alerts.Alert(
            rule=FAILING, kind="problem", group=signature.task, reason=reason, fired_at=outbox.moment(tx.now)
        )
        alerts.fire(tx, key, alert, tx.now + window_ns)


class CountFailures(Operation[None]):
    """For runs whose end no guard has seen."""

    failures: list[Occurrence]
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> None:
        tx.once(self.request_id, type(None), lambda: self._count(tx))

    def _count(self, tx: Transaction) -> None:
        for failure in sorted(self.failures, key=lambda failure: failure.signature.id):  # the order of the locks
            count_failure(tx, failure)


class SetProblem(Operation[None]):
    id: str
    status: ProblemStatus
    by: str
    reason: str = ""
    muted_until: datetime | None = None
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> None:
        tx.once(self.request_id, type(None), lambda: self._set(tx))

    def _set(self, tx: Transaction) -> None:
        state = _locked(tx, self.id)
        if state.status == "muted":
            state.runs = state.nanos = 0
        state.status, state.muted_until, state.by, state.reason = self.status, self.muted_until, self.by, self.reason
        state.decided_at, state.last_ns = outbox.moment(tx.now), min(state.last_ns, tx.now)
        _save(tx, state)
        if self.status != "open":
            alerts.resolve(tx, _alert_key(self.id))


class ProblemStates(Operation[dict[str, ProblemState]]):
    """Ids that the ledger does not know are left out."""

    reads_only: ClassVar[bool] = True
    ids: list[str]

    def apply(self, tx: Transaction) -> dict[str, ProblemState]:
        states = []
        for first in range(0, len(self.ids), IDS_AT_ONCE):
            keys = [_key(id) for id in self.ids[first : first + IDS_AT_ONCE]]
            states += [
                _decode(row[0]) for row in tx.rows(f"SELECT record FROM problems WHERE key IN ({marks(keys)})", keys)
            ]
        return {state.id: state for state in states}


def _key(problem_id: str) -> bytes:
    return key_of(f"problem\n{problem_id}")


def _alert_key(problem_id: str) -> bytes:
    return key_of(f"failing\n{problem_id}")


def _locked(tx: Transaction, problem_id: str) -> ProblemState:
    key = _key(problem_id)
    rows = tx.rows("SELECT record FROM problems WHERE key = ?", (key,), [key])
    return _decode(rows[0][0]) if rows else ProblemState(problem_id)


def _save(tx: Transaction, state: ProblemState) -> None:
    tx.write(
        "INSERT INTO problems VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE"
        " SET keep_until_ns = excluded.keep_until_ns, record = excluded.record",
        (_key(state.id), tx.now + KEEP_NS if state.status == "open" else UNLIMITED, encode(state)),
    )
