"""What the gateway adds to a model call, beside LiteLLM's proxy, in front of the tests' fake provider.

    python -m benchmarks.gateway [--litellm VENV] [--calls 1000] [--only latency,throughput]

Tailstop runs with budgets, rules and tracing on, and a collector that takes its spans. LiteLLM runs with no budgets,
database or callbacks. Each has one process, and shares the machine with the provider and the callers.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks import span_load
from benchmarks.ingest_peers import serving
from tests.support.collector import Collector
from tests.support.gateway import Gateway
from tests.support.provider import Reply
from tests.support.waiting import eventually, free_port

LIMITS = """
budgets:
  - {name: per-run, per: run, max_usd: 50, max_steps: 500}
  - {name: team-daily, per: team, every: day, max_usd: 1000000}
rules:
  - {name: long-and-dear, when: "steps > 400 and cost_usd > 40", then: kill}
"""
STEPS_A_RUN = 20
CALLERS = 32
SMALL, LARGE = 4, 500  # KB
SLOW_STREAM_SECONDS = 10
LITELLM_KEY = "sk-only-for-this-benchmark"
WORDS = ["order", "refund", "parcel", "invoice", "account", "address", "delivery", "customer", "ticket", "payment"]
serials = itertools.count()


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def script(request):
    """Replies differ, as a loop rule would otherwise end the runs."""
    return Reply(text=words(20), chunk_delay=SLOW_STREAM_SECONDS / 20 if b"slowly" in request.body[-200:] else 0)


@dataclass
class Target:
    name: str
    url: str
    process: psutil.Process | None = None
    calls: int = 0

    def family(self):
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.family())

    def megabytes(self):
        return sum(process.memory_info().rss for process in self.family()) / 1e6


class Caller:
    """Sends a transcript of 1 KB messages whose last is new each time."""

    def __init__(self, session, target, kilobytes, *, stream=False, question="And now?"):
        self.session, self.target, self.calls = session, target, itertools.count()
        roles = itertools.cycle(["user", "assistant"])
        earlier = [{"role": next(roles), "content": words(200)[:990]} for _ in range(kilobytes)]
        messages = [*earlier, {"role": "user", "content": f"{question} @"}]
        body = {"model": "gpt-4.1", "max_tokens": 500, "stream": stream, "messages": messages}
        self.head, self.tail = json.dumps(body).encode().split(b"@")

    async def call(self):
        """Milliseconds to the reply's first word."""
        if next(self.calls) % STEPS_A_RUN == 0:
            self.headers = {
                "Content-Type": "application/json",
                "Authorization": f"Bearer {LITELLM_KEY}",
                "X-Tailstop-Run": f"run-{next(serials)}",
                "X-Tailstop-Labels": "team=blue",
            }
        body = b"%s%s%s" % (self.head, words(8).encode(), self.tail)
        start, first, seen = time.perf_counter(), None, b""
        async with self.session.post(self.target.url, data=body, headers=self.headers) as reply:
            async for chunk in reply.content.iter_any():
                now, seen = time.perf_counter(), seen + chunk
                if first is None and any(word.encode() in seen for word in WORDS):
                    first = now
        assert reply.status == 200 and b'"stop"' in seen, (self.target.name, reply.status, seen)
        self.target.calls += 1
        return (first - start) * 1000


async def one_at_a_time(session, targets, calls, kilobytes, stream=False):
    """Targets take turns in rounds, so that a noisy minute falls on all of them."""
    callers = [Caller(session, target, kilobytes, stream=stream) for target in targets]
    times = [[] for _ in targets]
    for round_number in range(6):
        for caller, kept in zip(callers, times, strict=True):
            measured = [await caller.call() for _ in range(max(calls // 5, 2))]
            kept += measured if round_number else []  # the first warms up
    return [statistics.median(kept) for kept in times]


async def throughput(session, target, seconds):
    async def keep_calling(caller):
        calls = 0
        while time.perf_counter() < start + seconds:
            await caller.call()
            calls += 1
        return calls

    callers = [Caller(session, target, SMALL) for _ in range(CALLERS)]
    await asyncio.gather(*(caller.call() for caller in callers))
    start, cpu = time.perf_counter(), target.cpu_seconds()
    calls = sum(await asyncio.gather(*map(keep_calling, callers)))
    return calls / (time.perf_counter() - start), (target.cpu_seconds() - cpu) / calls * 1000


async def open_streams(session, target, provider_url, count):
    """Peak megabytes, and how many streams the provider had open at once."""
    callers = [Caller(session, target, SMALL, stream=True, question="Say it slowly.") for _ in range(count)]
    streams = asyncio.gather(*(caller.call() for caller in callers))
    peak = most = 0
    while not streams.done():
        async with session.get(f"{provider_url}/bill") as bill:
            most = max(most, (await bill.json())["in_flight"])
        peak = max(peak, target.megabytes())
        await asyncio.wait([streams], timeout=0.25)
    streams.result()
    return peak, most


async def randomly_spaced(session, target, calls):
    caller, times = Caller(session, target, SMALL), []
    for _ in range(calls):
        await asyncio.sleep(random.expovariate(100))
        times.append(await caller.call())
    return span_load.rank(times, 0.99)


@contextmanager
def fake_provider():
    command = [sys.executable, "-m", "tests.support.provider", "--script", "benchmarks.gateway:script"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@contextmanager
def litellm_proxy(environment, folder, provider_url):
    model = {"model": "openai/gpt-4.1", "api_base": f"{provider_url}/v1", "api_key": "dummy"}
    config = {
        "model_list": [{"model_name": "gpt-4.1", "litellm_params": model}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": LITELLM_KEY},
    }
    (path := folder / "litellm.yaml").write_text(json.dumps(config))
    bundled = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"]
    settings = {f"LITELLM_LOCAL_{name}": "True" for name in bundled}
    settings |= {"LITELLM_LOG": "ERROR", "LITELLM_MODE": "PRODUCTION"}
    port, others = free_port(), set(psutil.Process().children())
    command = [environment.absolute() / "bin/litellm", "--config", path, "--host", "127.0.0.1", "--port", str(port)]
    with serving(command, settings, folder, port, "/health/liveliness"):
        [process] = set(psutil.Process().children()) - others
        yield Target("LiteLLM", f"http://127.0.0.1:{port}/v1/chat/completions", process)


def row(title, figures, digits=2):
    cells = ("" if figure is None else f"{figure:,.{digits}f}" for figure in figures)
    print(f"{title:<52}" + "".join(f"{cell:>10}" for cell in cells), flush=True)


def added(title, times):
    direct, *proxied = times
    row(f"{title}, ms", times)
    row("  added", [None, *(time - direct for time in proxied)])


async def measure(targets, collector, provider_url, options):
    print(" " * 52 + "".join(f"{target.name:>10}" for target in targets))
    connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        if "latency" in options.only:
            added("4 KB call, median", await one_at_a_time(session, targets, options.calls, SMALL))
            added("First streamed word, median", await one_at_a_time(session, targets, options.calls // 2, SMALL, True))
            added("500 KB call, median", await one_at_a_time(session, targets, options.calls // 10, LARGE))
        if "throughput" in options.only:
            rates, cpu = zip(*[await throughput(session, target, options.seconds) for target in targets], strict=True)
            row(f"Calls a second to {CALLERS} callers", rates, 0)
            row("  the proxy's CPU a call, ms", [None, *cpu[1:]])
        if "streams" in options.only:
            found = [await open_streams(session, target, provider_url, options.streams) for target in targets[1:]]
            row(f"Peak memory with {options.streams} streams, MB", [None, *(peak for peak, _ in found)], 0)
            row("  open at once", [None, *(most for _, most in found)], 0)
        if "ingest" in options.only:
            await beside_ingest(session, targets, collector, options)


async def beside_ingest(session, targets, collector, options):
    row("Randomly spaced calls, p99, ms", [await randomly_spaced(session, target, options.calls) for target in targets])
    shares = span_load.shares_of(options.spans)
    top = options.spans / span_load.send_all(partial(span_load.send, collector.port), shares)[0]
    with span_load.background_load(collector.port, shares, top / 2) as sent:
        start = time.perf_counter()
        times = [await randomly_spaced(session, target, options.calls) for target in targets]
        rate = len(sent) * span_load.BATCH_SPANS / (time.perf_counter() - start)
    row(f"  while ingesting {rate:,.0f} spans/s (top: {top:,.0f})", times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--litellm", type=Path, help="a virtual environment that has litellm[proxy]")
    parser.add_argument("--spans", type=int, default=100_000, help="sent to find the collector's top rate")
    parser.add_argument("--calls", type=int, default=1000, help="for each latency figure")
    parser.add_argument("--seconds", type=float, default=10, help="for each rate")
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--only", default="latency,throughput,streams,ingest")
    options = parser.parse_args()
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        provider_url = stack.enter_context(fake_provider())
        config = f'upstreams:\n  - {{name: openai, api: openai, url: "{provider_url}"}}{LIMITS}'
        collector = stack.enter_context(Collector(home, config))
        gateway = stack.enter_context(Gateway(home, config))
        targets = [
            Target("direct", f"{provider_url}/v1/chat/completions"),
            Target("Tailstop", f"{gateway.url}/openai/v1/chat/completions", psutil.Process(gateway.process.pid)),
        ]
        if options.litellm:
            targets.append(stack.enter_context(litellm_proxy(options.litellm, home, provider_url)))
        uvloop.run(measure(targets, collector, provider_url, options))
        eventually(lambda: collector.get("tail", label="team=blue")["spans"] == targets[1].calls)
        print(f"The collector has a span for each of the gateway's {targets[1].calls:,} calls.")


if __name__ == "__main__":
    main()
