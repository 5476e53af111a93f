"""The CPU time of a call under many rules and budgets that all apply, against one of each.

    python -m benchmarks.many_limits [--count 500] [--only sdk] [--kinds per-run shared]

Each configuration has a process of its own, and the two take turns. In the SDK the figure is the whole call of the
`openai` SDK to a provider in memory, export included. At the gateway it is the gateway's own CPU time.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import aiohttp
import psutil

from benchmarks import gateway
from tests.support.gateway import Gateway

KINDS = {
    "per-run": {"per": "run"},
    "alerts": {"per": "run", "then": "alert"},
    "shared": {"per": "team", "every": "day"},
}


def limits(kind, count):
    """Levels come in random order, and are out of reach."""
    levels = random.Random(0).sample(range(10_000, 20_000), count)
    budgets = [{"name": f"budget-{n}", "max_usd": n, **KINDS[kind]} for n in levels]
    rules = [{"name": f"rule-{n}", "when": f"steps > {n} or cost_usd > {n}", "then": "kill"} for n in levels]
    return {"budgets": budgets, "rules": rules}


def start_agent(home):
    os.environ["TAILSTOP_HOME"] = home
    os.chdir(home)


def agents_turn(calls):
    import tailstop
    from benchmarks.call_overhead_worker import make_client, turn
    from tailstop.sdk.runtime import runtime

    tailstop.init()
    block = tailstop.run("benchmark", labels={"team": "blue"})
    return turn(make_client(""), "short", calls, lambda: block, lambda: runtime().exporter.flush(30))


def in_sdk(stack, config, calls):
    home = stack.enter_context(tempfile.TemporaryDirectory())
    Path(home, "tailstop.yaml").write_text(json.dumps(config))
    agent = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"), start_agent, (home,)))
    return lambda: agent.submit(agents_turn, calls).result()


def at_gateway(stack, config, calls):
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    upstream = {"name": "openai", "api": "openai", "url": stack.enter_context(gateway.fake_provider())}
    server = stack.enter_context(Gateway(home, json.dumps({**config, "upstreams": [upstream]})))
    target = gateway.Target("Tailstop", f"{server.url}/openai/v1/chat/completions", psutil.Process(server.process.pid))

    async def turn():
        async with aiohttp.ClientSession() as session:
            caller, before = gateway.Caller(session, target, gateway.SMALL), target.cpu_seconds()
            for _ in range(calls):
                await caller.call()
            return (target.cpu_seconds() - before) / calls * 1e6

    return lambda: asyncio.run(turn())


def main():
    places = {"sdk": in_sdk, "gateway": at_gateway}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=500, help="of rules, and of budgets")
    parser.add_argument("--calls", type=int, default=100, help="calls in one turn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=places, default=list(places))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    options = parser.parse_args()
    for place in options.only:
        for kind in options.kinds:
            with ExitStack() as stack:
                sides = [places[place](stack, limits(kind, count), options.calls) for count in (1, options.count)]
                rounds = [[turn() for turn in sides] for _ in range(options.rounds + 1)][1:]  # the first warms up
            one, many = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(slow / fast for fast, slow in rounds)
            spread = f"{statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{place}, {kind}: {one:.0f} and {many:.0f} µs a call, {spread}", flush=True)


if __name__ == "__main__":
    main()
