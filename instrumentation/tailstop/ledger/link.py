"""The way from a guard to its ledger: how long an operation waits, and when an outage begins and ends.

An operation that can do without the ledger waits under a second for it. If it gets no answer, an outage begins, and
from then on such operations do not wait at all: `Outage` answers them, and what they would have written waits in the
`Backlog`. The background thread sends that, and ends the outage once the ledger answers quickly again. A call under a
ceiling cannot do without the ledger, so it always asks, after the backlog, and is refused if that takes too long.
"""

import os
import time
from contextlib import suppress
from typing import Any

from tailstop.config.file import ConfigFile
from tailstop.deadline import Deadline
from tailstop.errors import TailstopError, report_own_fault
from tailstop.home import with_own_token
from tailstop.ledger import remote
from tailstop.ledger.backlog import PROBE, Backlog
from tailstop.ledger.calls import Admit
from tailstop.ledger.engine import Engine
from tailstop.ledger.errors import UNAVAILABLE, LedgerUnreachable, OperationFailed, WouldBlock
from tailstop.ledger.maintenance import ForGuards
from tailstop.ledger.outage import Outage
from tailstop.ledger.records import RunStatus
from tailstop.ledger.transaction import Operation

PATIENCE_SECONDS = 0.9  # of an operation that can do without the ledger
FIRST_CONTACT_FACTOR = 3  # a home that has never heard from its ledger cannot know which calls have a ceiling
TIMEOUT_SECONDS = 10.0  # of one that cannot
UPKEEP_SECONDS = 60  # between tries of the records that were set aside


class Link:
    def __init__(self, backend: Engine | remote.Remote, config_file: ConfigFile | None) -> None:
        self.backend = backend
        self.outage = Outage(backend.address, config_file)
        address = with_own_token(backend.address) if isinstance(backend, remote.Remote) else backend.address
        self.backlog = Backlog(address, remote.OwnLimits(config_file).encoded)
        self._remembered, self._patience_seconds = self.outage.remembered, _patience_seconds()
        self.backlogs = [self.backlog]
        self._upkeep_at = 0.0

    def adopt_backlog(self, url: str) -> None:
        """For a collector: ended processes on its home may have known this ledger by its `url`."""
        self.backlogs.append(Backlog(url, bytes))

    def try_first_contact(self) -> None:
        """Raises what no waiting mends, such as a wrong password or a newer format."""
        try:
            with Deadline(self._patience()):
                self._learn_config()
        except LedgerUnreachable as error:
            self.outage.failed(error)

    def apply(self, operation: Operation[Any], wait: bool, needed: bool) -> Any:
        """`needed`: the caller cannot do without the ledger's answer."""
        outage, backlog = self.outage, self.backlog
        if outage.is_on and not needed:
            raise LedgerUnreachable("the ledger did not answer a moment ago")
        try:
            with Deadline(TIMEOUT_SECONDS if needed else self._patience()):
                if backlog.waiting or backlog.has_orphans:
                    if not wait:
                        raise WouldBlock
                    backlog.send(self._replay)
                result = self.backend.apply(operation, wait=wait)
        except UNAVAILABLE as error:
            self.outage.failed(error)
            raise
        except (TailstopError, WouldBlock):
            raise
        except Exception as error:
            if isinstance(operation, Admit):  # the guard tries again with a plainer one
                raise
            report_own_fault("using its ledger")
            raise OperationFailed("Tailstop failed while using its ledger; its log has the cause") from error
        outage.answered()
        return result

    def _patience(self) -> float:
        is_stranger = self._remembered.config is None and not self.outage.has_answered and not self.backend.local
        return self._patience_seconds * (FIRST_CONTACT_FACTOR if is_stranger else 1)

    def _learn_config(self) -> None:
        if settings := self.backend.apply(ForGuards(self._remembered.digest)):
            self._remembered.keep_settings(settings)
        self.outage.answered()

    def _replay(self, operation: Operation[Any], limits: bytes | None) -> None:
        answer = self.backend.apply(operation, limits)
        self.outage.answered()
        if isinstance(answer, RunStatus) and answer.refusal:
            self._remembered.note(answer.refusal.run_id, answer.refusal)

    def send_all(self) -> None:
        for backlog in self.backlogs:
            backlog.look_for_orphans()
            if backlog.waiting or backlog.has_orphans:
                backlog.send(self._replay)
        if time.monotonic() >= self._upkeep_at:
            self._upkeep_at = time.monotonic() + UPKEEP_SECONDS
            for backlog in self.backlogs:
                backlog.retry_set_aside(self._replay)
            self._remembered.drop_oldest_kills()

    def try_backlog(self) -> None:
        with suppress(*UNAVAILABLE):
            self.backlog.send(self._replay)

    def keep_up(self) -> None:
        """For the background thread. A slow ledger gets the records and gives its limits, but the outage goes on."""
        if not self.outage.is_on:
            self.send_all()
            return
        self._learn_config()
        self.send_all()
        with Deadline(self._patience_seconds / 2):
            self.backend.apply(PROBE)
        self.outage.end()


def _patience_seconds() -> float:
    text = os.environ.get("TAILSTOP_PATIENCE_SECONDS", "").strip() or str(PATIENCE_SECONDS)
    with suppress(ValueError):
        if 0 < float(text) <= TIMEOUT_SECONDS:
            return float(text)
    raise TailstopError(f"TAILSTOP_PATIENCE_SECONDS must be above 0 and at most {TIMEOUT_SECONDS:.0f}, not {text!r}")
