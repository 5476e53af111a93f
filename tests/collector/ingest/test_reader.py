"""The second process that reads requests under load."""

import psutil
import pytest
from msgspec import structs

from tailstop.core.config import Config
from tailstop.core.prices import Price
from tailstop_collector.ingest import reader
from tailstop_collector.ingest.reader import RequestReader
from tailstop_collector.otlp.decoding import JSON, decode
from tests.support.agent_spans import MODEL, body_of, run_spans
from tests.support.waiting import eventually


@pytest.fixture
def helper(monkeypatch):
    monkeypatch.setattr(reader, "START_AT_BYTES", 1)
    started = reader.DecodeProcess()
    yield started
    started.close()


def test_it_reads_as_the_collector_does_and_its_death_costs_nothing(helper):
    spans = [*run_spans("a", 50, **{"tailstop.label.team": "blue"}), {"traceId": "", "spanId": ""}]
    config, body = Config(prices=[Price(model=MODEL, same_as="gpt-4.1-mini")]), body_of(spans)
    others = set(psutil.Process().children())

    there = eventually(lambda: helper.read(config, body, JSON, "traces"), seconds=90)
    here = RequestReader(config).read(decode(body, JSON))
    assert structs.astuple(there) == structs.astuple(here)
    assert (len(there.records), there.rejected) == (101, 1)
    assert helper.read(config, body[:-5], JSON, "traces") is None  # left to the collector, which names the fault

    [process] = set(psutil.Process().children()) - others
    process.kill()
    assert helper.read(config, body, JSON, "traces") is None
