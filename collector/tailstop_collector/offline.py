"""Reading a home's runs while no collector runs on it."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from tailstop.config.file import ConfigFile
from tailstop.core.problems import Problem, ProblemChange, ProblemStatus
from tailstop.export import deliver_spooled
from tailstop.home import home
from tailstop.ledger import open_ledger
from tailstop_collector.analytics import problems
from tailstop_collector.analytics.selection import Selection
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


def list_problems(filters: dict[str, Any], state: ProblemStatus | None, limit: int) -> problems.Problems:
    """`filters` are named as the API's parameters are."""
    named = {"condition" if name == "where" else name: value for name, value in filters.items()}
    with current_store() as store, closing(open_ledger(ConfigFile())) as ledger:
        return problems.problems(store, ledger, *Selection(**named).where(), state=state, limit=limit)


def change_problem(problem_id: str, change: ProblemChange) -> Problem:
    with current_store() as store, closing(open_ledger(ConfigFile())) as ledger:
        return problems.change(store, ledger, problem_id, change)
