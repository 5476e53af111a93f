"""Moving a call's amount between held and spent, on every account that it was admitted under."""

from typing import ClassVar

from tailstop.core.accounts import RUN, Account, AppliedLimit
from tailstop.core.budgets import Amount
from tailstop.ledger.records import LEASE_NS, Hold, RunRecord
from tailstop.ledger.transaction import Operation, Transaction

MOST_EXPIRED = 256  # estimates that a run keeps open for late usage


def place(tx: Transaction, chain: list[RunRecord], limits: list[AppliedLimit], call_id: str, hold: Hold) -> None:
    """Steps and tool calls are spent at once, since every attempt counts."""
    shared, inner = dict.fromkeys(hold.shared), dict.fromkeys(hold.accounts)
    for applied in limits:
        if applied.shared:
            shared[applied.shared.key] = None
        elif applied.key:
            inner[applied.run.info.id, applied.key] = None
    hold.shared, hold.accounts = list(shared), list(inner)
    run = chain[0]
    run.holds[call_id] = hold
    if run.account.in_flight and hold.tool is None:
        run.history.side_by_side = True
    run.due_ns = min(run.due_ns, hold.expires_ns)
    for outer in chain[1:]:
        hold.accounts.append((outer.info.id, RUN))
    _add_hold(tx, run, hold, 1)


def release(tx: Transaction, run: RunRecord, call_id: str, nanos: int, tokens: int, time_ns: int) -> None:
    """Replaces the hold, or the estimate that it expired into, with what the call cost."""
    hold = run.holds.pop(call_id)
    if not hold.expires_ns:
        _move_to_spent(tx, run, hold, -1)
    for account, in_flight in _accounts(tx, run, hold):
        account.hold(hold.answer.held, in_flight, -1)
        account.nanos += nanos
        account.tokens += tokens
        account.time_ns += time_ns


def cancel(tx: Transaction, run: RunRecord, call_id: str) -> None:
    """As if an open hold's call had never been admitted."""
    _add_hold(tx, run, run.holds.pop(call_id), -1)


def expire(tx: Transaction, run: RunRecord, before_ns: int) -> None:
    """A call that nobody settles may have been billed in full."""
    due = [hold for hold in run.holds.values() if 0 < hold.expires_ns <= before_ns]
    _lock(tx, run, due)
    for hold in due:
        _move_to_spent(tx, run, hold, 1)
        hold.expires_ns = 0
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
            _move_to_spent(tx, run, hold, -1)
        for hold in living:
            hold.expires_ns = tx.now + LEASE_NS
            run.due_ns = min(run.due_ns, hold.expires_ns)
            run.active_ns = tx.now


def _lock(tx: Transaction, run: RunRecord, many: list[Hold]) -> None:
    if many:
        tx.chain(run)
        tx.accounts(key for hold in many for key in hold.shared)


def _accounts(tx: Transaction, run: RunRecord, hold: Hold) -> list[tuple[Account, bool]]:
    """Each with whether the call is in flight there: a model call is everywhere, a tool only on its own accounts."""
    is_step = hold.tool is None
    accounts = [(run.account, is_step)]
    for run_id, key in hold.accounts:
        if owner := tx.run(run_id):
            accounts.append((owner.account_for(key, tx.now), is_step or key.startswith("tool")))
    if hold.shared:
        loaded = tx.accounts(hold.shared)
        found = (loaded[shared_key] for shared_key in hold.shared if shared_key in loaded)
        accounts += [(shared.account, is_step or shared.per == "tool") for shared in found]
    return accounts


def _add_hold(tx: Transaction, run: RunRecord, hold: Hold, sign: int) -> None:
    amount = hold.answer.held
    for account, in_flight in _accounts(tx, run, hold):
        account.hold(amount, in_flight, sign)
        account.steps += sign * amount.steps
        account.tool_calls += sign * amount.tool_calls


def _move_to_spent(tx: Transaction, run: RunRecord, hold: Hold, sign: int) -> None:
    """With a negative sign, from spent back to held."""
    amount = hold.answer.held
    for account, in_flight in _accounts(tx, run, hold):
        account.hold(amount, in_flight, -sign)
        account.add(Amount(amount.nanos, amount.tokens), sign)
    tx.changed(run)
