"""Killing and resuming runs. Both are records in the ledger, and succeed whatever state the store is in.

The store is asked two things, each with a time limit: the details of a run that no guard has reported to the ledger,
and the run's figures for the answer.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from msgspec import structs

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.runs import RunSummary
from tailstop.errors import TailstopError
from tailstop.ledger import GetRuns, Kill, Ledger, Resume, ResumeRule, RunInfo, RunState, UnknownRun
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.runs.state import kill_of
from tailstop_collector.store import Store
from tailstop_collector.store.waiting import within

Result = TypeVar("Result")

DESCRIBE_SECONDS = 5  # long, since the webhook needs the run's resource to stop it
ANSWER_SECONDS = 2
TROUBLED_SECONDS = 0.5  # for either, once the store is known to fail


class Control:
    def __init__(self, ledger: Ledger, store: Store, writer: RunWriter, take_spooled: Callable[[], None]) -> None:
        self._ledger, self._store, self._writer, self._take_spooled = ledger, store, writer, take_spooled

    def kill(self, kill: Kill) -> RunSummary:
        known = self._state(kill.run_id)
        if not (known and known.guarded):
            # If the store cannot say whether the run exists, it is safer to kill a run that does not.
            by_id = structs.replace(kill, run=RunInfo(kill.run_id, task="unknown"))
            kill = self._ask_store(DESCRIBE_SECONDS, lambda: self._described(kill), otherwise=by_id)
        try:
            self._ledger.do(kill)
        except UnknownRun:
            raise UnknownRun(f'there is no run "{kill.run_id}"') from None
        return self._answer(self._ledger.do(GetRuns([kill.run_id]))[kill.run_id])

    def resume(self, resume: Resume) -> RunSummary:
        return self._answer(self._ledger.do(resume))

    def resume_rule(self, resume: ResumeRule) -> list[str]:
        resumed = self._ledger.do(resume)
        self._ask_store(ANSWER_SECONDS, self._writer.sync_ledger, otherwise=None)
        return resumed

    def _ask_store(self, seconds: float, ask: Callable[[], Result], otherwise: Result) -> Result:
        return within(seconds if self._writer.queue.trouble() is None else TROUBLED_SECONDS, ask, otherwise)

    def _state(self, run_id: str) -> RunState | None:
        return self._ledger.do(GetRuns([run_id])).get(run_id)

    def _described(self, kill: Kill) -> Kill:
        """The kill with what the store knows of its run. It changes nothing, so it may finish late."""
        self._store_spooled()
        described = self._writer.edit(lambda change: [run.describe(kill) for run in change.stored([kill.run_id])])
        return described[0] if described else kill

    def _answer(self, state: RunState) -> RunSummary:
        """The stored run, or else what the ledger knows of it. The ledger alone says whether it is killed."""
        run = self._ask_store(ANSWER_SECONDS, lambda: self._stored(state.id), otherwise=None) or _run_of(state)
        if state.kill:
            return structs.replace(run, status="killed", kill=kill_of(state.kill))
        return structs.replace(run, status="running", kill=None) if run.kill else run

    def _stored(self, run_id: str) -> RunSummary | None:
        self._store_spooled()
        self._writer.sync_ledger()
        return self._store.run(run_id)

    def _store_spooled(self) -> None:
        with suppress(TailstopError):  # a full store takes no spans, but still answers
            self._take_spooled()


def _run_of(state: RunState) -> RunSummary:
    now = datetime.now(UTC)
    return RunSummary(
        id=state.id,
        task=state.task,
        session=state.session,
        status="running",
        labels=state.labels,
        started_at=now - timedelta(seconds=state.seconds),
        updated_at=now,
        seconds=state.seconds,
        steps=state.spent.steps,
        tool_calls=state.spent.tool_calls,
        cost_usd=state.spent.nanos / NANOS_PER_USD,
        guarded=state.guarded,
        looped=state.looped,
        hit_ceiling=state.hit_ceiling,
        escalated=bool(state.kill or state.resumes),
        flags=state.flags,
    )
