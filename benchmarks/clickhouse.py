"""Ingest into ClickHouse, and the tail queries on a large store.

    python -m benchmarks.clickhouse [--spans 100000000] [--sent 100000]

It runs ClickHouse's own HTTP server (from chdb-core) on this machine. `--sent` spans go through a
collector, which gives the rate and the bytes a span. SQL then copies their runs under new ids and over one day,
without their text, until the store has `--spans`. Each question is timed through the collector's API.
"""

import argparse
import tempfile
import time
from functools import partial

import psutil

from benchmarks import span_load as load
from benchmarks.ingest_scale import milliseconds
from tests.support.clickhouse import ClickHouse

SPANS_AT_ONCE = 2_000_000
COPIES = """INSERT INTO {table} SELECT * EXCEPT number REPLACE ({changes})
    FROM (SELECT * FROM seed_{table} CROSS JOIN numbers({first}, {count}) AS copies)"""
EARLIER = "toInt64(cityHash64(number) % 86400)"  # seconds
TIMES = f"start_ns - {EARLIER} * 1000000000 AS start_ns, end_ns - {EARLIER} * 1000000000 AS end_ns"
CHANGES = {
    "span_rows": "{0} AS run_id, {0} AS trace_id, '' AS detail, '' AS record, ".format(
        "lower(hex(sipHash128(run_id, number)))"
    ),
    "run_rows": f"started_at - {EARLIER} AS started_at, updated_at - {EARLIER} AS updated_at, "
    + "{0} AS id, bitShiftRight(xxh3({0}), 1) AS id_key, ".format("lower(hex(sipHash128(id, number)))"),
}
QUESTIONS = {
    "tail figures, all runs": "tail",
    "tail figures, one task in the last hour": "tail?task=refund&since=1h",
    "tail figures for each task": "tasks",
    "the distribution of cost": "charts/distribution?of=cost_usd",
    "the trend of the percentiles": "charts/trend",
    "the 100 costliest runs": "runs?order=-cost_usd",
}


def show(name, value):
    print(f"{name:48}{value}", flush=True)


def server_cpu(server):
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


def ingest(collector, server, spans):
    shares = load.shares_of(spans, connections=8)
    before = load.cpu_seconds(collector), server_cpu(server)
    seconds, each = load.send_all(partial(load.send, collector.port), shares)
    show("spans a second, one collector", f"{spans / seconds:,.0f}")
    show("a request of 512 spans, p50", f"{1000 * load.rank(each, 0.5):.0f} ms")
    show("the collector's CPU for a span", f"{(load.cpu_seconds(collector) - before[0]) / spans * 1e6:.0f} µs")
    show("ClickHouse's CPU for a span", f"{(server_cpu(server) - before[1]) / spans * 1e6:.0f} µs")


def multiply(sql, spans):
    sent = int(sql("SELECT count() FROM spans"))
    for table in CHANGES:
        sql(f"OPTIMIZE TABLE {table} FINAL")
        sql(f"CREATE TABLE seed_{table} ENGINE = Memory AS SELECT * FROM {table}")
    size = int(sql("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND database = currentDatabase()"))
    show("disk, with text", f"{size / sent:.0f} bytes a span")
    copies, at_once = round(spans / sent) - 1, max(1, SPANS_AT_ONCE // sent)
    for first in range(0, copies, at_once):
        for table, changes in CHANGES.items():
            sql(COPIES.format(table=table, changes=changes + TIMES, first=first, count=min(at_once, copies - first)))
    while int(sql("SELECT count() FROM system.merges")):
        time.sleep(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spans", type=int, default=100_000_000)
    parser.add_argument("--sent", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ClickHouse(folder) as server:
        address = server.new_database()
        with load.warm_collector(env={"TAILSTOP_STORE": address}) as collector:
            ingest(collector, server, args.sent)
            run_id = collector.get("runs", order="-steps", limit=1)["runs"][0]["id"]
            collector.kill()
            multiply(partial(server.execute, address=address), args.spans)
            collector.start()
            tail = collector.get("tail")
            show("stored", f"{tail['spans']:,} spans in {tail['runs']:,} runs")
            for name, path in (QUESTIONS | {"one run": f"runs/{run_id}", "its steps": f"runs/{run_id}/steps"}).items():
                show(name, f"{milliseconds(partial(collector.get, path), 5):,.0f} ms")
            before = server_cpu(server)
            time.sleep(10)
            show("ClickHouse's CPU for an idle collector", f"{(server_cpu(server) - before) / 10:.2f} cores")
            shares = [list(load.restamped(share, 1)) for share in load.shares_of(args.sent, connections=8)]
            seconds, _ = load.send_all(partial(load.send, collector.port), shares)
            show("spans a second into the full store", f"{args.sent / seconds:,.0f}")


if __name__ == "__main__":
    main()
