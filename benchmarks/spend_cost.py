"""What working out the runs' parts adds to ingest's CPU time, and how soon `spend` answers beside the tail."""

import argparse
import gc
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

from benchmarks import span_load as load
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.spend import spend
from tailstop_collector.analytics.tail import tail
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.runs.spending import Spending
from tests.support.pipeline import Pipeline

SPANS_A_TURN = 2048


@contextmanager
def without_parts():
    with (
        patch("tailstop_collector.runs.assemble.billed_of", lambda record: None),
        patch("tailstop_collector.runs.state.add_spending", lambda *_: Spending([], [], [], [])),
        patch("tailstop.core.profile.Profile.add", lambda profile, event: None),
    ):
        yield


def cpu_seconds(pipeline, bodies):
    began = time.process_time()
    for body in bodies:
        pipeline.ingest.submit(decode(body)).result()
    return time.process_time() - began


def median_ms(ask):
    def once():
        began = time.perf_counter()
        ask()
        return time.perf_counter() - began

    return 1000 * statistics.median(once() for _ in range(7))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=200_000)
    parser.add_argument("--runs", type=int, default=500_000, help="rows for the questions, made by copying")
    options = parser.parse_args()
    [bodies] = load.shares_of(SPANS_A_TURN, connections=1)
    with ExitStack() as opened:
        pipelines = []
        for _ in range(2):
            os.environ["TAILSTOP_HOME"] = home = opened.enter_context(tempfile.TemporaryDirectory())
            pipelines.append(opened.enter_context(closing(Pipeline(Path(home)))))
        gc.freeze()  # as the collector does
        gc.set_threshold(50_000, 20, 100)
        seconds = [0.0, 0.0]
        for turn in range(-2, options.spans // SPANS_A_TURN):  # two turns warm it up
            requests = list(load.restamped(bodies, turn + 2))
            for side in (0, 1) if turn % 2 else (1, 0):  # the second finds the requests in the CPU's cache
                with without_parts() if side else nullcontext():
                    seconds[side] += cpu_seconds(pipelines[side], requests) * (turn >= 0)
        whole, bare = seconds
        print(f"ingest: {whole:.2f} s of CPU with the parts, {bare:.2f} s without: {whole / bare - 1:+.1%}")
        store = pipelines[0].store
        copies = options.runs // store.count()
        with store.database.transaction():
            store.database.execute(f"INSERT INTO runs SELECT runs.* FROM range(1, {copies}), runs")
        tail_ms, spend_ms = median_ms(lambda: tail(store, Selection())), median_ms(lambda: spend(store, "true", None))
        print(f"{store.count():,} runs: tail {tail_ms:.0f} ms, spend {spend_ms:.0f} ms")


if __name__ == "__main__":
    main()
