"""Budgets, holds, kills and the outbox. Each operation is a Struct that `Ledger.do` applies as one transaction."""

from tailstop.core.budgets import Amount, Ceilings
from tailstop.core.holds import CallCost
from tailstop.ledger.admitting import Admit
from tailstop.ledger.alerts import Alert, Alerts, Notify, SetAlerts
from tailstop.ledger.answers import Admitted, Agent, Allowance, Refused, RunInfo, Standing, Stop, Wait
from tailstop.ledger.copying import copy
from tailstop.ledger.errors import LedgerUnreachable, NotAllowed, UnknownRun
from tailstop.ledger.kills import Kill, Resume, ResumeRule
from tailstop.ledger.ledger import Ledger, open_ledger, serve
from tailstop.ledger.memory import Recall, Recalled
from tailstop.ledger.outbox import Deliveries, Delivery, Redeliver, SendTest
from tailstop.ledger.records import Resumed
from tailstop.ledger.runs import Check, End, Observe, Start
from tailstop.ledger.settling import Settle
from tailstop.ledger.states import BudgetUse, Changed, Changes, Figures, Gauges, GetRuns, RunState, Use
from tailstop.ledger.unguarded import Charge, Total
from tailstop.ledger.upkeep import Erase, ForGuards, Publish, Tick

__all__ = [
    "Admit",
    "Admitted",
    "Agent",
    "Alert",
    "Alerts",
    "Allowance",
    "Amount",
    "BudgetUse",
    "CallCost",
    "Ceilings",
    "Changed",
    "Changes",
    "Charge",
    "Check",
    "Deliveries",
    "Delivery",
    "End",
    "Erase",
    "Figures",
    "ForGuards",
    "Gauges",
    "GetRuns",
    "Kill",
    "Ledger",
    "LedgerUnreachable",
    "NotAllowed",
    "Notify",
    "Observe",
    "Publish",
    "Recall",
    "Recalled",
    "Redeliver",
    "Refused",
    "Resume",
    "ResumeRule",
    "Resumed",
    "RunInfo",
    "RunState",
    "SendTest",
    "SetAlerts",
    "Settle",
    "Standing",
    "Start",
    "Stop",
    "Tick",
    "Total",
    "UnknownRun",
    "Use",
    "Wait",
    "copy",
    "open_ledger",
    "serve",
]
