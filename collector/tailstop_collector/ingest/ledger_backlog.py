"""The writer's way to the ledger, which lets spans be stored while the ledger is away.

During an outage an operation is appended to a file, before the spans that caused it are committed, and gets a
provisional answer. When the ledger is back the file is replayed. Kills, alerts and failures are sent as they were. A
look-up or a charge is kept only as its runs' ids, and those runs are brought up to date from what they are by then.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tailstop.core.tokens import Forbidden
from tailstop.errors import TailstopError, log
from tailstop.ledger import Charge, CountFailures, GetRuns, Kill, Ledger, LedgerUnreachable, Notify, Own, Refusal

FILE = "ledger-backlog.jsonl"
REPLAY_BYTES = 32 << 10  # at a time, so that spans are stored in between

_decode = msgspec.json.Decoder(Kill | Notify | CountFailures | GetRuns).decode


class LedgerBacklog:
    """Only the writer thread may call `do` and `replay_some`."""

    def __init__(self, ledger: Ledger, folder: Path) -> None:
        self._ledger, self._path = ledger, folder / FILE
        self._replayed = 0  # bytes of the file
        self._away = False  # then nothing waits for another timeout, until a replay succeeds
        self.pending = self._path.exists()

    def do(self, operation: Any) -> Any:
        if not self._away:
            try:
                # A guard's way with `Own` takes a slow ledger for one that is away.
                return (self._ledger.backend.apply if isinstance(operation, Own) else self._ledger.do)(operation)
            except LedgerUnreachable as error:
                log.warning("%s; spans are still stored, and the ledger is told when it is back", error)
                self._away = True
            except Forbidden as error:  # other senders' spans are in the same commit, and must not fail for it
                log.warning("the ledger took no record of a run: %s", error)
                return _provisional(operation)
        return self._defer(operation)

    def replay_some(self, refresh: Callable[[list[str]], None]) -> None:
        """`refresh` is given the ids of the runs concerned. After a crash this starts over, which does no harm."""
        ids: dict[str, None] = {}
        with self._path.open("rb") as file:
            file.seek(self._replayed)
            lines = file.readlines(REPLAY_BYTES)
        for line in lines:
            ids |= dict.fromkeys(self._replay(line))
        self._away = False
        refresh(list(ids))
        self._replayed += sum(map(len, lines))
        if self._away:
            raise LedgerUnreachable("the ledger has gone away again")
        if self._replayed == self._path.stat().st_size:
            self._path.unlink()
            self._replayed, self.pending = 0, False

    def _replay(self, line: bytes) -> list[str]:
        try:
            operation = _decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):  # blank, or cut short before its spans were acknowledged
            return []
        if isinstance(operation, GetRuns):
            return list(operation.ids)
        try:
            self._ledger.do(operation)
        except LedgerUnreachable:
            raise
        except TailstopError as error:
            log.error("the ledger refused a record that had been held back: %s", error)
        return [operation.run_id] if isinstance(operation, Kill) else []

    def _defer(self, operation: Kill | Notify | CountFailures | GetRuns | Charge | Own) -> Any:
        if isinstance(operation, Own):
            self._defer(GetRuns([]))  # only a replay ends the outage
            return None
        if isinstance(operation, Charge):
            operation = GetRuns([total.run.id for total in operation.totals])
        try:
            with self._path.open("ab") as file:
                self.pending = True
                file.write(b"\n" + msgspec.json.encode(operation))  # the newline first ends a line that a crash cut
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self._away = False  # there may be nothing to replay, so the next operation tries the ledger itself
            raise
        return _provisional(operation)


def _provisional(operation: object) -> Any:
    if isinstance(operation, Kill):
        step = operation.step or 0
        return Refusal(operation.run_id, operation.rule, operation.reason, step, killed=True, enforced=False)
    return {} if isinstance(operation, GetRuns) else None
