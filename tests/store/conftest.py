import time

import pytest

from tailstop.config.file import ConfigFile
from tailstop.ledger import open_ledger
from tailstop_collector.ingest import open_ingest
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.store import Store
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
        self.ingest.close()
        self.ledger.close()
        self.store.close()

    def submit(self, *runs, live=True):
        return self.ingest.submit(decode(body_of(*runs), "application/json"), live)

    def send(self, *runs, live=True):
        self.submit(*runs, live=live).result()

    def tick(self, seconds_ahead=0):
        self.ingest.tick(time.time_ns() + int(seconds_ahead * 10**9))

    def run(self, run_id):
        self.ingest.sync_ledger()
        return self.store.run(run_id)

    def rows(self, sql, **params):
        return [tuple(row.values()) for row in self.store.query(sql, params).to_pylist()]

    def open(self):
        config_file = ConfigFile(self.home / "tailstop.yaml")
        self.store = Store(self.home)
        self.ledger = open_ledger(config_file, collector=True)
        self.ingest = open_ingest(self.store, self.ledger, config_file)


@pytest.fixture
def pipeline(home, new_store, monkeypatch):
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    opened = Pipeline(home)
    yield opened
    opened.close()
