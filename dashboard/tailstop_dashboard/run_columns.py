"""How runs look in a table, and how a table's row leads to its run."""

from urllib.parse import urlencode

from tailstop.core.format import cost_of, count, duration, short, status_of
from tailstop.core.runs import RunSummary
from tailstop_dashboard import clock, links
from tailstop_dashboard.links import Query
from tailstop_dashboard.table import Cell, Column
from tailstop_dashboard.widgets import Tone

TONES: dict[str, Tone] = {"running": "blue", "failed": "violet", "killed": "red"}


def link_to(run_id: str, listed: Query | None = None, at: int | None = None, step: int | None = None) -> str:
    """`listed` is the query of the list that holds the run at the offset `at`, for going on to the next."""
    query = {name: value for name, value in (listed or {}).items() if value}
    return links.link("run", id=run_id, step=step, list=urlencode(query, doseq=True), at=at)


def badge(run: RunSummary) -> tuple[Tone, str]:
    return TONES.get(run.status, "gray"), status_of(run)


def _status(run: RunSummary) -> Cell:
    tone, status = badge(run)
    remarks = [("looped", run.looped), ("hit a ceiling", run.hit_ceiling), (run.outcome or "", True)]
    if not run.kill:
        return Cell(status, next(text for text, holds in remarks if holds), badge=tone)
    by = f"by {'hand' if run.kill.rule == 'manual' else run.kill.rule}"
    sequel = [("went on", run.steps_after_kill), ("ended", run.ended and not run.kill.enforced)]
    if since := " and ".join(text for text, holds in sequel if holds):
        return Cell(status, since, badge=tone, hint=f"{status} {by}, and then it {since}")
    return Cell(status, by, badge=tone)


def _cost(run: RunSummary) -> Cell:
    hint = "Part of this cost is an estimate" if run.cost_estimated else ""
    return Cell(cost_of(run), f"{short(run.input_tokens + run.output_tokens)} tokens", hint=hint)


RUN: Column[RunSummary] = Column("Run", lambda run: Cell(run.task, run.id), 150)
STATUS: Column[RunSummary] = Column("Status", _status, 135)
STORY: Column[RunSummary] = Column("Story", lambda run: run.story, wrap=True, code=True)
STEPS: Column[RunSummary] = Column("Steps", lambda run: count(run.steps), 64, numeric=True)
COST: Column[RunSummary] = Column("Cost", _cost, 100, numeric=True)
TIME: Column[RunSummary] = Column("Time", lambda run: duration(run.seconds), 74, numeric=True)
STARTED: Column[RunSummary] = Column(
    "Started", lambda run: Cell(clock.ago(run.started_at), hint=clock.moment(run.started_at)), 104, numeric=True
)
