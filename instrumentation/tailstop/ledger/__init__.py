"""Budgets, holds, kills and the outbox. Each operation is a Struct that `Ledger.do` applies as one transaction."""

from tailstop.core.budgets import Amount, Ceilings
from tailstop.core.holds import CallCost
from tailstop.core.refusal import Refusal
from tailstop.ledger.admitting import Admit
from tailstop.ledger.alerts import Alert, Alerts, Notify, SetAlerts
from tailstop.ledger.answers import Admitted, Agent, Allowance, Rejected, RunInfo, RunStatus, Wait
from tailstop.ledger.client import Ledger, open_ledger, serve
from tailstop.ledger.copying import copy
from tailstop.ledger.errors import LedgerUnreachable, NotAllowed, UnknownRun, WouldBlock
from tailstop.ledger.journal import Checkpoint, FollowThread, LoadCheckpoint, SaveCheckpoint
from tailstop.ledger.kills import Kill, Resume, ResumeRule
from tailstop.ledger.maintenance import Erase, ForGuards, Publish, Tick
from tailstop.ledger.memory import Recall, Recalled
from tailstop.ledger.moves import Move, Origins
from tailstop.ledger.outbox import Deliveries, Delivery, Redeliver, SendTest
from tailstop.ledger.records import Resumed
from tailstop.ledger.runs import Check, End, Observe, Start
from tailstop.ledger.settling import Settle
from tailstop.ledger.states import BudgetUse, Changed, Changes, Figures, Gauges, GetRuns, RunState, Use
from tailstop.ledger.tool_records import (
    Approvals,
    Attempt,
    Claim,
    Decide,
    Ending,
    Finish,
    NothingWaits,
    Ruling,
    Write,
    Writes,
)
from tailstop.ledger.unguarded import Charge, Total

__all__ = [
    "Admit",
    "Admitted",
    "Agent",
    "Alert",
    "Alerts",
    "Allowance",
    "Amount",
    "Approvals",
    "Attempt",
    "BudgetUse",
    "CallCost",
    "Ceilings",
    "Changed",
    "Changes",
    "Charge",
    "Check",
    "Checkpoint",
    "Claim",
    "Decide",
    "Deliveries",
    "Delivery",
    "End",
    "Ending",
    "Erase",
    "Figures",
    "Finish",
    "FollowThread",
    "ForGuards",
    "Gauges",
    "GetRuns",
    "Kill",
    "Ledger",
    "LedgerUnreachable",
    "LoadCheckpoint",
    "Move",
    "NotAllowed",
    "NothingWaits",
    "Notify",
    "Observe",
    "Origins",
    "Publish",
    "Recall",
    "Recalled",
    "Redeliver",
    "Refusal",
    "Rejected",
    "Resume",
    "ResumeRule",
    "Resumed",
    "Ruling",
    "RunInfo",
    "RunState",
    "RunStatus",
    "SaveCheckpoint",
    "SendTest",
    "SetAlerts",
    "Settle",
    "Start",
    "Tick",
    "Total",
    "UnknownRun",
    "Use",
    "Wait",
    "WouldBlock",
    "Write",
    "Writes",
    "copy",
    "open_ledger",
    "serve",
]
