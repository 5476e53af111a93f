"""The collector's CPU for a span as the unfinished runs grow, with spans going round them as from live agents."""

import argparse
import random
from itertools import islice

from benchmarks import span_load as load

FILL_SPANS = 20  # of each run at a time, between the measurements
MEASURED_ROUNDS = 6  # of one span for each run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--spans", type=int, nargs="+", default=[100_000, 300_000], help="held at each measurement")
    args = parser.parse_args()

    rng, held = random.Random(0), 0
    steps = max(args.spans) // args.runs + MEASURED_ROUNDS * len(args.spans) + FILL_SPANS
    runs = [load.run_spans(rng, steps, ended=False) for _ in range(args.runs)]
    print(f"{'spans held':>12}{'CPU µs a span':>15}{'peak MB':>9}")
    with load.warm_collector() as collector:

        def send(each):
            load.send(collector.port, load.requests_of(span for run in runs for span in islice(run, each)))
            return each * args.runs

        for wanted in args.spans:
            while held < wanted:
                held += send(FILL_SPANS)
            cpu = load.cpu_seconds(collector)
            sent = sum(send(1) for _ in range(MEASURED_ROUNDS))
            micros = 1e6 * (load.cpu_seconds(collector) - cpu) / sent
            print(f"{held:12,}{micros:15.0f}{load.peak_megabytes(collector):9.0f}", flush=True)
            held += sent


if __name__ == "__main__":
    main()
