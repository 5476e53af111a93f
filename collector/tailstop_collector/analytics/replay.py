"""Plays a stored run again through the meter that judges live runs."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from tailstop.core.accounts import RunInfo
from tailstop.core.budgets import NO_CEILINGS, Ceilings
from tailstop.core.config import Config
from tailstop.core.events import Event
from tailstop.core.facts import Facts
from tailstop.core.meter import CEILING, Meter, ObservedRun
from tailstop.core.runs import RunSummary
from tailstop.core.verdicts import Verdict
from tailstop_collector.analytics import baselines
from tailstop_collector.store import Store


class Trip(Struct, gc=False):
    verdict: Verdict
    cost_nanos: int  # what the run had used by then
    tokens: int

    @property
    def source(self) -> tuple[str, str]:
        return self.verdict.rule, self.verdict.kind

    @property
    def kills(self) -> bool:
        return self.verdict.action == "kill" and not self.verdict.shadow


def succeeded(run: RunSummary) -> bool:
    """A finished run with no outcome counts as a success."""
    return run.outcome == "success" or (run.outcome is None and run.status == "finished")


class Replayer:
    def __init__(self, store: Store, config: Config) -> None:
        self.config = config.with_built_ins()
        self._meter = Meter(self.config, baselines.compute(store, self.config))

    def replay(
        self,
        run: RunSummary,
        events: Sequence[Event],
        watch: Callable[[Facts], None] | None = None,
        given: Ceilings = NO_CEILINGS,
    ) -> tuple[Facts, list[Trip]]:
        """The run goes on after a kill, so that each rule shows what it would have done alone.

        `given` are the ceilings that its code set. They lift the backstop, and are not themselves replayed.
        """
        facts = Facts()
        trips: list[Trip] = []
        observed = ObservedRun(
            self._meter,
            RunInfo(run.id, run.task, labels=run.labels, ceilings=given),
            facts,
            wanted=lambda name, kills: name != CEILING and all(trip.source != (name, "budget") for trip in trips),
        )
        for event in events:
            for verdict in observed.see(event):
                trips.append(Trip(verdict, facts.cost_nanos, facts.tokens))
            if watch:
                watch(facts)
        return facts, trips
