"""Holds a second and their latency, on SQLite and PostgreSQL, on one hot budget and spread over many.

    python -m benchmarks.ledger [--seconds 5] [--processes 2] [--threads 4] [--postgres URL]

A hold is an admit and its settle: two transactions. Without --postgres it starts a server of its own, with
PostgreSQL's default durability, which shares the machine with the callers. The latency is the admit's.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tailstop.config.file import ConfigFile, parse
from tailstop.core.events import Step
from tailstop.ledger import Admit, Admitted, CallCost, Ceilings, Publish, RunInfo, Settle, open_ledger
from tests.support.postgres import Postgres

CONFIG = "budgets: [{name: team, per: team, every: day, max_usd: 1000000}]"
COST = CallCost(1000, 2_000_000, 8000.0, 1000, 32_000)
STEPS_A_RUN = 20
CASES = {
    "spread: each run's own ceiling": dict,
    "spread: and one of many team budgets": lambda: {"team": uuid.uuid4().hex[:3]},
    "hot: and one team budget for all": lambda: {"team": "all"},
}


def call(ledger, case, until):
    latencies = []
    while time.time() < until:
        run = RunInfo(uuid.uuid4().hex, "benchmark", labels=CASES[case](), ceilings=Ceilings(max_usd=5))
        for number in range(STEPS_A_RUN):
            began, call_id = time.time_ns(), f"{number:032x}"
            assert isinstance(ledger.do(Admit(run, call_id, COST)), Admitted)
            latencies.append((now := time.time_ns()) - began)
            step = Step(began, now, tokens=1100, context_tokens=1000, cost_nanos=2_800_000, tools_asked=1)
            assert ledger.do(Settle(run.id, call_id, step)).counted
    return latencies


def work(case, threads, seconds):
    ledger = open_ledger(ConfigFile())
    began, cpu = time.time(), time.process_time()
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda _: call(ledger, case, began + seconds), range(threads)))
    return [one for result in results for one in result], time.time() - began, time.process_time() - cpu


def measure(name, case, processes, threads, seconds):
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        results = pool.starmap(work, [(case, threads, seconds)] * processes)
    latencies = sorted(one for result in results for one in result[0])
    count = len(latencies)
    rate, cpu = count / max(result[1] for result in results), sum(result[2] for result in results) / count
    p50, p99 = (latencies[int(count * share)] / 1e6 for share in (0.5, 0.99))
    print(f"{name:11} {case:37} {processes * threads:7} {rate:8,.0f} {p50:7.2f} {p99:7.2f} {cpu * 1e6:14.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--postgres", help="an empty database, which the benchmark writes to")
    options = parser.parse_args()
    with ExitStack() as stack:
        os.environ.pop("TAILSTOP_URL", None)
        os.environ["TAILSTOP_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        address = options.postgres or stack.enter_context(Postgres()).url()
        print(f"{'ledger':11} {'budgets':37} callers  holds/s  p50 ms  p99 ms  callers' CPU µs")
        for name, place in ("SQLite", ""), ("PostgreSQL", address):
            os.environ["TAILSTOP_LEDGER"] = place
            ledger = open_ledger()
            ledger.do(Publish(parse(CONFIG)))
            ledger.close()
            measure(name, next(iter(CASES)), 1, 1, options.seconds)
            for case in CASES:
                measure(name, case, options.processes, options.threads, options.seconds)


if __name__ == "__main__":
    main()
