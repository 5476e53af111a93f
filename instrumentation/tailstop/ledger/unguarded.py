"""Charging shared budgets, after the fact, for runs that no guard has seen."""

from msgspec import Struct

from tailstop.core.budgets import Amount
from tailstop.core.webhooks import DRILL_LABEL
from tailstop.ledger import alerts
from tailstop.ledger.answers import RunInfo
from tailstop.ledger.covers import blank_account, scope_values, shared_covers
from tailstop.ledger.records import RunRecord
from tailstop.ledger.transaction import Operation, Transaction


class Total(Struct):
    run: RunInfo
    spent: Amount
    at_ns: int  # of its latest step, which decides the window that its growth is charged to


class Charge(Operation[None]):
    """Each total replaces the run's earlier one."""

    totals: list[Total]

    def apply(self, tx: Transaction) -> None:
        charges = []
        for total in sorted(self.totals, key=lambda total: total.run.id):
            accounts = [
                (blank_account(budget, value, min(total.at_ns, tx.now)), limits)
                for budget, limits in tx.settings.chosen(total.run).others
                if budget.shared and DRILL_LABEL not in total.run.labels
                for value in scope_values(budget, total.run)
            ]
            if accounts and not (run := tx.run_or_new(total.run)).guarded and not run.history.erased:
                charges.append((run, total, accounts))
        loaded = tx.accounts(blank.key for _, _, accounts in charges for blank, _ in accounts)
        for run, total, accounts in charges:
            run.active_ns = tx.now
            run.account.add(run.account.spent, -1)
            run.account.add(total.spent)
            for blank, limits in accounts:
                shared = loaded.setdefault(blank.key, blank)
                shared.value = blank.value
                shared.account.add(_replace(run, f"{blank.budget}\n{blank.value}", total.spent), -1)
                alerts.watch(tx, shared_covers(tx, shared, limits, run), after_the_fact=True)


def _replace(run: RunRecord, budget: str, spent: Amount) -> Amount:
    """The earlier total less the new one."""
    before = run.history.charged.get(budget, Amount())
    run.history.charged[budget] = spent
    return Amount(*(getattr(before, measure) - getattr(spent, measure) for measure in spent.__struct_fields__))
