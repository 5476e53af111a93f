"""Budgets, holds, kills and the outbox. Each operation is a Struct that `Ledger.do` applies as one transaction."""

from tailstop.core.accounts import Agent, Allowance, RunInfo
from tailstop.core.budgets import Amount, Ceilings
from tailstop.core.holds import CallCost
from tailstop.core.refusal import Refusal
from tailstop.ledger.alerts import Alert, Alerts, Notify, SetAlerts
from tailstop.ledger.calls import Admit, Settle
from tailstop.ledger.client import Ledger, open_ledger, serve
from tailstop.ledger.copying import copy
from tailstop.ledger.errors import LedgerUnreachable, NotAllowed, UnknownRun, WouldBlock
from tailstop.ledger.journal import Checkpoint, FollowThread, LoadCheckpoint, SaveCheckpoint
from tailstop.ledger.kills import Kill, Resume, ResumeRule
from tailstop.ledger.maintenance import Erase, ForGuards, Publish, Tick
from tailstop.ledger.memory import SESSION_NOTE, Recall, Recalled, session_key
from tailstop.ledger.moves import Move, Origins
from tailstop.ledger.outbox import CancelDelivery, Deliveries, Delivery, Redeliver, SendTest
from tailstop.ledger.pauses import EndPause, Pauses, StartPause, UnknownPause
from tailstop.ledger.problems import CountFailures, Occurrence, ProblemState, ProblemStates, SetProblem
from tailstop.ledger.queries import AccountUse, BudgetUse, Changed, Changes, Figures, Gauges, GetRuns, RunState
from tailstop.ledger.records import Admitted, Rejected, Resumed, RunStatus, Wait
from tailstop.ledger.runs import Charge, Check, End, Observe, Start, Total
from tailstop.ledger.sessions import AddNextStep, Hook, HookAnswer
from tailstop.ledger.settings import merge_configs
from tailstop.ledger.tokens import AddToken, Edit, Edits, FindToken, NoteEdit, Own, RevokeToken, Tokens, UnknownToken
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
from tailstop.ledger.transaction import Operation

__all__ = [
    "SESSION_NOTE",
    "AccountUse",
    "AddNextStep",
    "AddToken",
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
    "CancelDelivery",
    "Ceilings",
    "Changed",
    "Changes",
    "Charge",
    "Check",
    "Checkpoint",
    "Claim",
    "CountFailures",
    "Decide",
    "Deliveries",
    "Delivery",
    "Edit",
    "Edits",
    "End",
    "EndPause",
    "Ending",
    "Erase",
    "Figures",
    "FindToken",
    "Finish",
    "FollowThread",
    "ForGuards",
    "Gauges",
    "GetRuns",
    "Hook",
    "HookAnswer",
    "Kill",
    "Ledger",
    "LedgerUnreachable",
    "LoadCheckpoint",
    "Move",
    "NotAllowed",
    "NoteEdit",
    "NothingWaits",
    "Notify",
    "Observe",
    "Occurrence",
    "Operation",
    "Origins",
    "Own",
    "Pauses",
    "ProblemState",
    "ProblemStates",
    "Publish",
    "Recall",
    "Recalled",
    "Redeliver",
    "Refusal",
    "Rejected",
    "Resume",
    "ResumeRule",
    "Resumed",
    "RevokeToken",
    "Ruling",
    "RunInfo",
    "RunState",
    "RunStatus",
    "SaveCheckpoint",
    "SendTest",
    "SetAlerts",
    "SetProblem",
    "Settle",
    "Start",
    "StartPause",
    "Tick",
    "Tokens",
    "Total",
    "UnknownPause",
    "UnknownRun",
    "UnknownToken",
    "Wait",
    "WouldBlock",
    "Write",
    "Writes",
    "copy",
    "merge_configs",
    "open_ledger",
    "serve",
    "session_key",
]
