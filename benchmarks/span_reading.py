"""CPU time and memory of the stages between a request's bytes and a run's events, without the store."""

import argparse
import gc
import random
import time
import tracemalloc
from collections import defaultdict

from rich.console import Console
from rich.table import Table

from tailstop.core.config import Config
from tailstop.core.prices import Prices
from tailstop_collector.normalize.reading import read
from tailstop_collector.otlp.decoding import JSON, PROTOBUF, decode
from tailstop_collector.runs.assemble import Assembly
from tests.collector.normalize.building import agent, as_json, as_protobuf, chat, new_trace, tool

BATCH = 512
CONFIG, PRICES = Config(), Prices()
REPLY = '[{"role": "assistant", "parts": [{"type": "tool_call", "name": "search", "arguments": {"query": "%s"}}]}]'


def run_of(steps, chance, workers=1):
    """In the order of export, with as many calls in flight as there are workers."""
    root = agent(new_trace(), -workers, steps)
    spans = []
    for step in range(steps):
        query, start = chance.randbytes(8).hex(), step - chance.random() * (workers - 1)
        said = {"gen_ai.output.messages": REPLY % query}
        spans.append(chat(root["traceId"], start, step + 0.4, (900 + step, 50), said, parent=root))
        arguments, result = f'{{"query": "{query}"}}', chance.randbytes(100).hex()
        spans.append(tool(root["traceId"], step + 0.5, step + 0.9, "search", arguments, result, parent=root))
    return [*spans, root]


def batched(items, size=BATCH):
    return [items[first : first + size] for first in range(0, len(items), size)]


def micros(work, items, spans):
    """The least of five tries, for each span."""
    tries = []
    for _ in range(5):
        began = time.thread_time()
        for item in items:
            work(item)
        tries.append(time.thread_time() - began)
    return f"{min(tries) / spans * 1e6:.1f} µs"


def records_of(bodies, content_type=PROTOBUF):
    return [record for body in bodies for record in read(decode(body, content_type), CONFIG, PRICES)[0]]


def assemble(batches):
    assembly = Assembly()
    for batch in batches:
        assembly.add(batch)
        assembly.summary()
    return assembly


def by_run(records):
    runs = defaultdict(list)
    for record in records:
        runs[record.run_id].append(record)
    return [[records] for records in runs.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=10_000)
    parser.add_argument("--long-run", type=int, default=50_000, help="spans")
    options, chance = parser.parse_args(), random.Random(1)
    spans = [span for _ in range(options.spans // 19) for span in run_of(9, chance)]
    count, bodies = len(spans), [as_protobuf(batch) for batch in batched(spans)]
    singles, texts = [as_protobuf([span]) for span in spans[:500]], [as_json(batch) for batch in batched(spans)]
    batches, records = [decode(body) for body in bodies], records_of(bodies)
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)  # as in the collector

    table = Table("stage", "for each span")
    table.add_row("decode protobuf", micros(decode, bodies, count))
    table.add_row("decode JSON", micros(lambda body: decode(body, JSON), texts, count))
    table.add_row("read, price, fingerprint, scrub", micros(lambda batch: read(batch, CONFIG, PRICES), batches, count))
    table.add_row("assemble", micros(assemble, by_run(records), count))
    table.add_row("decode and read, one span a request", micros(lambda body: records_of([body]), singles, len(singles)))
    for workers in (1, 50):
        long = records_of(map(as_json, batched(run_of(options.long_run // 2, chance, workers))), JSON)
        table.add_row(
            f"assemble {len(long):,} spans, {workers} in flight", micros(assemble, [batched(long)], len(long))
        )
    tracemalloc.start()
    held = [assemble(run) for run in by_run(records_of(bodies))]
    table.add_row(f"memory of {len(held):,} runs of 19 spans", f"{tracemalloc.get_traced_memory()[0] // count} bytes")
    Console().print(table)


if __name__ == "__main__":
    main()
