"""Times what users call: starting, each command and each route, on a store and on one ten times its size."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks import span_load as load
from tailstop_cli.stack import is_healthy
from tests.support.commands import TAILSTOP, free_ports, started
from tests.support.waiting import eventually

ROUTES = ["tail", "tasks", "runs", "runs?order=-cost_usd&limit=1000", "runs?search=refund", "sessions", "alerts"]
CHARTS = ["choices", "trend", "spend", "models", "tools"]


def milliseconds(job, times=5):
    each = []
    for _ in range(times):
        began = time.perf_counter()
        job()
        each.append(1000 * (time.perf_counter() - began))
    return statistics.median(each)


def process(*command):
    return partial(subprocess.run, [str(word) for word in command], check=True, capture_output=True)


def up(*more):
    ports, options = free_ports()
    with started("up", *options, *more) as stack:
        eventually(lambda: is_healthy(f"http://127.0.0.1:{ports['port']}"))
    stack.wait()


def demo_until_a_kill():
    began = time.perf_counter()
    with started("demo", *free_ports()[1]) as demo:
        next(line for line in demo.stdout if line.startswith("Killed"))
        seconds = time.perf_counter() - began
        demo.terminate()
        demo.wait()
    return 1000 * seconds


def starts():
    python = partial(process, sys.executable, "-c")
    jobs = {
        "Python alone": python("pass"),
        "import tailstop": python("import tailstop"),
        "import and init()": python("import tailstop; tailstop.init()"),
        "an empty run": python("import tailstop\nwith tailstop.run('job'): pass"),
        "tailstop --help": process(*TAILSTOP, "--help"),
        "tailstop instrument": process(*TAILSTOP, "instrument", "--", sys.executable, "-c", "pass"),
        "tailstop run": process(*TAILSTOP, "run", "--max-usd=1", "--", sys.executable, "-c", "pass"),
        "tailstop rules check": process(*TAILSTOP, "rules", "check"),
        "tailstop up, until ready": up,
    }
    return {name: milliseconds(job) for name, job in jobs.items()} | {
        "tailstop drill": milliseconds(process(*TAILSTOP, "drill"), 1),
        "tailstop demo, until a kill": demo_until_a_kill(),
    }


def on_a_store(spans, folder):
    file = folder / "spans.binpb"
    file.write_bytes(b"".join(load.shares_of(spans, connections=1)[0]))
    with load.warm_collector() as collector:
        os.environ["TAILSTOP_URL"] = collector.url
        times = {"tailstop import": milliseconds(process(*TAILSTOP, "import", file), 1)}
        run_id = collector.get("runs", order="-steps", limit=1)["runs"][0]["id"]
        for path in [*ROUTES, *(f"charts/{chart}" for chart in CHARTS), "runs/ID", "runs/ID/steps"]:
            times[f"GET {path}"] = milliseconds(partial(collector.get, path.replace("ID", run_id)))
        commands = {"runs": [], "show": [run_id], "report": [], "export": [folder / "runs.parquet"]}
        commands |= {"rules backtest": [], "rules suggest": [], "backup": [folder / f"backup-{spans}"]}
        for name, arguments in commands.items():
            times[f"tailstop {name}"] = milliseconds(process(*TAILSTOP, *name.split(), *arguments), 1)
        times["collector's peak, MB"] = load.peak_megabytes(collector)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=50_000, help="in the smaller store")
    spans = parser.parse_args().spans
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TAILSTOP_HOME"] = folder
        for name, took in starts().items():
            print(f"{name:<40}{took:>10,.0f} ms", flush=True)
        small, large = on_a_store(spans, Path(folder)), on_a_store(10 * spans, Path(folder))
    print(f"\n{'ms, with spans stored':<40}{spans:>10,}{10 * spans:>10,}")
    for name in small:
        print(f"{name:<40}{small[name]:>10,.0f}{large[name]:>10,.0f}")


if __name__ == "__main__":
    main()
