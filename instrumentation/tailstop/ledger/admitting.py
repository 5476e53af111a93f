"""The check before every call."""

from typing import ClassVar

from msgspec import field

from tailstop.core.budgets import LARGEST, Amount
from tailstop.core.events import NS_PER_SECOND, Mark, ToolCall
from tailstop.core.holds import CallCost
from tailstop.core.refusal import Refusal
from tailstop.core.tool_dedupe import Report, same_tool
from tailstop.ledger import alerts, holds
from tailstop.ledger.answers import Admitted, Agent, Allowance, Rejected, RunInfo, RunStatus, Wait
from tailstop.ledger.covers import Cover, call_covers
from tailstop.ledger.kills import hit, overspent
from tailstop.ledger.records import LEASE_NS, Hold, RunRecord
from tailstop.ledger.room import Blocked, Busy, Fits, fit, pressure, share_used
from tailstop.ledger.runs import enter, gate, judge_clock, kill_in, see, standing, too_many
from tailstop.ledger.transaction import Operation, Transaction

WAIT_SECONDS = 0.02
MOST_TAKEN_OVER = 1024


class Admit(Operation[Admitted | Wait | Rejected]):
    for_agents: ClassVar[bool] = True
    run: RunInfo
    call_id: str
    cost: CallCost = field(default_factory=CallCost)
    agents: list[Agent] = []  # outermost first
    tool: str | None = None
    source: str = ""  # the kind of guard that a tool call is passing through
    reports: list[Report] = []
    marks: list[Mark] = []
    at_most: dict[str, int] = {}
    takes_over: tuple[str, str] | None = None  # the run and call of another guard's hold on this same request
    allowance: Allowance | None = None
    takes_advice: bool = True  # the guard can pass a nudge or budget pressure on to the model
    patient: bool = True

    def sole_run(self) -> str:
        return self.takes_over[0] if self.takes_over else self.run.id

    def apply(self, tx: Transaction) -> Admitted | Wait | Rejected:
        info, earlier_id = self._taken_over(tx)
        chain = enter(tx, info)
        run = chain[0]
        if hold := run.holds.get(self.call_id):
            return hold.answer
        earlier = None if earlier_id is None else run.holds[earlier_id]
        agents = earlier.agents if earlier else self.agents
        tools = {report.call.tool for report in self.reports} if self.reports else set()
        covers = loaded = call_covers(
            tx, chain, agents, tools if self.tool is None else [self.tool], self.allowance, tx.now
        )
        if tools:
            covers = [cover for cover in loaded if cover.tool is None]
        if earlier_id is not None:
            holds.cancel(tx, run, earlier_id)
            run.history.taken_over = dict([*run.history.taken_over.items(), (earlier_id, False)][-MOST_TAKEN_OVER:])
        room = fit(run, covers, self.cost, self.tool is not None)
        state = standing(tx, chain, covers)
        stop = (
            state.refusal or gate(tx, run, covers) or (too_many(run, self.marks, self.at_most) if self.marks else None)
        )
        if not stop and (wait := self._wait(tx, run, room)):
            if self.patient:
                tx.discard()
                return wait
            stop = Refusal(info.id, "busy", wait.reason, run.account.steps)
        repeated = self._fold(tx, run, loaded, with_marks=stop is None)
        stop = stop or kill_in(chain) or (overspent(tx, run, covers) if self.reports else None)
        if not stop and isinstance(room, Blocked):
            stop = hit(tx, run, room.cover, room.measure, room.detail)
        if stop:
            tx.count("refusals")
            return Rejected(stop, repeated)
        assert isinstance(room, Fits)
        answer = self._answer(tx, run, covers, room, state, advise=self.takes_advice and not earlier)
        answer.repeated = repeated
        hold = Hold(
            answer, tx.now, tx.now + LEASE_NS, agents, self.tool, [], [], room.limited_by, room.partial, self.source
        )
        if earlier:
            hold.took_from, hold.nudged = earlier_id or "", bool(earlier.answer.nudge)
            _inherit(hold, earlier, run)
        holds.place(tx, chain, covers, self.call_id, hold)
        answer.step = run.account.steps
        alerts.watch(tx, covers)
        return answer

    def _taken_over(self, tx: Transaction) -> tuple[RunInfo, str | None]:
        """The run, and the id under which another guard has already admitted this very call."""
        if self.takes_over and (run := tx.run(self.takes_over[0])):
            hold = run.holds.get(self.takes_over[1])
            if hold and hold.expires_ns and (hold.tool is None) == (self.tool is None):
                return run.info, self.takes_over[1]
            if self.call_id in run.holds:
                return run.info, None
        if self.tool is not None and self.source and (run := tx.run(self.run.id)):
            for call_id, hold in run.holds.items():
                elsewhere = hold.expires_ns and hold.source not in ("", self.source)
                if elsewhere and hold.tool and same_tool(hold.tool, self.tool):
                    return self.run, call_id
        return self.run, None

    def _wait(self, tx: Transaction, run: RunRecord, room: Fits | Blocked | Busy) -> Wait | None:
        if isinstance(room, Busy):
            cover = room.cover
            return Wait(WAIT_SECONDS, f'calls in flight take up the budget "{cover.limit.name}" of {cover.scope}')
        if run.history.not_before_ns > tx.now and self.tool is None and isinstance(room, Fits):
            seconds = min(1.0, (run.history.not_before_ns - tx.now) / NS_PER_SECOND)
            return Wait(seconds, f"the provider has failed {run.history.errors} times in a row")
        return None

    def _fold(self, tx: Transaction, run: RunRecord, covers: list[Cover], with_marks: bool) -> list[int]:
        repeated = []
        for position, report in enumerate(self.reports):
            if run.tally.counts(report):
                see(tx, run, report.call)
                _charge_unseen(tx, run, report.call, covers)
            else:
                repeated.append(position)
        for mark in self.marks if with_marks else ():
            see(tx, run, mark)
        judge_clock(tx, run, self._worker)
        return repeated

    @property
    def _worker(self) -> str:
        return (self.agents[-1].worker or self.agents[-1].name) if self.agents else ""

    def _answer(
        self, tx: Transaction, run: RunRecord, covers: list[Cover], room: Fits, state: RunStatus, advise: bool
    ) -> Admitted:
        is_tool = self.tool is not None
        held = Amount(room.nanos, room.tokens, int(not is_tool), int(is_tool))
        used = share_used(covers, tx.now) if state.capped else 0.0
        answer = Admitted(
            room.output_limit, bool(room.limited_by), held, None, None, state.seconds_left, used, state.capped
        )
        if advise and (nudges := run.history.nudges):
            answer.nudge = nudges.pop(self._worker, None) or nudges.pop("", None)
        if advise and state.capped and not is_tool:
            answer.pressure = pressure(run, covers, self.cost, room, tx.now)
        return answer


def _charge_unseen(tx: Transaction, run: RunRecord, call: ToolCall, covers: list[Cover]) -> None:
    """A tool that shows only in the transcript has run already, so its budget can alert but not refuse."""
    accounts = {id(cover.account): cover.account for cover in covers if cover.tool in (None, call.tool)}
    accounts[id(run.account)] = run.account
    for account in accounts.values():
        account.tool_calls += 1
    if own := [cover for cover in covers if cover.tool == call.tool]:
        for account in {id(cover.account): cover.account for cover in own}.values():
            account.time_ns += min(max(call.end_ns - call.start_ns, 0), LARGEST)
        alerts.watch(tx, own, after_the_fact=True)


def _inherit(hold: Hold, earlier: Hold, run: RunRecord) -> None:
    """The request may carry a limit that the first guard set, and a reply cut there still hits a ceiling."""
    hold.answer.took_over = run.info
    hold.accounts += [account for account in earlier.accounts if account[1].startswith("allowance")]
    if earlier.source:
        hold.source = ""  # a parallel call of the same tool must not take it over in turn
    if earlier.limited_by and not hold.limited_by:
        hold.limited_by, hold.partial = earlier.limited_by, earlier.partial
        hold.answer.for_budget, hold.answer.output_limit = True, earlier.answer.output_limit
