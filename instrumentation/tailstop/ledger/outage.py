"""What guards are told while the ledger cannot be reached."""

import time
from collections import OrderedDict

from tailstop.config.file import ConfigFile
from tailstop.core.budgets import NO_CEILINGS, limits_of
from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError
from tailstop.ledger.admitting import Admit
from tailstop.ledger.answers import Admitted, Rejected, RunInfo, Wait
from tailstop.ledger.errors import LedgerUnreachable

RESTART_SECONDS = 30.0  # that a call under a ceiling waits for the ledger to come back
PROBE_SECONDS = 1.0
REMEMBERED = 4096


class Outage:
    """Remembers, from the answers that did arrive, which runs are killed and which have a ceiling."""

    def __init__(self, config_file: ConfigFile | None) -> None:
        self._config_file = config_file
        self._kills: OrderedDict[str, Refusal] = OrderedDict()
        self._capped: OrderedDict[str, None] = OrderedDict()  # run ids and tasks
        self.probe_at = 0.0  # until then, calls that can do without the ledger do not try it
        self._since = 0.0
        self.was_let_in = False
        self.shut_out = False  # its token has never been accepted: a wrong setting, which no waiting mends

    def failed(self, seconds: float) -> None:
        if not self.probe_at:
            self._since = time.monotonic()
        self.probe_at = time.monotonic() + seconds

    def note(self, run_id: str, stop: Refusal | None) -> None:
        if stop and stop.killed:
            self._kills[run_id] = stop
            if len(self._kills) > REMEMBERED:
                self._kills.popitem(last=False)
        elif self._kills:
            self._kills.pop(run_id, None)

    def note_ceiling(self, run: RunInfo) -> None:
        """A ceiling that the run did not bring along is a budget, which its task's next run will have too."""
        self._capped[run.id if run.ceilings != NO_CEILINGS or run.parent_id else run.task] = None
        if len(self._capped) > REMEMBERED:
            self._capped.popitem(last=False)

    def kill_of(self, run_id: str) -> Refusal | None:
        return self._kills.get(run_id)

    def capped(self, run: RunInfo) -> bool:
        if run.ceilings != NO_CEILINGS or any(key in self._capped for key in (run.id, run.task, run.parent_id)):
            return True
        if not self._config_file:
            return False
        own = self._config_file.current()
        chosen = (budget for budget in own.budgets if budget.selects(run.task, run.labels))
        return own.require_ceiling or any(limits_of(budget)[0].caps for budget in chosen)

    def needs_ledger(self, admit: Admit) -> bool:
        if self.shut_out or self.capped(admit.run):
            return True
        return any(agent.ceilings != NO_CEILINGS for agent in admit.agents)

    def admit(self, admit: Admit, error: TailstopError, waited: float) -> Admitted | Wait | Rejected:
        if stop := self.kill_of(admit.run.id):
            return Rejected(stop)
        if not self.needs_ledger(admit):
            return Admitted()
        waited = min(waited, time.monotonic() - self._since)
        if admit.patient and isinstance(error, LedgerUnreachable) and waited < RESTART_SECONDS:
            return Wait(0.1, str(error))
        return Rejected(Refusal(admit.run.id, "ledger-unreachable", f"the run's ceiling cannot be checked: {error}"))
