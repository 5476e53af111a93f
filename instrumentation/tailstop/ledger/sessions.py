"""A coding CLI's session, as its hook reports it, and what its person is told of a refusal.

The hook sees prompts and tool calls at once, but no usage. The CLI's telemetry has the usage, a moment later. So the
work is shared: the loop rules are judged here, and the collector judges the rest and keeps the run's totals current
with `Charge`. A run that passes through the gateway is judged there alone, and the hook only passes on its kill.
"""

from typing import ClassVar, Literal

from msgspec import Struct, field, structs

from tailstop.core.accounts import Overrun, RunInfo
from tailstop.core.budgets import SETTINGS
from tailstop.core.events import Step, ToolCall
from tailstop.core.format import run_page
from tailstop.core.identity import owner_in
from tailstop.core.refusal import Refusal
from tailstop.ledger import memory
from tailstop.ledger.kills import begin_turn, ends_only_the_turn, enforce, obey
from tailstop.ledger.pauses import refusal_by_pause
from tailstop.ledger.records import Receipt, RunRecord
from tailstop.ledger.runs import limits_on
from tailstop.ledger.transaction import Operation, Transaction, new_request_id

MAX_OPEN_TOOLS = 32  # a call that the person declines never ends


class HookAnswer(Struct, omit_defaults=True):
    refusal: Refusal | None = None
    nudge: str = ""


class Hook(Operation[HookAnswer]):
    """A person has sent a prompt, or a tool call is about to start or has ended."""

    run: RunInfo  # the session's first; a later one is found by the session
    moment: Literal["prompt", "before", "after"]
    call: ToolCall | None = None  # without its times
    call_key: str = ""  # the same before and after
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> HookAnswer:
        run = self._find_run(tx)
        history, key, nudge = run.history, f"hook {self.request_id}", ""
        if key not in history.receipts:
            history.keep_receipt(key, Receipt())
            if self.moment == "prompt":
                begin_turn(tx, run)
            elif self.call and not run.guarded and not run.kill:
                nudge = self._see(tx, run, self.call)
        refusal = run.kill or refusal_by_pause(tx, [run]) or (None if run.guarded else _spent_budget(tx, run))
        return HookAnswer(refusal and with_next_step(tx, refusal), nudge)

    def _find_run(self, tx: Transaction) -> RunRecord:
        key = memory.session_key(self.run.id)
        noted = memory.Recall([key], owner_in(self.run.labels)).apply(tx)
        run = tx.run_or_new(structs.replace(self.run, id=noted.run_id) if noted else self.run)
        if not run.guarded:
            run.history.hooked, run.active_ns = True, tx.now
            memory.keep(tx, run.info.id, {key: memory.SESSION_NOTE})
        return run

    def _see(self, tx: Transaction, run: RunRecord, call: ToolCall) -> str:
        """Gives the nudge for the model, if there is one."""
        facts, history = run.facts, run.history
        if self.moment == "before":
            history.tools_begun = dict(list(history.tools_begun.items())[1 - MAX_OPEN_TOOLS :])
            history.tools_begun[self.call_key] = tx.now
            return ""
        call = structs.replace(call, start_ns=history.tools_begun.pop(self.call_key, tx.now), end_ns=tx.now)
        events: list[Step | ToolCall] = [call]
        # The model call that asked for the tool is not reported. Calls that overlap were asked for together.
        lane_ended_ns = history.tools_ended.pop(call.worker, 0)
        if call.start_ns >= lane_ended_ns:
            step = Step(lane_ended_ns or call.start_ns, call.start_ns, call.agent, call.worker, call.depth)
            step.tools_asked, step.cost_nanos = 1, max(0, run.account.nanos - facts.cost_nanos)
            facts.steps = max(facts.steps, run.account.steps - 1)
            events.insert(0, step)
        history.tools_ended = dict(list(history.tools_ended.items())[1 - MAX_OPEN_TOOLS :]) | {call.worker: tx.now}
        for event in events:
            verdicts = tx.settings.meter.see(facts, event, run.info.task, run.info.labels)
            obey(tx, run, [verdict for verdict in verdicts if verdict.loop], call.worker)
        return history.nudges.pop(call.worker, "")


def _spent_budget(tx: Transaction, run: RunRecord) -> Refusal | None:
    """A budget that runs share kills none of them, so the collector can only alert on it."""
    for applied in limits_on(tx, [run], at_ns=tx.now):
        if applied.shared and applied.limit.stops and (measure := applied.passed(tx.now)):
            return enforce(tx, run, Overrun(applied, measure))
    return None


def with_next_step(tx: Transaction, refusal: Refusal) -> Refusal:
    run = tx.run(refusal.run_id)
    if refusal.killed and run and ends_only_the_turn(run):
        text = "This ends the turn. Send another prompt to go on."
    elif refusal.killed:
        breach = run and run.history.breach
        option = f" --{SETTINGS[breach.measure].replace('_', '-')} NEW_CEILING" if breach else ""
        text = f"To go on, run `tailstop resume {refusal.run_id}{option}`, or ask your Tailstop admin to."
    elif refusal.ceiling:
        text = f'To go on, wait if "{refusal.rule}" renews, or have it raised in tailstop.yaml.'
    else:
        text = "Send your prompt again when that has changed."
    if dashboard := tx.settings.dashboard_url:
        text += f" See {run_page(dashboard, refusal.run_id)}"
    return structs.replace(refusal, next_step=text)


class AddNextStep(Operation[Refusal]):
    """The refusal with what a person at a coding CLI can do about it."""

    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    refusal: Refusal

    def apply(self, tx: Transaction) -> Refusal:
        return with_next_step(tx, self.refusal)
