"""Questions to a person about a tool call, and the answers."""

import secrets
from typing import ClassVar

from tailstop.core.approvals import Approval, Cause, Status
from tailstop.core.events import NS_PER_SECOND
from tailstop.errors import TailstopError
from tailstop.ledger import journal, outbox
from tailstop.ledger.records import RunRecord
from tailstop.ledger.transaction import Operation, Transaction

MOST_LISTED = 1000


def ask(
    tx: Transaction, run: RunRecord, cause: Cause, tool: str, arguments: str, operation_id: str, seconds: float
) -> Approval:
    approval = Approval(
        id=f"apr_{secrets.token_hex(8)}",
        run_id=run.info.id,
        task=run.info.task,
        tool=tool,
        arguments=arguments,
        operation_id=operation_id,
        cause=cause,
        requested_at=outbox.moment(tx.now),
        expires_at=outbox.moment(tx.now + int(seconds * NS_PER_SECOND)),
    )
    journal.write(tx, run, _name(approval.id), "pending", approval)
    about = {"approval_id": approval.id, "tool": tool, "cause": cause, "reason": approval.question}
    about |= {"operation_id": operation_id, "expires_at": approval.expires_at.isoformat().replace("+00:00", "Z")}
    outbox.send_about_run(tx, "approval.requested", run, None, step=run.account.steps, **about)
    return approval


def find(tx: Transaction, approval_id: str) -> Approval | None:
    approval = journal.read(tx, _name(approval_id), Approval) if approval_id else None
    return approval and _as_of_now(tx, approval)


def close(tx: Transaction, run: RunRecord, approval: Approval, status: Status) -> None:
    approval.status, approval.decided_at = status, min(outbox.moment(tx.now), approval.expires_at)
    journal.write(tx, run, _name(approval.id), "answered", approval)


class Approvals(Operation[list[Approval]]):
    """The newest first."""

    reads_only: ClassVar[bool] = True
    run_id: str | None = None
    status: Status | None = None
    limit: int = 100

    def apply(self, tx: Transaction) -> list[Approval]:
        found = journal.newest(tx, "pending", Approval, self.run_id, MOST_LISTED)
        if self.status != "pending":
            found += journal.newest(tx, "answered", Approval, self.run_id, MOST_LISTED)
        wanted = [approval for approval in found if self.status in (None, _as_of_now(tx, approval).status)]
        return sorted(wanted, key=lambda approval: approval.requested_at, reverse=True)[: self.limit]


class Decide(Operation[Approval]):
    """The first answer stands. `id` is an approval's, or that of a run in which just one is pending."""

    id: str
    approve: bool
    by: str
    reason: str = ""

    def apply(self, tx: Transaction) -> Approval:
        chosen = find(tx, self.id) or self._only_one_of_run(tx)
        run = tx.known_run(chosen.run_id)
        approval = find(tx, chosen.id) or chosen  # as it is now that its run is locked
        status: Status = "approved" if self.approve else "denied"
        if approval.status == "pending":
            approval.by, approval.reason = self.by, self.reason
            close(tx, run, approval, status)
        elif approval.status != status:
            raise TailstopError(f"{approval.id} is already {approval.status}{approval.by and f' (by {approval.by})'}")
        return approval

    def _only_one_of_run(self, tx: Transaction) -> Approval:
        pending = Approvals(self.id, "pending").apply(tx)
        if not pending:
            raise NothingWaits(f'nothing waits for approval under the id "{self.id}"')
        if len(pending) > 1:
            named = ", ".join(f"{approval.id} ({approval.tool})" for approval in pending)
            raise TailstopError(f'the run "{self.id}" waits for several approvals, so name one: {named}')
        return pending[0]


class NothingWaits(TailstopError):
    pass


def _name(approval_id: str) -> str:
    return f"approval\n{approval_id}"


def _as_of_now(tx: Transaction, approval: Approval) -> Approval:
    if approval.status == "pending" and approval.expires_at <= outbox.moment(tx.now):
        approval.status = "expired"
    return approval
