"""The check before every call."""

from typing import ClassVar

from msgspec import field

from tailstop.core.budgets import Amount
from tailstop.core.events import NS_PER_SECOND, Mark
from tailstop.core.holds import CallCost
from tailstop.core.tally import Report
from tailstop.ledger import alerts, holds
from tailstop.ledger.answers import Admitted, Agent, Allowance, Refused, RunInfo, Standing, Stop, Wait
from tailstop.ledger.covers import Cover, call_covers
from tailstop.ledger.kills import hit, obey
from tailstop.ledger.records import LEASE_NS, Hold, RunRecord
from tailstop.ledger.room import Blocked, Busy, Fits, fit, pressure
from tailstop.ledger.runs import enter, gate, kill_in, see, standing, too_many
from tailstop.ledger.transaction import Operation, Transaction

WAIT_SECONDS = 0.02


class Admit(Operation[Admitted | Wait | Refused]):
    for_agents: ClassVar[bool] = True
    run: RunInfo
    call_id: str
    cost: CallCost = field(default_factory=CallCost)
    agents: list[Agent] = []  # outermost first
    tool: str | None = None
    reports: list[Report] = []
    marks: list[Mark] = []
    at_most: dict[str, int] = {}
    takes_over: tuple[str, str] | None = None  # the run and call of another guard's hold on this same request
    allowance: Allowance | None = None
    takes_advice: bool = True  # the guard can pass a nudge or budget pressure on to the model
    patient: bool = True

    def apply(self, tx: Transaction) -> Admitted | Wait | Refused:
        info, earlier = self._taken_over(tx)
        chain = enter(tx, info)
        run = chain[0]
        if hold := run.holds.get(self.call_id):
            return hold.answer
        agents = earlier.agents if earlier else self.agents
        covers = call_covers(tx, chain, agents, self.tool, self.allowance, tx.now)
        if earlier and self.takes_over:
            holds.cancel(tx, run, self.takes_over[1])
        room = fit(run, covers, self.cost, self.tool is not None)
        state = standing(tx, chain, covers)
        stop = state.stop or gate(tx, run, covers) or too_many(run, self.marks, self.at_most)
        if not stop and (wait := self._wait(tx, run, room)):
            if self.patient:
                tx.discard()
                return wait
            stop = Stop(info.id, "busy", wait.reason, run.account.steps)
        repeated = self._fold(tx, run, with_marks=stop is None)
        stop = stop or kill_in(chain)
        if not stop and isinstance(room, Blocked):
            stop = hit(tx, run, room.cover, room.measure, room.detail)
        if stop:
            tx.count("refusals")
            return Refused(stop, repeated)
        assert isinstance(room, Fits)
        answer = self._answer(tx, run, covers, room, state, advise=self.takes_advice and not earlier)
        answer.repeated = repeated
        hold = Hold(answer, tx.now, tx.now + LEASE_NS, agents, self.tool, [], [], room.limited_by, room.partial)
        if earlier:
            _inherit(hold, earlier, run)
        holds.place(tx, chain, covers, self.call_id, hold)
        answer.step = run.account.steps
        if tx.settings.alerts or len(covers) > 1:
            alerts.watch(tx, covers)
        return answer

    def _taken_over(self, tx: Transaction) -> tuple[RunInfo, Hold | None]:
        if self.takes_over and (run := tx.run(self.takes_over[0])):
            hold = run.holds.get(self.takes_over[1])
            if hold and hold.expires_ns and (hold.tool is None) == (self.tool is None):
                return run.info, hold
            if self.call_id in run.holds:
                return run.info, None
        return self.run, None

    def _wait(self, tx: Transaction, run: RunRecord, room: Fits | Blocked | Busy) -> Wait | None:
        if isinstance(room, Busy):
            cover = room.cover
            return Wait(WAIT_SECONDS, f'calls in flight take up the budget "{cover.limit.name}" of {cover.scope}')
        if run.history.not_before_ns > tx.now and self.tool is None and isinstance(room, Fits):
            seconds = min(1.0, (run.history.not_before_ns - tx.now) / NS_PER_SECOND)
            return Wait(seconds, f"the provider has failed {run.history.errors} times in a row")
        return None

    def _fold(self, tx: Transaction, run: RunRecord, with_marks: bool) -> list[int]:
        repeated = []
        for position, report in enumerate(self.reports):
            if run.tally.counts(report):
                see(tx, run, report.call)
            else:
                repeated.append(position)
        for mark in self.marks if with_marks else ():
            see(tx, run, mark)
        if verdicts := tx.settings.judge.tick(run.facts, tx.now, run.info.task, run.info.labels):
            obey(tx, run, verdicts, self._worker)
        return repeated

    @property
    def _worker(self) -> str:
        return (self.agents[-1].worker or self.agents[-1].name) if self.agents else ""

    def _answer(
        self, tx: Transaction, run: RunRecord, covers: list[Cover], room: Fits, state: Standing, advise: bool
    ) -> Admitted:
        is_tool = self.tool is not None
        held = Amount(room.nanos, room.tokens, int(not is_tool), int(is_tool))
        answer = Admitted(
            room.output_limit, bool(room.limited_by), held, None, None, state.seconds_left, state.used, state.capped
        )
        if advise and (nudges := run.history.nudges):
            answer.nudge = nudges.pop(self._worker, None) or nudges.pop("", None)
        if advise and state.capped and not is_tool:
            answer.pressure = pressure(run, covers, self.cost, room, tx.now)
        return answer


def _inherit(hold: Hold, earlier: Hold, run: RunRecord) -> None:
    """The request may carry a limit that the first guard set, and a reply cut there still hits a ceiling."""
    hold.answer.took_over = run.info
    hold.accounts += [account for account in earlier.accounts if account[1].startswith("allowance")]
    if earlier.limited_by and not hold.limited_by:
        hold.limited_by, hold.partial = earlier.limited_by, earlier.partial
        hold.answer.for_budget, hold.answer.output_limit = True, earlier.answer.output_limit
