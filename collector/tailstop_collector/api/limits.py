"""Which limits are in force: on given runs, and wherever a missing label keeps one from applying."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec import Struct
from msgspec.structs import astuple

from tailstop.config.file import parse
from tailstop.core.accounts import RunInfo
from tailstop.core.budgets import Ceilings
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.facts import Facts
from tailstop.core.meter import Meter, ObservedRun
from tailstop.core.runs import RunSummary
from tailstop.ledger import GetRuns, RunState
from tailstop_collector.analytics.missing_labels import MissingLabel, missing_labels
from tailstop_collector.api.config import Draft
from tailstop_collector.api.plumbing import Parts, answer, body_of, returns
from tailstop_collector.store.tables import RUN_COLUMNS, runs_in

router = APIRouter(tags=["rules"])


class RunLimits(Struct):
    ceilings: Ceilings  # the tightest of each kind that would kill the run, the backstop included
    spent: dict[str, float]  # under the ceilings' names


class MissingLabels(Struct):
    missing: list[MissingLabel]


@router.get("/limits", openapi_extra=returns(dict[str, RunLimits]))
def limits(parts: Parts, id: Annotated[list[str], Query(max_length=1000)]) -> Response:
    """The ceilings of these stored runs, and what each has spent of them."""
    meter, states = Meter(parts.config_file.current().with_built_ins()), parts.ledger.do(GetRuns(id))
    runs = runs_in(parts.store.rows_of(id, RUN_COLUMNS))
    return answer({run.id: _limits_of(run, states.get(run.id), meter) for run in runs})


def _limits_of(run: RunSummary, state: RunState | None, meter: Meter) -> RunLimits:
    """The ledger is ahead of the store for a guarded run, and knows few of the others."""
    spent: dict[str, float] = {
        "max_usd": run.cost_usd,
        "max_steps": run.steps,
        "max_tokens": run.input_tokens + run.output_tokens,
        "max_seconds": run.seconds,
        "max_tool_calls": run.tool_calls,
    }
    if state:
        spent["max_usd"] = max(spent["max_usd"], state.spent.nanos / NANOS_PER_USD)
        spent["max_steps"] = max(spent["max_steps"], state.spent.steps)
        spent["max_tokens"] = max(spent["max_tokens"], state.spent.tokens)
        spent["max_seconds"] = state.seconds or run.seconds
    info, raised = RunInfo(run.id, run.task, labels=run.labels), state.raised_by_account if state else None
    if state:  # the ledger also knows the ceilings from code and from the agent's own file
        info.ceilings = state.ceilings
    facts = Facts()
    if state and state.turn_start:
        facts.turns.start = astuple(state.turn_start)
    return RunLimits(ObservedRun(meter, info, facts, raised=raised).ceilings, spent)


@router.get("/rules/missing-labels", openapi_extra=returns(MissingLabels))
def missing_in_force(parts: Parts) -> Response:
    """The rules and budgets that select by a label which recent runs, or their guarded calls, do not carry."""
    return answer(MissingLabels(missing_labels(parts.store, parts.ledger, parts.config_file.current())))


@router.post("/rules/missing-labels", openapi_extra=returns(MissingLabels, takes=Draft))
def missing_in_draft(parts: Parts, body: Annotated[Draft, body_of(Draft)]) -> Response:
    """The same for a configuration that is not saved."""
    return answer(MissingLabels(missing_labels(parts.store, parts.ledger, parse(body.text))))
