import time

import pytest

from tailstop.config.file import ConfigFile
from tailstop.ledger import open_ledger
from tailstop_collector.control import Control
from tailstop_collector.ingest.erase import Eraser
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.ingest.upkeep import Upkeep
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.store import open_store
from tests.support.agent_spans import body_of


class Pipeline:
    """A collector's store, ledger and ingest, in this process and with no clock of its own."""

    def __init__(self, home, config=""):
        self.home = home
        self.configure(config)
        self.open()

    def configure(self, text):
        (self.home / "tailstop.yaml").write_text(text)

    def restart(self, config=None):
        self.close()
        if config is not None:
            self.configure(config)
        self.open()

    def close(self):
        self.writer.close()
        self.ingest.close()
        self.ledger.close()
        self.store.close()

    def submit(self, *runs, live=True):
        return self.ingest.submit(decode(body_of(*runs), "application/json"), live)

    def send(self, *runs, live=True):
        self.submit(*runs, live=live).result()

    def tick(self, seconds_ahead=0):
        self.upkeep.tick(time.time_ns() + int(seconds_ahead * 10**9))

    def run(self, run_id):
        self.writer.sync_ledger()
        return self.store.run(run_id)

    def rows(self, sql, **params):
        return [tuple(row.values()) for row in self.store.query(sql, params).to_pylist()]

    def open(self):
        config_file = ConfigFile(self.home / "tailstop.yaml")
        self.store = open_store(self.home)
        self.ledger = open_ledger(config_file, collector=True)
        self.writer = RunWriter(self.store, self.ledger, config_file)
        self.ingest = Ingest(self.writer.queue, config_file)
        self.control = Control(self.ledger, self.store, self.writer, take_spooled=lambda: None)
        self.eraser = Eraser(self.store, self.ledger, self.writer, erase_snapshots=lambda ids: None)
        self.upkeep = Upkeep(self.store, self.writer, self.eraser, config_file)


@pytest.fixture
def pipeline(home, new_store, monkeypatch):
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    opened = Pipeline(home)
    yield opened
    opened.close()
