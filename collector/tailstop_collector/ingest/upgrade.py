"""Works out again, from their spans, the runs' rows that an earlier format wrote.

Each row says which format wrote it, so the work needs no record of its own. It goes on after a crash, and collectors
can share it. A run that gets a new span meanwhile is upgraded by that commit.
"""

import random
import time

from tailstop.errors import log
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.runs.state import FORMAT_VERSION
from tailstop_collector.store import Store

OUTDATED = f"format < {FORMAT_VERSION}"
SPANS_AT_ONCE = 5000  # new spans wait for so many
RECHECK_SECONDS = 60  # `tailstop move` can add such rows at any time


class Upgrade:
    def __init__(self, store: Store, writer: RunWriter) -> None:
        self._store, self._writer = store, writer
        self._portions: list[list[str]] = []
        self._check_due = 0.0

    def work(self, seconds: float) -> None:
        """Upgrades runs for about so long, or until none is left."""
        now = time.monotonic()
        if not self._portions and now >= self._check_due:
            self._portions, self._check_due = self._find(), now + RECHECK_SECONDS
        while self._portions and time.monotonic() < now + seconds:
            self._writer.upgrade(self._portions.pop())

    def _find(self) -> list[list[str]]:
        """The last is done first. Those are the running runs, whose time limits need their facts."""
        if not (count := self._store.count(OUTDATED)):
            return []
        log.info("working out the figures of format %d for %d stored runs", FORMAT_VERSION, count)
        ended, running = (
            [ids for ids, *_ in self._store.portions(f"{OUTDATED} AND status {test} 'running'", spans=SPANS_AT_ONCE)]
            for test in ("!=", "=")
        )
        random.shuffle(ended)  # so that collectors seldom take the same
        return ended + running
