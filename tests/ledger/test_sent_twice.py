"""An answer can get lost, so every operation must be safe to send twice. A new operation joins OPERATIONS."""

import msgspec
import pytest

from tailstop.config.file import parse
from tailstop.core.events import Mark
from tailstop.core.pauses import Pause
from tailstop.core.policies import State, ToolPolicy
from tailstop.core.problems import Signature
from tailstop.core.tokens import Token
from tailstop.ledger import (
    AddNextStep,
    AddToken,
    Admit,
    Alerts,
    Amount,
    Approvals,
    Attempt,
    BudgetUse,
    CancelDelivery,
    Ceilings,
    Changes,
    Charge,
    Check,
    Checkpoint,
    Claim,
    CountFailures,
    Decide,
    Deliveries,
    Edits,
    End,
    EndPause,
    Erase,
    Figures,
    FindToken,
    Finish,
    FollowThread,
    ForGuards,
    GetRuns,
    Hook,
    Kill,
    LoadCheckpoint,
    Move,
    NoteEdit,
    Notify,
    Observe,
    Occurrence,
    Origins,
    Own,
    Pauses,
    ProblemStates,
    Publish,
    Recall,
    Redeliver,
    Refusal,
    Resume,
    ResumeRule,
    RevokeToken,
    SaveCheckpoint,
    SendTest,
    SetAlerts,
    SetProblem,
    Settle,
    Start,
    StartPause,
    Tick,
    Tokens,
    Total,
    Writes,
)
from tailstop.ledger.copying import ReadPage, WritePage
from tailstop.ledger.holds import Renew
from tailstop.ledger.transaction import Operation
from tests.ledger.world import fixed, run, step, tool_call, usd

# With its variable unset, the webhook is never posted anywhere.
CONFIG = """
budgets: [{name: team, per: all, max_usd: 100}]
webhooks: [{name: hook, url_env: TAILSTOP_TEST_UNSET_URL}]
"""
TABLES = ("runs", "accounts", "alerts", "memory", "journal", "tokens", "owners", "edits")
ATTEMPT = Attempt("attempt", ("host", 1, 0.0))
STATES = {"plan": State(next=["act"]), "act": State(next=["done"]), "done": State()}


def claim(operation_id, run_id="run", **rules):
    return Claim(run(run_id), "sdk", operation_id, ATTEMPT, "pay", ToolPolicy(writes=True, **rules))


def foreign_accounts(world):
    page = world.do(ReadPage("accounts"))
    page.ledger += 1
    return WritePage(page)


OPERATIONS = {
    "AddToken": AddToken(b"new", Token("bob", "agent")),
    "RevokeToken": RevokeToken("ada"),
    "Tokens": Tokens(),
    "FindToken": FindToken(b"ada"),
    "Own": Own("ada", ["new", "killed"]),
    "NoteEdit": NoteEdit("ada", "PUT /config"),
    "Edits": Edits(),
    "Admit": Admit(run(), "new", fixed(1)),
    "Admit of a tool": Admit(run(), "new", tool="search", source="sdk"),
    "Admit that kills": Admit(run(max_steps=1), "new", fixed(1)),
    "Admit of a killed run": Admit(run("killed"), "new", fixed(1)),
    "Alerts": Alerts(),
    "Approvals": Approvals(),
    "BudgetUse": BudgetUse(),
    "Changes": Changes(),
    "CancelDelivery": lambda world: CancelDelivery(world.do(Deliveries())[0].id),
    "Charge": Charge([Total(run("unguarded"), Amount(usd(1), 10, 1), 0)]),
    "Check": Check("run"),
    "Claim": claim("new"),
    "Claim that needs approval": claim("new", approval=True),
    "Decide by the run's id": Decide("asking", True, "ada"),
    "Deliveries": Deliveries(0),
    "End": End("run", "block"),
    "Erase": Erase(["run", "killed"]),
    "Figures": Figures(),
    "Finish": Finish("run", "sdk", "started", ATTEMPT, "done", b"1"),
    "FollowThread": FollowThread("thread", run(), resumes=True),
    "EndPause": EndPause("old", "ada"),
    "Pauses": Pauses(ended=True),
    "StartPause": StartPause(Pause(id="new", task="other")),
    "CountFailures": CountFailures([Occurrence(Signature("task", "failure"), "failed", None, {}, 1)]),
    "ProblemStates": ProblemStates(["id"]),
    "SetProblem": SetProblem("id", "muted", "ada"),
    "End with a failure": End("run", "block", error=1),
    "ForGuards": ForGuards(),
    "GetRuns": GetRuns(["run"]),
    "Hook after a tool": Hook(run("session"), "after", tool_call(), "call"),
    "Hook before a tool": Hook(run("session"), "before", tool_call(), "call"),
    "Hook of a prompt": Hook(run("killed"), "prompt"),
    "AddNextStep": AddNextStep(Refusal("killed", "manual", "why", killed=True)),
    "Kill": Kill("run"),
    "LoadCheckpoint": LoadCheckpoint("run"),
    "Move": Move(run(), STATES, "act", 3),
    "Move from a named state": Move(run(), STATES, "act", 3, origin="plan"),
    "Move that is refused": Move(run(), STATES, "done", 2),
    "Notify": Notify(run("unguarded"), "rule", "why", 1),
    "Observe": Observe(run(), [Mark(1, 1, "agent", agent="helper")]),
    "Origins": Origins("run"),
    "Publish": Publish(parse(CONFIG + "require_ceiling: true")),
    "ReadPage": ReadPage("runs"),
    "Recall": Recall([1]),
    "Redeliver": lambda world: Redeliver(world.do(Deliveries())[0].id),
    "Renew": Renew("run", ["open"]),
    "Resume": Resume("killed", "ada"),
    "Resume with a ceiling": Resume("run", "ada", ceilings=Ceilings(max_usd=9.5)),
    "ResumeRule": ResumeRule("manual", "ada"),
    "SaveCheckpoint": SaveCheckpoint(run(), Checkpoint(b"1")),
    "SendTest": SendTest("hook"),
    "SetAlerts": SetAlerts("rule", {"group": "why"}),
    "Settle": Settle("run", "open", step(0.5), remember={1: b"note"}),
    "Settle after an outage": Settle("run", "late", step(0.5), unheld=Admit(run(), "late")),
    "Settle of a tool after an outage": Settle("run", "late", tool_call(), unheld=Admit(run(), "late", tool="search")),
    "Start": Start(run(), "another block"),
    "Tick": Tick(),
    "WritePage": foreign_accounts,
    "Writes": Writes("run"),
}


@pytest.fixture
def busy(world):
    world.configure(CONFIG)
    world.do(Start(run(), "block"))
    world.call(run(), 1)
    world.admit(run(), fixed(1), "open")
    world.do(claim("started"))
    world.do(claim("asked", "asking", approval=True))
    world.call(run("killed"), 1)
    world.do(Kill("killed"))
    world.do(AddToken(b"ada", Token("ada", "agent")))
    world.do(StartPause(Pause(id="old", task="other")))
    return world


def contents(world):
    """Of the outbox, only the ids: a thread may be recording failed attempts there."""
    stored = {table: world.do(ReadPage(table)).rows for table in TABLES}
    return stored, sorted(delivery.id for delivery in world.do(Deliveries())), world.do(Figures()).kills


def test_every_operation_is_in_the_table():
    assert {name.split()[0] for name in OPERATIONS} == {kind.__name__ for kind in Operation.__subclasses__()}


@pytest.mark.parametrize("name", sorted(OPERATIONS))
def test_the_second_time_changes_nothing_and_gets_the_same_answer(busy, name):
    made = OPERATIONS[name]
    operation = made(busy) if callable(made) else made
    assert type(operation).__name__ == name.split()[0]

    def send():
        """Leaves out of the answer what a webhook's thread changes, and what no guard reads."""
        answer = busy.do(operation)
        if name in ("Redeliver", "CancelDelivery"):
            answer = answer.id
        elif isinstance(operation, Settle):
            answer = answer.refusal, answer.retry, answer.counted
        elif name == "Figures":
            answer = answer.kills, answer.refusals
        return msgspec.to_builtins(answer), contents(busy)

    assert send() == send()


def test_a_repeated_decision_does_not_answer_the_runs_next_question(busy):
    decision = Decide("asking", True, "ada")
    first = busy.do(decision)
    assert busy.do(claim("next", "asking", approval=True)).kind == "waiting"
    assert busy.do(decision) == first
    assert [approval.operation_id for approval in busy.do(Approvals("asking", "pending"))] == ["next"]


def test_a_repeated_erasure_spares_a_run_that_has_started_again(busy):
    erasure = Erase(["run"])
    assert busy.do(erasure) == 1
    busy.call(run(), 1)
    assert busy.do(erasure) == 1
    assert busy.state().spent.steps == 1
