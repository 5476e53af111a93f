"""The collector's parts, and the few things that they do by the clock."""

import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.verdicts import Baselines
from tailstop.errors import TailstopError, log
from tailstop.export import deliver_spooled
from tailstop.guard import snapshots
from tailstop.home import Address, home
from tailstop.ledger import Publish, Tick, open_ledger
from tailstop_collector.analytics import baselines, window_rules
from tailstop_collector.analytics.usual import UsualRuns
from tailstop_collector.control import Control
from tailstop_collector.ingest.erase import Eraser
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.ingest.upgrade import Upgrade
from tailstop_collector.ingest.upkeep import Upkeep
from tailstop_collector.ingest.write_queue import wait_until_stored
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.store import Overloaded, open_store
from tailstop_collector.store.waiting import within
from tailstop_collector.transcript.outline import Outlines

# Baselines are redone this many times their own cost apart, so a small store's are fresh and a large one's cheap.
BASELINE_REST = 50
BASELINE_SECONDS = 2  # that a new configuration waits for its baselines, before it is published without them
SILENT_SECONDS = 15  # after which a check that has not ended counts as failed
UPGRADE_AT_START_SECONDS = 5  # a larger store is upgraded while the collector serves


class Check:
    """The last result of something that is tried each second, so that `/healthz` itself waits for nothing."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.note(None)

    def note(self, fault: str | None) -> None:
        self._fault, self._at = fault, time.monotonic()

    def trouble(self) -> str | None:
        silent = time.monotonic() - self._at > SILENT_SECONDS
        return self._fault or (f"{self._subject} has not answered for {SILENT_SECONDS} s" if silent else None)


class Collector:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.config_file = ConfigFile()
        self.store = open_store(home())
        self.ledger = open_ledger(self.config_file, collector=True)
        self.ledger.link.adopt_backlog(address.url)
        self.writer = RunWriter(self.store, self.ledger, self.config_file)
        self.ingest = Ingest(self.writer.queue, self.config_file)
        self.control = Control(self.ledger, self.store, self.writer, self.take_spooled)
        self.eraser = Eraser(self.store, self.ledger, self.writer, self._erase_snapshots)
        self.usual_runs = UsualRuns(self.store)
        self.outlines = Outlines(self.store)
        self._upkeep = Upkeep(self.store, self.writer, self.eraser, self.config_file)
        self._starting = [url for url in (address.gateway_url, address.dashboard_url) if url]
        self._closing = threading.Event()
        self._publishing = threading.Lock()
        self._spooling = threading.Lock()
        self._published: tuple[Config, Baselines] | None = None
        self._baselines_due = 0.0
        self._baselines: Baselines = {}
        self._ledger_check, self._disk_check = Check("the ledger"), Check("the home's disk")
        self._refresh_baselines()
        self.publish()
        upgrade = Upgrade(self.store, self.writer)
        upgrade.work(UPGRADE_AT_START_SECONDS)
        chores = [
            (0.5, lambda: upgrade.work(1)),
            (0.25, self.publish),
            (0.25, self._tick_baselines),
            (1, self._check_disk),
            (1, self._tick_ledger),
            (1, self._tick_upkeep),
            (1, self.take_spooled),
            (2, self._tick_window_rules),
        ]
        self._threads = [threading.Thread(target=self._repeat, args=chore, daemon=True) for chore in chores]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join(SILENT_SECONDS)
        self.writer.close()
        self.ingest.close()
        self.ledger.close()
        self.store.close()

    def trouble(self, *, spans: bool = True, calls: bool = True) -> str | None:
        self._starting = [url for url in self._starting if not _listens(url)]
        if self._starting:
            return f"still starting: {', '.join(self._starting)}"
        if calls and (trouble := self._ledger_check.trouble()):
            return trouble
        return (self._disk_check.trouble() or self.writer.queue.trouble()) if spans else None

    def publish(self) -> None:
        """Hands the configuration and the baselines to ingest and, through the ledger, to every guard."""
        with self._publishing:
            config = self.config_file.current()
            if self._published and self._published[0] is not config:
                within(BASELINE_SECONDS, self._refresh_baselines, otherwise=None)
            found = self._baselines
            if not self._published or self._published[0] is not config or self._published[1] != found:
                self.writer.baselines = found
                dashboard_url = config.dashboard_url or self.address.dashboard_url
                self.ledger.do(Publish(config, found, dashboard_url, str(self.config_file.path)))
                self._published = config, found

    def take_spooled(self) -> None:
        """Stores the spans that this machine's agents left on disk."""
        if not self._spooling.acquire(timeout=SILENT_SECONDS):
            raise Overloaded("spans that agents left on disk are still being stored")
        try:
            deliver_spooled(lambda body: wait_until_stored(self.ingest.submit(decode(body))), self.address.url)
        finally:
            self._spooling.release()

    def snapshot_files(self, ids: list[str]) -> list[Path]:
        """Where guards on this machine would have saved these runs' snapshots."""
        folders = dict.fromkeys([snapshots.folder(self.config_file.current().snapshots), snapshots.folder(None)])
        local = [folder for folder in folders if not folder.startswith(snapshots.S3) and Path(folder).is_dir()]
        return [Path(snapshots.location(folder, id)) for folder in local for id in ids]

    def _erase_snapshots(self, ids: list[str]) -> None:
        for path in self.snapshot_files(ids):
            path.unlink(missing_ok=True)

    def _tick_baselines(self) -> None:
        if time.monotonic() >= self._baselines_due:
            self._refresh_baselines()

    def _refresh_baselines(self) -> None:
        config, began = self.config_file.current(), time.monotonic()
        found = baselines.compute(self.store, config)
        if config is self.config_file.current():
            self._baselines = found
            self._baselines_due = began + max(1, BASELINE_REST * (time.monotonic() - began))

    def _check_disk(self) -> None:
        try:
            self.store.check_room()
        except (Overloaded, OSError) as error:
            self._disk_check.note("the home is full or gone; see the collector's log")
            raise TailstopError(str(error)) from error
        self._disk_check.note(None)

    def _tick_ledger(self) -> None:
        try:
            self.ledger.do(Tick())
        except Exception:
            self._ledger_check.note("the ledger has failed; see the collector's log")
            raise
        self._ledger_check.note(None)
        self.ledger.deliver()

    def _tick_upkeep(self) -> None:
        self._upkeep.tick(time.time_ns())

    def _tick_window_rules(self) -> None:
        window_rules.tick(self.store, self.ledger, self.config_file.current(), time.time_ns())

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
