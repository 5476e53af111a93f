"""Moving a call's amount between held and spent, on every account that it was admitted under."""

from typing import ClassVar

from tailstop.ledger.covers import Cover
from tailstop.ledger.records import LEASE_NS, Account, Hold, RunRecord
from tailstop.ledger.transaction import Operation, Transaction

MOST_EXPIRED = 256  # estimates that a run keeps open for late usage


def place(tx: Transaction, chain: list[RunRecord], covers: list[Cover], call_id: str, hold: Hold) -> None:
    """Steps and tool calls are spent at once, since every attempt counts."""
    for cover in covers:
        if cover.shared:
            if (key := cover.shared.key) not in hold.shared:
                hold.shared.append(key)
        elif cover.key and (cover.run.info.id, cover.key) not in hold.accounts:
            hold.accounts.append((cover.run.info.id, cover.key))
    run = chain[0]
    run.holds[call_id] = hold
    if run.account.in_flight and hold.tool is None:
        run.history.side_by_side = True
    run.due_ns = min(run.due_ns, hold.expires_ns)
    hold.accounts += [(outer.info.id, "") for outer in chain[1:]]
    _move(tx, run, hold, held=1, counted=1)


def release(tx: Transaction, run: RunRecord, call_id: str, nanos: int, tokens: int, time_ns: int) -> Hold:
    """Replaces the hold, or the estimate that it expired into, with what the call cost."""
    hold = run.holds.pop(call_id)
    accounts = _move(tx, run, hold, held=-1) if hold.expires_ns else _move(tx, run, hold, spent=-1)
    for account in accounts:
        account.nanos += nanos
        account.tokens += tokens
        account.time_ns += time_ns
    return hold


def cancel(tx: Transaction, run: RunRecord, call_id: str) -> None:
    """As if an open hold's call had never been admitted."""
    _move(tx, run, run.holds.pop(call_id), held=-1, counted=-1)


def expire(tx: Transaction, run: RunRecord, before_ns: int) -> None:
    """A call that nobody settles may have been billed in full."""
    due = [hold for hold in run.holds.values() if 0 < hold.expires_ns <= before_ns]
    _lock(tx, run, due)
    for hold in due:
        _move(tx, run, hold, held=-1, spent=1)
        hold.expires_ns = 0
        tx.changed(run)
    for call_id in [call_id for call_id, hold in run.holds.items() if not hold.expires_ns][:-MOST_EXPIRED]:
        del run.holds[call_id]


class Renew(Operation[None]):
    """Says that these calls are still in flight. One that had been given up for dead is held again."""

    for_agents: ClassVar[bool] = True
    run_id: str
    call_ids: list[str]

    def apply(self, tx: Transaction) -> None:
        if not (run := tx.run(self.run_id)):
            return
        living = [run.holds[call_id] for call_id in dict.fromkeys(self.call_ids) if call_id in run.holds]
        lapsed = [hold for hold in living if not hold.expires_ns]
        _lock(tx, run, lapsed)
        for hold in lapsed:
            _move(tx, run, hold, held=1, spent=-1)
            tx.changed(run)
        for hold in living:
            hold.expires_ns = tx.now + LEASE_NS
            run.due_ns = min(run.due_ns, hold.expires_ns)
            run.active_ns = tx.now


def _lock(tx: Transaction, run: RunRecord, many: list[Hold]) -> None:
    if many:
        tx.chain(run)
        tx.accounts(key for hold in many for key in hold.shared)


def _move(
    tx: Transaction, run: RunRecord, hold: Hold, held: int = 0, spent: int = 0, counted: int = 0
) -> list[Account]:
    """Adds the hold's amount, times each sign. A model call is in flight everywhere, a tool only on its own account."""
    accounts, flying = [run.account], [hold.tool is None]
    for run_id, key in hold.accounts:
        if owner := tx.run(run_id):
            accounts.append(owner.account_for(key, tx.now))
            flying.append(hold.tool is None or key.startswith("tool"))
    if hold.shared:
        loaded = tx.accounts(hold.shared)
        for shared in (loaded[shared_key] for shared_key in hold.shared if shared_key in loaded):
            accounts.append(shared.account)
            flying.append(hold.tool is None or shared.per == "tool")
    amount = hold.answer.held
    for account, flies in zip(accounts, flying, strict=True):
        if held:
            account.held_nanos = max(0, account.held_nanos + held * amount.nanos)
            account.held_tokens = max(0, account.held_tokens + held * amount.tokens)
            account.in_flight = max(0, account.in_flight + held * flies)
        if spent:
            account.nanos = max(0, account.nanos + spent * amount.nanos)
            account.tokens = max(0, account.tokens + spent * amount.tokens)
        if counted:
            account.steps += counted * amount.steps
            account.tool_calls += counted * amount.tool_calls
    return accounts
