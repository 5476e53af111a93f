"""From sending the span that trips a rule to the verified `run.killed` webhook, idle and under load.

The clock starts before the request is sent, so it includes all of the time that the span takes to be accepted.
"""

import argparse
import random
import threading
import time
from contextlib import nullcontext
from functools import partial

from benchmarks import span_load as load
from tests.support.receiver import SECRET, Receiver
from tests.support.waiting import eventually


class Arrivals(list):
    """Stands in for the receiver's list of events, and notes when each came."""

    def __init__(self):
        self.at = {}

    def append(self, event):
        self.at[event["data"]["run_id"]] = time.perf_counter()


def latencies(collector, arrivals, rng, kills):
    seconds = []
    for _ in range(kills):
        spans = list(load.run_spans(rng, 20, ended=False, looping=True))
        run_id, [body] = spans[0].trace_id.hex(), load.requests_of(spans[4:])
        load.send(collector.port, load.requests_of(spans[:4]))
        time.sleep(rng.uniform(0, 0.05))
        began = time.perf_counter()
        load.send(collector.port, [body])
        seconds.append(eventually(partial(arrivals.at.get, run_id)) - began)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--spans", type=int, default=100_000, help="sent first, to find the top rate")
    args = parser.parse_args()

    shares, rng = load.shares_of(args.spans), random.Random(1)
    with Receiver() as receiver, load.warm_collector(receiver.config, env={"ONCALL_SECRET": SECRET}) as collector:
        receiver.events = arrivals = Arrivals()
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        top = args.spans / load.send_all(partial(load.send, collector.port), shares)[0]
        print(f"{'load':18}{'spans/s':>9}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}")
        for number, (name, rate) in enumerate({"none": 0, "half the top rate": top / 2, "the top rate": None}.items()):
            other = nullcontext([]) if rate == 0 else load.background_load(collector.port, shares, rate, number << 20)
            with other as sent:
                began = time.perf_counter()
                seconds = latencies(collector, arrivals, rng, args.kills)
                reached = len(sent) * load.BATCH_SPANS / (time.perf_counter() - began)
            figures = "".join(f"{1000 * load.rank(seconds, share):8.0f}" for share in (0.5, 0.99, 1))
            print(f"{name:18}{reached:9,.0f}{figures}", flush=True)


if __name__ == "__main__":
    main()
