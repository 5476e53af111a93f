import pytest

from tailstop.config.file import parse
from tailstop.core.prices import Prices
from tailstop_collector.normalize.reading import read
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.runs.assemble import Assembly
from tests.collector.normalize.building import JSON, as_json, signal_of
from tests.support.pipeline import Pipeline


class Receiver(Pipeline):
    def take(self, *items):
        self.ingest.submit(decode(as_json(items), JSON, signal_of(items))).result()

    def runs(self):
        return self.store.runs(order="started_at", limit=1000)


@pytest.fixture
def ingest(home):
    opened = Receiver(home)
    yield opened
    opened.close()


def read_all(*items, config=""):
    parsed = parse(config, "tailstop.yaml")
    return read(decode(as_json(items), JSON, signal_of(items)), parsed, Prices(parsed.prices))


def assembled(*items, config=""):
    """The items as one run."""
    assembly = Assembly()
    for item in items:
        assembly.add(read_all(item, config=config)[0])
    return assembly


def figures(*items, config=""):
    return assembled(*items, config=config).summary()
