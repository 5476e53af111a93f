"""What the ledger shows of runs, budgets and itself."""

from datetime import datetime
from functools import reduce
from typing import ClassVar

from msgspec import Struct

from tailstop.core.accounts import RUN, Breach
from tailstop.core.budgets import NO_CEILINGS, SETTINGS, Amount, Ceilings, limits_of
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND
from tailstop.core.meter import ceilings_in_force
from tailstop.core.problems import Signature
from tailstop.core.refusal import Refusal
from tailstop.core.runs import Flag
from tailstop.ledger.outbox import moment
from tailstop.ledger.records import Resumed, RunRecord
from tailstop.ledger.transaction import Operation, Transaction, decode_account, decode_run

PAGE = 500


class SpentCeiling(Struct):
    """The ceiling that killed a run, in the unit of its setting."""

    setting: str
    most: float
    spent: float
    of_agent: bool  # else it is the run's own


class RunState(Struct, kw_only=True):
    id: str
    task: str
    session: str | None
    labels: dict[str, str]
    guarded: bool
    spent: Amount
    held: Amount
    expired: Amount  # the part of `spent` that stands for holds whose process died
    open_calls: int
    seconds: float
    ceilings: Ceilings  # without the backstop
    raised: Ceilings
    raised_by_account: dict[str, Ceilings]  # its agents' too
    kill: Refusal | None
    killed_ns: int
    flags: list[Flag]
    looped: bool
    hit_ceiling: bool
    resumes: list[Resumed]
    given: Ceilings = NO_CEILINGS  # by code, to the run or to one around it; the backstop gives way to these
    turn_start: Amount | None = None
    problem: Signature | None = None
    spent_ceiling: SpentCeiling | None = None


def state_of(tx: Transaction, run: RunRecord) -> RunState:
    history = run.history
    expired = [hold.answer.held for hold in run.holds.values() if not hold.expires_ns]
    chain = tx.chain(run) if run.info.parent_id else [run]
    given = [member.info.ceilings for member in chain if not member.info.lower_only]
    return RunState(
        id=run.info.id,
        task=run.info.task,
        session=run.info.session,
        labels=run.info.labels,
        guarded=run.guarded,
        spent=run.account.spent,
        held=Amount(run.account.held_nanos, run.account.held_tokens),
        expired=Amount(sum(held.nanos for held in expired), sum(held.tokens for held in expired), len(expired)),
        open_calls=len(run.holds) - len(expired),
        seconds=run.clock_ns(tx.now if run.entries or run.holds else run.active_ns) / NS_PER_SECOND,
        ceilings=ceilings_in_force(tx.settings.meter.run_limits([run])),
        raised=history.raised.get(RUN, NO_CEILINGS),
        raised_by_account=history.raised,
        kill=run.kill,
        killed_ns=history.killed_ns,
        flags=history.flags,
        looped=history.looped,
        hit_ceiling=history.hit_ceiling,
        resumes=history.resumes,
        given=reduce(Ceilings.lowered, given, NO_CEILINGS),
        turn_start=run.turn_start,
        problem=history.problem,
        spent_ceiling=_spent_ceiling(tx, run, history.breach) if history.breach else None,
    )


def used_of(tx: Transaction, run: RunRecord, breach: Breach) -> int:
    """What the account that broke a ceiling has used by now, in the ceiling's measure."""
    account = run.account_for(breach.account, tx.now)
    return (
        run.clock_ns(tx.now) - account.opened_ns
        if breach.measure == "time_ns"
        else int(getattr(account, breach.measure))
    )


def _spent_ceiling(tx: Transaction, run: RunRecord, breach: Breach) -> SpentCeiling:
    unit = {"nanos": NANOS_PER_USD, "time_ns": NS_PER_SECOND}.get(breach.measure, 1)
    spent = used_of(tx, run, breach) / unit
    return SpentCeiling(SETTINGS[breach.measure], breach.limit / unit, spent, of_agent=breach.account != RUN)


class GetRuns(Operation[dict[str, RunState]]):
    """Ids that the ledger does not know are left out."""

    reads_only: ClassVar[bool] = True
    ids: list[str]

    def apply(self, tx: Transaction) -> dict[str, RunState]:
        return {run_id: state_of(tx, run) for run_id in self.ids if (run := tx.run(run_id))}


class Changed(Struct):
    cursor: int
    runs: list[RunState]


class Changes(Operation[Changed]):
    """A page of the runs that were killed, resumed, flagged or refused since the cursor, as they are now."""

    reads_only: ClassVar[bool] = True
    after: int = 0

    def apply(self, tx: Transaction) -> Changed:
        latest = tx.rows("SELECT value FROM counters WHERE name = 'changes'")[0][0]
        after = self.after if self.after <= latest else 0  # the cursor is another ledger's
        sql = "SELECT changed, record FROM runs WHERE changed > ? ORDER BY changed LIMIT ?"
        rows = tx.rows(sql, (after, PAGE)) if after < latest else []
        return Changed(rows[-1][0] if rows else after, [state_of(tx, decode_run(stored)) for _, stored in rows])


class AccountUse(Struct, kw_only=True):
    """One shared budget's account in its present window."""

    budget: str
    per: str
    value: str
    ceilings: Ceilings
    stops: bool
    cost_usd: float
    held_usd: float
    tokens: int
    steps: int
    tool_calls: int
    seconds: float
    used: float  # the largest share of any of its ceilings
    resets_at: datetime | None


class BudgetUse(Operation[list[AccountUse]]):
    """The fullest first."""

    reads_only: ClassVar[bool] = True
    limit: int = 500

    def apply(self, tx: Transaction) -> list[AccountUse]:
        budgets = {budget.name: (budget, limits_of(budget)[0]) for budget in tx.settings.config.budgets}
        uses = []
        for (stored,) in tx.rows("SELECT record FROM accounts"):
            shared = decode_account(stored)
            if shared.budget not in budgets or 0 < shared.end_ns <= tx.now:
                continue
            (budget, limit), account = budgets[shared.budget], shared.account
            if not budget.enabled or budget.per != shared.per or bool(budget.every) != bool(shared.end_ns):
                continue
            use = AccountUse(
                budget=budget.name,
                per=budget.per,
                value=shared.value,
                ceilings=limit.ceilings,
                stops=limit.stops,
                cost_usd=account.nanos / NANOS_PER_USD,
                held_usd=account.held_nanos / NANOS_PER_USD,
                tokens=account.tokens,
                steps=account.steps,
                tool_calls=account.tool_calls,
                seconds=account.time_ns / NS_PER_SECOND,
                used=round(max(getattr(account, m) / (getattr(limit, m) or 1) for m in Amount.__struct_fields__), 6),
                resets_at=moment(shared.end_ns) if shared.end_ns else None,
            )
            uses.append(use)
        return sorted(uses, key=lambda use: -use.used)[: self.limit]


class Gauges(Struct):
    kills: int
    refusals: int
    outbox_pending: int
    outbox_age_seconds: float


class Figures(Operation[Gauges]):
    reads_only: ClassVar[bool] = True

    def apply(self, tx: Transaction) -> Gauges:
        counters = {name: value for name, value in tx.rows("SELECT name, value FROM counters")}  # noqa: C416
        pending, oldest = tx.rows("SELECT count(*), min(created_ns) FROM outbox WHERE due_ns IS NOT NULL")[0]
        age = max(0, tx.now - oldest) / NS_PER_SECOND if pending else 0.0
        return Gauges(counters["kills"], counters["refusals"], pending, age)
