"""Reading a home's runs while no collector runs on it."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tailstop.config.file import ConfigFile
from tailstop.export import deliver_spooled
from tailstop.home import home
from tailstop.ledger import open_ledger
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.ingest.upgrade import Upgrade
from tailstop_collector.ingest.write_queue import wait_until_stored
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.store import Store, open_store


@contextmanager
def current_store() -> Iterator[Store]:
    """The store, with the spans that agents left on disk and the ledger's kills. It publishes no configuration."""
    config_file = ConfigFile()
    with closing(open_store(home())) as store, closing(open_ledger(config_file, collector=True)) as ledger:
        with (
            closing(RunWriter(store, ledger, config_file)) as writer,
            closing(Ingest(writer.queue, config_file)) as ingest,
        ):
            Upgrade(store, writer).work(math.inf)
            deliver_spooled(lambda body: wait_until_stored(ingest.submit(decode(body))))
            writer.sync_ledger()
        yield store
