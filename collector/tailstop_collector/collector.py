"""The collector's parts, and the few things that they do by the clock."""

import socket
import threading
import time
from collections.abc import Callable
from urllib.parse import urlsplit

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.meter import Baselines
from tailstop.errors import TailstopError, log
from tailstop.export import deliver_spooled
from tailstop.home import Address, home
from tailstop.ledger import LedgerUnreachable, Publish, Tick, open_ledger
from tailstop_collector.analytics import baselines, windows
from tailstop_collector.ingest import open_ingest
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.store import Store

# Baselines are redone this many times their own cost apart, so a small store's are fresh and a large one's cheap.
BASELINE_REST = 50


class Collector:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.config_file = ConfigFile()
        self.store = Store(home())
        self.ledger = open_ledger(self.config_file, collector=True)
        self.ingest = open_ingest(self.store, self.ledger, self.config_file)
        self._starting = [url for url in (address.gateway_url, address.dashboard_url) if url]
        self._closing = threading.Event()
        self._publishing = threading.Lock()
        self._spooling = threading.Lock()
        self._published: tuple[Config, Baselines] | None = None
        self._baselines_due = 0.0
        self._ledger_fault = ""
        self.publish()
        chores = [(0.25, self.publish), (1, self._tick_ledger), (1, self._tick_ingest), (1, self.take_spooled)]
        self._threads = [
            threading.Thread(target=self._repeat, args=chore, daemon=True) for chore in [*chores, (2, self._watch)]
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()
        self.ingest.close()
        self.ledger.close()
        self.store.close()

    def trouble(self) -> str | None:
        self._starting = [url for url in self._starting if not _listens(url)]
        if self._starting:
            return f"still starting: {', '.join(self._starting)}"
        if self._ledger_fault:
            return self._ledger_fault
        return None if self.ingest.healthy else "the store has failed; see the collector's log"

    def publish(self) -> None:
        """Hands the configuration and the baselines to ingest and, through the ledger, to every guard."""
        with self._publishing:
            config, began = self.config_file.current(), time.monotonic()
            if self._published and self._published[0] is config and began < self._baselines_due:
                return
            found = baselines.compute(self.store, config)
            self._baselines_due = began + max(1, BASELINE_REST * (time.monotonic() - began))
            if (config, found) != self._published:
                self.ingest.baselines = found
                dashboard_url = config.dashboard_url or self.address.dashboard_url
                self.ledger.do(Publish(config, found, dashboard_url, str(self.config_file.path)))
            self._published = config, found

    def take_spooled(self) -> None:
        """Stores the spans that this machine's agents left on disk."""
        with self._spooling:
            deliver_spooled(
                lambda body: self.ingest.submit(decode(body, "application/x-protobuf")).result(), self.address.url
            )

    def _tick_ledger(self) -> None:
        try:
            self.ledger.do(Tick())
        except LedgerUnreachable:
            if self.ledger.local:  # an outage of PostgreSQL must not take every collector out of service
                self._ledger_fault = "the ledger has failed; see the collector's log"
            raise
        self._ledger_fault = ""
        self.ledger.deliver()

    def _tick_ingest(self) -> None:
        self.ingest.tick(time.time_ns())

    def _watch(self) -> None:
        windows.tick(self.store, self.ledger, self.config_file.current(), time.time_ns())

    def _repeat(self, seconds: float, chore: Callable[[], None]) -> None:
        last_fault = ""
        while not self._closing.wait(seconds):
            try:
                chore()
                last_fault = ""
            except Exception as error:
                if str(error) != last_fault:  # an outage is logged once, not each second
                    log.error("%s", error, exc_info=not isinstance(error, TailstopError))
                last_fault = str(error)


def _listens(url: str) -> bool:
    parts = urlsplit(url)
    try:
        socket.create_connection((parts.hostname, parts.port or 80), timeout=0.2).close()
    except OSError:
        return False
    return True
