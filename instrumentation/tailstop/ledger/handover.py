"""Charging a call once when it passes two guards, such as the SDK and then a gateway.

The guard that is nearer to the provider counts the call, since it may edit the request again and sees the reply first.

1. The first guard admits the call as usual, and names its run and call in a header of the request.
2. The second guard's Admit says `takes_over`. `find` looks up the first guard's hold, and `begin` cancels it. The
   call is admitted afresh in the first guard's run, and `inherit` carries over what must not be lost.
3. The second guard settles, and the call is charged. If it cut the reply short, `note_cut` records that.
4. The first guard settles and finds no hold. `outcome` tells it that the call was counted elsewhere.

A tool call has no header. It is matched to an open hold on the same tool from another kind of guard.
"""

from msgspec import Struct

from tailstop.core.accounts import RunInfo
from tailstop.core.identity import owner_in
from tailstop.core.tool_dedupe import same_tool
from tailstop.ledger import holds
from tailstop.ledger.records import Hold, Receipt, RunRecord
from tailstop.ledger.transaction import Transaction

MAX_TAKEN_OVER = 1024  # calls of one run that the first guard has yet to settle


class Handover(Struct):
    call_id: str  # at the first guard
    hold: Hold


def find(
    tx: Transaction, own_run: RunInfo, call_id: str, takes_over: tuple[str, str] | None, tool: str | None, source: str
) -> tuple[RunInfo, Handover | None]:
    """The run that the call belongs to, and the open hold that another guard has on it."""
    owner = owner_in(own_run.labels)
    if takes_over and (run := tx.run(takes_over[0])) and owner in ("", owner_in(run.info.labels)):
        hold = run.holds.get(takes_over[1])
        if hold and hold.expires_ns and (hold.tool is None) == (tool is None):
            return run.info, Handover(takes_over[1], hold)
        if call_id in run.holds or f"admit {call_id}" in run.history.receipts:  # this Admit was sent before
            return run.info, None
    if tool is not None and source and (run := tx.run(own_run.id)):
        for earlier_id, hold in run.holds.items():
            elsewhere = hold.expires_ns and hold.source not in ("", source)
            if elsewhere and hold.tool and same_tool(hold.tool, tool):
                return own_run, Handover(earlier_id, hold)
    return own_run, None


def begin(tx: Transaction, run: RunRecord, handover: Handover) -> None:
    holds.cancel(tx, run, handover.call_id)
    run.history.taken_over = dict([*run.history.taken_over.items(), (handover.call_id, False)][-MAX_TAKEN_OVER:])


def inherit(hold: Hold, run: RunRecord, handover: Handover) -> None:
    earlier = handover.hold
    hold.took_from, hold.nudged = handover.call_id, bool(earlier.answer.nudge)
    hold.answer.took_over = run.info
    hold.accounts += [account for account in earlier.accounts if account[1].startswith("allowance")]
    if earlier.source:
        hold.source = ""  # a parallel call of the same tool must not take it over in turn
    if earlier.limited_by and not hold.limited_by:
        # The request carries the first guard's output limit, and a reply that ends there still hits a ceiling.
        hold.limited_by, hold.partial = earlier.limited_by, earlier.partial
        hold.answer.for_budget, hold.answer.output_limit = True, earlier.answer.output_limit


def note_cut(run: RunRecord, hold: Hold) -> None:
    if hold.took_from in run.history.taken_over:
        run.history.taken_over[hold.took_from] = True


def outcome(run: RunRecord, call_id: str) -> Receipt | None:
    """What the first guard is told when it settles. None if nobody took its call over."""
    if call_id not in run.history.taken_over:
        return None
    return Receipt(counted=False, cut_elsewhere=run.history.taken_over.pop(call_id))
