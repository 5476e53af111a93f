"""Fills one store, and shows what its size does to ingest, to questions asked meanwhile, and to memory."""

import argparse
import random
import statistics
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

from benchmarks import span_load as load
from tests.support.collector import Collector

POOL_SPANS = 50_000
TURNS = 4
# Steps and cost as /api/v1/tail gives them, and the costliest runs, with no help from the table `runs`.
PER_RUN = """SELECT run_id, count(*) FILTER (kind = 'step' AND counted) AS steps, count(*) AS spans,
    count(*) FILTER (kind = 'tool' AND counted) AS tool_calls, (max(end_ns) - min(start_ns)) / 1e9 AS seconds,
    sum(cost_nanos) FILTER (counted) / 1e9 AS cost_usd FROM spans GROUP BY run_id"""
TAIL_OF_SPANS = f"""SELECT count(*), sum(spans), quantile_disc(steps, [0.5, 0.95, 0.99, 1]), var_samp(cost_usd),
    quantile_disc(cost_usd, [0.5, 0.95, 0.99, 1]), quantile_disc(seconds, [0.5, 0.95, 0.99, 1]) FROM ({PER_RUN})"""
PAGE_OF_SPANS = f"{PER_RUN} ORDER BY cost_usd DESC LIMIT 100"


def milliseconds(ask, times=15):
    each = []
    for _ in range(times):
        began = time.perf_counter()
        ask()
        each.append(1000 * (time.perf_counter() - began))
        time.sleep(0.1)
    return statistics.median(each)


def send_pool(collector, shares):
    """The seconds that it takes, as runs that the store has not seen."""
    stamp = random.getrandbits(56)
    return load.send_all(partial(load.send, collector.port), [load.restamped(share, stamp) for share in shares])[0]


def rates(full, shares, pool):
    """Spans a second into an empty store and into the full one. They take turns, since a machine's speed drifts."""
    with load.warm_collector() as empty:
        turns = [[send_pool(collector, shares) for collector in (empty, full)] for _ in range(TURNS + 1)]
    return [pool * TURNS / sum(seconds) for seconds in zip(*turns[1:], strict=True)]


def leave_unfinished(collector, runs):
    rng = random.Random(3)
    spans = chain.from_iterable(load.run_spans(rng, 3, ended=False) for _ in range(runs))
    load.send(collector.port, load.requests_of(spans))


def one_run(collector, steps):
    spans = list(load.run_spans(random.Random(steps), steps))
    load.send(collector.port, load.requests_of(spans))
    run_id = spans[0].trace_id.hex()
    return lambda: (collector.get(f"runs/{run_id}"), collector.get(f"runs/{run_id}/steps", limit=100))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=10_000_000, help="about 250 bytes of disk each")
    parser.add_argument("--unfinished", type=int, default=100_000, help="runs")
    parser.add_argument("--long-run", type=int, default=50_000, help="spans")
    parser.add_argument("--home", type=Path, help="keeps the store, so that a later run need not fill it again")
    args = parser.parse_args()

    def show(name, value):
        print(f"{name:58}{value}", flush=True)

    pool = min(POOL_SPANS, args.spans // 10)
    shares = load.shares_of(pool)
    with tempfile.TemporaryDirectory() as scratch, Collector(args.home or Path(scratch)) as collector:
        for _ in range(collector.get("tail")["spans"], args.spans, pool):
            send_pool(collector, shares)
        empty, full = rates(collector, shares, pool)
        show("spans a second, empty store", f"{empty:,.0f}")
        show("spans a second, full store", f"{full:,.0f} ({full / empty:.0%})")
        leave_unfinished(collector, args.unfinished)
        small, long = one_run(collector, 50), one_run(collector, args.long_run // 2)
        show("opening a run of 101 spans", f"{milliseconds(small):.0f} ms")
        show(f"opening a run of {args.long_run + 1:,} spans", f"{milliseconds(long):.0f} ms")
        with load.background_load(collector.port, shares, first_round=random.getrandbits(56)):
            tail = milliseconds(lambda: collector.get("tail"))
            page = milliseconds(lambda: collector.get("runs", order="-cost_usd", limit=100))
            peak = load.peak_megabytes(collector)
            slow_tail = milliseconds(lambda: collector.post("sql", sql=TAIL_OF_SPANS), 3)
            slow_page = milliseconds(lambda: collector.post("sql", sql=PAGE_OF_SPANS), 3)
        show("tail figures during ingest", f"{tail:.0f} ms ({slow_tail / tail:.1f}x faster than from the spans)")
        show("a page of runs during ingest", f"{page:.0f} ms ({slow_page / page:.1f}x faster than from the spans)")
        running, stored = collector.get("runs", status="running", limit=0)["total"], collector.get("tail")["spans"]
        show(f"peak memory, {stored:,} spans, {running:,} unfinished runs", f"{peak:.0f} MB")
        size = sum(file.stat().st_size for file in collector.home.rglob("*") if file.is_file())
        show("disk", f"{size / stored:.0f} bytes a span")
        collector.kill()
        show("restart after kill -9", f"{milliseconds(collector.start, 1) / 1000:.1f} s")
        run_id = collector.get("runs", limit=1)["runs"][0]["id"]
        show("deleting a run", f"{milliseconds(lambda: delete(collector, run_id), 1) / 1000:.1f} s")


def delete(collector, run_id):
    response = collector.request("POST", "/api/v1/delete", json={"runs": [run_id]}, timeout=600)
    assert response.status == 200, response.data


if __name__ == "__main__":
    main()
