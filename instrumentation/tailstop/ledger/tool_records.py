"""The records of tool calls that must not simply run, and of the approvals that they ask for.

These calls are writes, calls that need approval, and reads whose result may be reused. A guard sends `Claim` before
such a call, and again while the ruling is `busy` or `waiting`. After `go` it runs the tool and sends `Finish`. If its
process dies in between, nobody knows whether a write was applied, so the next claim asks a person.
"""

import secrets
from datetime import datetime
from typing import ClassVar, Literal

from msgspec import Struct, field

from tailstop.core.accounts import Agent, RunInfo
from tailstop.core.approvals import Approval, Cause, Status
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.policies import ToolPolicy
from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError
from tailstop.ledger import journal, memory, outbox
from tailstop.ledger.records import LEASE_NS, RunRecord, RunStatus
from tailstop.ledger.runs import enter, limits_on, status_of
from tailstop.ledger.transaction import Operation, Transaction, new_request_id

Ending = Literal["unapplied", "done", "failed", "unfinished"]
Progress = Literal["started", "dry_run"] | Ending


class Attempt(Struct, frozen=True):
    id: str  # also that of its hold
    process: tuple[str, int, float]  # its host, its id and when it began


class CallRecord(Struct):
    operation_id: str
    tool: str
    rules: ToolPolicy
    status: Progress = "unapplied"
    attempt: Attempt | None = None  # the latest
    started_ns: int = 0
    result: bytes | None = None  # JSON; None when it could not be kept
    approval_id: str = ""
    lent: bool = False  # an MCP guard further on has used this attempt's approval
    arguments: str | None = None  # of a dry run


class Ruling(Struct, omit_defaults=True):
    kind: Literal[
        "stopped",  # the run is killed; see `refusal`
        "go",
        "dry_run",
        "busy",  # the attempt `rival` is under way
        "waiting",  # for a person's approval
        "declined",  # the approval was denied, or has expired
        "done",  # an earlier attempt succeeded with `result`
        "failed",  # an earlier attempt at this write failed with `result`
    ]
    refusal: Refusal | None = None
    approval: Approval | None = None
    result: bytes | None = None
    rival: Attempt | None = None


class Claim(Operation[Ruling]):
    """Asks to run a tool call. After `go` it counts as started, and a Finish must follow."""

    for_agents: ClassVar[bool] = True
    run: RunInfo
    source: str  # the kind of guard
    operation_id: str
    attempt: Attempt
    tool: str
    rules: ToolPolicy
    arguments: str = ""  # for a person to read
    dry_run: bool = False
    agents: list[Agent] = []
    dead: Attempt | None = None  # a rival whose process is known to be gone
    remember: dict[int, bytes] = {}

    def apply(self, tx: Transaction) -> Ruling:
        chain = enter(tx, self.run)
        if stop := status_of(tx, chain, limits_on(tx, chain, self.agents)).refusal:
            return Ruling("stopped", stop)
        run, name = chain[0], _call_key(self.run.id, "dry run" if self.dry_run else self.source, self.operation_id)
        call = journal.read(tx, name, CallRecord) or CallRecord(self.operation_id, self.tool, self.rules)
        if self.dry_run:
            call.status, call.started_ns, call.arguments = "dry_run", tx.now, self.arguments
        ruling = Ruling("dry_run") if self.dry_run else self._rule(tx, run, call)
        _save(tx, run, name, call)
        memory.keep(tx, run.info.id, self.remember)
        for member in chain:
            if ruling.kind == "waiting" and not member.account.in_flight:
                member.begin_wait(tx.now)
            elif member.history.waiting_since_ns:
                member.start_clock(tx.now)
        return ruling

    def _rule(self, tx: Transaction, run: RunRecord, call: CallRecord) -> Ruling:
        if call.status == "started":
            if call.attempt == self.attempt:
                return Ruling("go", approval=_find_approval(tx, call.approval_id))
            if call.attempt != self.dead and _is_alive(tx, run, call):
                return Ruling("busy", rival=call.attempt)
            _end(call, "unfinished")
        call.rules = rules = self.rules
        if call.status == "done" and (rules.writes or rules.repeats != "run"):
            return Ruling("done", result=call.result)
        if call.status == "failed" and rules.writes and not rules.retry_failed:
            return Ruling("failed", result=call.result)
        approval = None
        if call.status == "unfinished" or rules.approval:
            approval = self._approval(tx, run, call, "unfinished" if call.status == "unfinished" else "approval")
            if approval.status != "approved":
                return Ruling("waiting" if approval.status == "pending" else "declined", approval=approval)
        call.status, call.attempt, call.started_ns, call.lent = "started", self.attempt, tx.now, False
        if rules.writes:
            journal.forget(tx, run, "read")
            tx.durable = True
        return Ruling("go", approval=approval)

    def _approval(self, tx: Transaction, run: RunRecord, call: CallRecord, cause: Cause) -> Approval:
        approval = _find_approval(tx, call.approval_id) or self._borrowed(tx, run, cause)
        if not approval or (approval.tool, approval.arguments) != (self.tool, self.arguments):
            seconds = self.rules.approval_seconds
            approval = _ask_approval(tx, run, cause, self.tool, self.arguments, self.operation_id, seconds)
        elif approval.status == "expired":
            _close_approval(tx, run, approval, "expired")
        call.approval_id = approval.id
        return approval

    def _borrowed(self, tx: Transaction, run: RunRecord, cause: Cause) -> Approval | None:
        """A call that passes a framework's hook and then an MCP guard is put to a person once."""
        name = _call_key(run.info.id, "sdk", self.operation_id)
        outer = journal.read(tx, name, CallRecord) if self.source != "sdk" else None
        if not outer or outer.status != "started" or outer.lent:
            return None
        outer.lent = True
        _save(tx, run, name, outer)
        approval = _find_approval(tx, outer.approval_id)
        return approval if approval and cause in ("approval", approval.cause) else None


class Finish(Operation[RunStatus]):
    for_agents: ClassVar[bool] = True
    run_id: str
    source: str
    operation_id: str
    attempt: Attempt
    ending: Ending
    result: bytes | None = None

    def apply(self, tx: Transaction) -> RunStatus:
        run, name = tx.run(self.run_id), _call_key(self.run_id, self.source, self.operation_id)
        call = journal.read(tx, name, CallRecord)
        if run and call and call.attempt == self.attempt and call.status in ("started", "unfinished"):
            question = _find_approval(tx, call.approval_id) if call.status == "unfinished" else None
            if question and self.ending != "unfinished":  # the attempt was only slow
                call.approval_id = ""
                if question.status == "pending":
                    _close_approval(tx, run, question, "withdrawn")
            _end(call, self.ending)
            call.result = self.result
            _save(tx, run, name, call)
            if call.rules.writes:
                journal.forget(tx, run, "read")
        return RunStatus(run.kill if run else None)


class Write(Struct):
    operation_id: str
    tool: str
    status: Progress
    started_at: datetime | None
    approval_id: str | None
    arguments: str | None  # of a dry run


class Writes(Operation[list[Write]]):
    """A run's write operations, the newest first."""

    reads_only: ClassVar[bool] = True
    run_id: str
    limit: int = 100

    def apply(self, tx: Transaction) -> list[Write]:
        return [_as_write(call) for call in journal.newest(tx, "write", CallRecord, self.run_id, self.limit)]


def _as_write(call: CallRecord) -> Write:
    started_at = outbox.moment(call.started_ns) if call.started_ns else None
    return Write(call.operation_id, call.tool, call.status, started_at, call.approval_id or None, call.arguments)


def _call_key(run_id: str, source: str, operation_id: str) -> str:
    return f"call\n{source}\n{operation_id}\n{run_id}"


def _is_alive(tx: Transaction, run: RunRecord, call: CallRecord) -> bool:
    """A living attempt takes a hold just after its claim, and keeps renewing it."""
    hold = run.holds.get(call.attempt.id) if call.attempt else None
    return tx.now < max(call.started_ns + LEASE_NS, hold.expires_ns if hold else 0)


def _end(call: CallRecord, ending: Ending) -> None:
    """An approval covers one call. For a write it also covers retries, unless an attempt's outcome is unknown."""
    writes = call.rules.writes
    has_run = call.status == "started" and ending != "unapplied"
    covers_retries = writes and ending != "unfinished"
    if has_run and not covers_retries:
        call.approval_id = ""
    call.status = "failed" if ending == "unfinished" and not writes else ending


def _save(tx: Transaction, run: RunRecord, name: str, call: CallRecord) -> None:
    """Every write deletes the rows of kind `read`. A read under way has that kind too, as its result may be stale."""
    is_read = call.rules.repeats != "run" and call.status in ("started", "done")
    journal.write(tx, run, name, "write" if call.rules.writes else "read" if is_read else "call", call)


MOST_LISTED = 1000


def _ask_approval(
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
    journal.write(tx, run, _approval_key(approval.id), "pending", approval)
    about = {"approval_id": approval.id, "tool": tool, "cause": cause, "reason": approval.question}
    about |= {"operation_id": operation_id, "expires_at": approval.expires_at.isoformat().replace("+00:00", "Z")}
    outbox.send_about_run(tx, "approval.requested", run, None, step=run.account.steps, **about)
    return approval


def _find_approval(tx: Transaction, approval_id: str) -> Approval | None:
    approval = journal.read(tx, _approval_key(approval_id), Approval) if approval_id else None
    return approval and _as_of_now(tx, approval)


def _close_approval(tx: Transaction, run: RunRecord, approval: Approval, status: Status) -> None:
    approval.status, approval.decided_at = status, min(outbox.moment(tx.now), approval.expires_at)
    journal.write(tx, run, _approval_key(approval.id), "answered", approval)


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
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> Approval:
        # Sent again with a run's id, it must not answer that run's next approval.
        approval_id = tx.once(self.request_id, str, lambda: self._choose(tx).id)
        if not (chosen := _find_approval(tx, approval_id)):
            raise NothingWaits(f"{approval_id} was erased with its run")
        run = tx.known_run(chosen.run_id)
        approval = _find_approval(tx, chosen.id) or chosen  # as it is now that its run is locked
        status: Status = "approved" if self.approve else "denied"
        if approval.status == "pending":
            approval.by, approval.reason = self.by, self.reason
            _close_approval(tx, run, approval, status)
        elif approval.status != status:
            raise TailstopError(f"{approval.id} is already {approval.status}{approval.by and f' (by {approval.by})'}")
        return approval

    def _choose(self, tx: Transaction) -> Approval:
        if named := _find_approval(tx, self.id):
            return named
        pending = Approvals(self.id, "pending").apply(tx)
        if not pending:
            raise NothingWaits(f'nothing waits for approval under the id "{self.id}"')
        if len(pending) > 1:
            names = ", ".join(f"{approval.id} ({approval.tool})" for approval in pending)
            raise TailstopError(f'the run "{self.id}" waits for several approvals, so name one: {names}')
        return pending[0]


class NothingWaits(TailstopError):
    pass


def _approval_key(approval_id: str) -> str:
    return f"approval\n{approval_id}"


def _as_of_now(tx: Transaction, approval: Approval) -> Approval:
    if approval.status == "pending" and approval.expires_at <= outbox.moment(tx.now):
        approval.status = "expired"
    return approval
