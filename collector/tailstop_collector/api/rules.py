"""The rules' language, backtests and suggestions."""

from typing import Annotated, Literal

from fastapi import APIRouter, Response
from msgspec import Meta, Struct

from tailstop.config.file import parse
from tailstop.core.budgets import NO_CEILINGS, Ceilings
from tailstop.core.rules import LOOP_FACTS, RUN_FACTS, WINDOW_FACTS
from tailstop.ledger import GetRuns
from tailstop_collector.analytics.backtest import Backtest, backtest
from tailstop_collector.analytics.baselines import silences
from tailstop_collector.analytics.suggest import Suggestion, suggest
from tailstop_collector.api.config import Draft
from tailstop_collector.api.plumbing import Parts, Selected, answer, body_of, on_bulk_threads, returns

router = APIRouter(tags=["rules"])


class DocumentedFact(Struct):
    name: str
    kind: Literal["run", "loop", "window"]
    meaning: str


class Language(Struct):
    facts: list[DocumentedFact]
    functions: list[str]


class RulesStatus(Struct):
    silent: dict[str, str]  # by rule, why


class BacktestRequest(Struct, forbid_unknown_fields=True):
    text: str | None = None  # a configuration, in place of the one in force
    name: str | None = None  # the rule or budget whose runs are listed
    limit: Annotated[int, Meta(ge=0, le=100_000)] = 100
    kind: Literal["rule", "budget"] | None = None  # when one of each has that name


class SuggestRequest(Struct, forbid_unknown_fields=True):
    text: str | None = None
    false_kills: Annotated[float, Meta(ge=0, le=0.5)] = 0.01


LANGUAGE = Language(
    facts=[
        *(DocumentedFact(name, "run", meaning) for name, meaning in RUN_FACTS.items()),
        *(DocumentedFact(name, "loop", meaning) for name, meaning in LOOP_FACTS.items()),
        *(DocumentedFact(name, "window", meaning) for name, meaning in WINDOW_FACTS.items()),
    ],
    functions=["p50", "p90", "p95", "p99", "mean", "max"],
)


@router.get("/facts", openapi_extra=returns(Language))
def list_facts() -> Response:
    """What a rule's condition can name."""
    return answer(LANGUAGE)


@router.get("/rules/status", openapi_extra=returns(RulesStatus))
def rules_status(parts: Parts) -> Response:
    """The rules in force that stay silent for lack of history."""
    return answer(RulesStatus(silences(parts.store, parts.config_file.current())))


@router.post("/rules/status", openapi_extra=returns(RulesStatus, takes=Draft))
def draft_status(parts: Parts, body: Annotated[Draft, body_of(Draft)]) -> Response:
    """The same for a configuration that is not saved."""
    return answer(RulesStatus(silences(parts.store, parse(body.text))))


@router.post("/rules/backtest", openapi_extra=returns(Backtest, takes=BacktestRequest))
@on_bulk_threads
def run_backtest(
    parts: Parts, selection: Selected, body: Annotated[BacktestRequest, body_of(BacktestRequest)]
) -> Response:
    """Replay stored runs through the rules and budgets. Nothing is killed or saved."""
    config = parts.config_file.current() if body.text is None else parse(body.text)

    def ceilings_given(run_id: str) -> Ceilings:
        state = parts.ledger.do(GetRuns([run_id])).get(run_id)
        return state.given if state else NO_CEILINGS

    return answer(backtest(parts.store, config, selection, body.name, body.limit, ceilings_given, body.kind))


@router.post("/rules/suggest", openapi_extra=returns(Suggestion, takes=SuggestRequest))
@on_bulk_threads
def suggest_rules(
    parts: Parts, selection: Selected, body: Annotated[SuggestRequest, body_of(SuggestRequest)]
) -> Response:
    """The configuration with ceilings and thresholds for each task added. Nothing is saved."""
    text = parts.config_file.read()[0] if body.text is None else body.text
    return answer(suggest(parts.store, text, selection, body.false_kills))
