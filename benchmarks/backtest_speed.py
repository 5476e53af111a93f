"""How long a backtest and a suggestion take, beside the ingest of the same steps, and what judging costs."""

import argparse
import random
import time
import timeit
from functools import partial

from msgspec import msgpack

from benchmarks import span_load as load
from tailstop.core import fingerprints
from tailstop.core.config import Config
from tailstop.core.events import Step, ToolCall
from tailstop.core.facts import Facts
from tailstop.core.meter import Meter

POOL_SPANS = 100_000  # built once, and sent again as other runs


def microseconds(work, times=1):
    return min(timeit.repeat(work, number=200, repeat=5, timer=time.process_time)) / 200 / times * 1e6


def core_costs():
    rng, judge, events = random.Random(0), Meter(Config().with_built_ins()), []
    for now in range(0, 60, 2):
        events.append(Step(now, now + 1, tokens=900, context_tokens=800, cost_nanos=10**6, tools_asked=1))
        events.append(
            ToolCall(now + 1, now + 2, tool="read", arguments=rng.getrandbits(60), result=rng.getrandbits(60))
        )

    def judge_run():
        facts = Facts()
        for event in events:
            judge.see(facts, event, "job", {})
        return facts

    facts, decode, text = judge_run(), msgpack.Decoder(Facts).decode, "A line of a result, with 12 words.\n" * 60
    yield "fold and judge an event", microseconds(judge_run, len(events))
    yield (
        f"save and load a run's facts ({len(msgpack.encode(facts))} B)",
        microseconds(lambda: decode(msgpack.encode(facts))),
    )
    yield "fingerprint 2 KB", microseconds(partial(fingerprints.of_result, text))
    yield "fingerprint 2 KB with a duration in it", microseconds(partial(fingerprints.of_result, f"{text}in 1.5s"))


def send_rounds(port, rounds, share):
    return load.send(port, (body for number in range(rounds) for body in load.restamped(share, number)))


def timed(work, *arguments):
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    spans = 2.1 * parser.parse_args().steps
    for name, cost in core_costs():
        print(f"{name:44}{cost:8.1f} µs")

    rounds = max(1, round(spans / POOL_SPANS))
    shares = load.shares_of(int(spans / rounds))
    with load.warm_collector() as collector:
        collector.http.connection_pool_kw["timeout"] = 3600
        collector.http.clear()
        ingest, _ = load.send_all(partial(send_rounds, collector.port, rounds), shares)
        report, replay = timed(collector.post, "rules/backtest")
        _, learning = timed(collector.post, "rules/suggest")
    print(f"\n{report['steps']:,} steps in {report['runs']:,} runs")
    for name, seconds in ("ingest", ingest), ("backtest", replay):
        print(f"{name:44}{seconds:8.1f} s {report['steps'] / seconds:10,.0f} steps/s")
    print(f"{'suggest, from the latest runs of each task':44}{learning:8.1f} s")


if __name__ == "__main__":
    main()
