"""How soon `spend` and `explain` answer beside the tail, on both stores.

    python -m benchmarks.explain_speed [--spans 10000000]

The store holds the rows of the demo's two days of runs, copied under new ids until they stand for `--spans`. No
question here reads spans, so those are not copied. The questions take turns, so that a busy machine slows all alike.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tailstop_cli.demo.history import history
from tailstop_collector.analytics.explain import explain
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.spend import spend
from tailstop_collector.analytics.tail import tail
from tailstop_collector.otlp.decoding import decode
from tests.support.clickhouse import ClickHouse
from tests.support.pipeline import Pipeline

COPIES_AT_ONCE = 200  # to stay within the store's memory
DUCKDB_COPIES = """INSERT INTO runs SELECT runs.* REPLACE (id || '-' || n AS id, (hash(id, n) >> 1)::BIGINT AS id_key)
    FROM range({first}, {end}) AS numbers(n), (FROM runs WHERE NOT contains(id, '-')) AS runs"""
CLICKHOUSE_COPIES = """INSERT INTO run_rows SELECT * EXCEPT (number)
    REPLACE (concat(id, '-', toString(number)) AS id, toInt64(bitShiftRight(cityHash64(id, number), 1)) AS id_key)
    FROM (SELECT * FROM run_rows FINAL) AS originals CROSS JOIN numbers(1, {copies} - 1) AS numbered
    SETTINGS prefer_column_name_to_alias = 1"""


def measure(name, store, repeats):
    questions = {
        "tail": lambda: tail(store, Selection(since="48h")),
        "spend": lambda: spend(store, *Selection(since="48h").where()),
        "explain": lambda: explain(store, Selection(since="24h")),  # it reads the day before too
    }
    seconds = {question: [] for question in questions}
    for _ in range(repeats + 1):
        for question, ask in questions.items():
            began = time.perf_counter()
            ask()
            seconds[question].append(time.perf_counter() - began)
    medians = {question: statistics.median(times[1:]) for question, times in seconds.items()}
    whole = questions["tail"]()
    print(f"{name}: {whole.runs:,} runs of {whole.spans:,} spans")
    for question, median in medians.items():
        print(f"  {question:<8}{median * 1000:6.0f} ms  {median / medians['tail']:.1f} times the tail", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--spans", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ClickHouse(folder) as server:
        for name, address in {"DuckDB": "", "ClickHouse": server.new_database()}.items():
            (home := Path(folder, name)).mkdir()
            os.environ.update(TAILSTOP_HOME=str(home), TAILSTOP_STORE=address)
            with closing(Pipeline(home)) as pipeline:
                pipeline.ingest.submit(decode(history())).result()
                store = pipeline.store
                copies = -(-options.spans // tail(store, Selection()).spans)
                if address:
                    server.execute(CLICKHOUSE_COPIES.format(copies=copies), address)
                    server.execute("OPTIMIZE TABLE run_rows FINAL", address)
                else:
                    for first in range(1, copies, COPIES_AT_ONCE):
                        end = min(first + COPIES_AT_ONCE, copies)
                        with store.database.transaction():
                            store.database.execute(DUCKDB_COPIES.format(first=first, end=end))
                measure(name, store, options.repeats)


if __name__ == "__main__":
    main()
