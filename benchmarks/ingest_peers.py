"""Spans a second until all are stored: Tailstop beside Phoenix and MLflow, each as it comes, on the same spans.

Install each peer in an environment of its own, and name that:

    python -m venv phoenix && phoenix/bin/pip install arize-phoenix "opentelemetry-sdk<1.45"
    python -m venv mlflow && mlflow/bin/pip install mlflow
    python -m benchmarks.ingest_peers --phoenix phoenix --mlflow mlflow
"""

import argparse
import os
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil
import urllib3

from benchmarks.span_load import CONNECTIONS, PROTOBUF, send, send_all, shares_of, warm_collector
from tests.support.waiting import eventually, free_port

# Phoenix has no setting that keeps its gRPC port on loopback, so that listener is not started.
START_PHOENIX = """
from phoenix.server.grpc_server import GrpcServer
async def stay_closed(self): pass
GrpcServer.__aenter__ = stay_closed
from phoenix.server.main import main
main()
"""
WARM_SPANS = 40


@contextmanager
def tailstop(environment, folder):
    with warm_collector() as collector:
        yield collector.port, PROTOBUF, lambda: collector.get("tail")["spans"]


@contextmanager
def phoenix(environment, folder):
    port = free_port()
    settings = {
        "PHOENIX_HOST": "127.0.0.1",
        "PHOENIX_PORT": str(port),
        "PHOENIX_WORKING_DIR": str(folder),
        "PHOENIX_TELEMETRY_ENABLED": "false",
        "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
        "PHOENIX_DISABLE_AGENT_ASSISTANT": "true",
    }
    with serving([environment / "bin/python", "-c", START_PHOENIX, "serve"], settings, folder, port, "/healthz"):
        yield port, PROTOBUF, partial(stored_spans, folder / "phoenix.db")


@contextmanager
def mlflow(environment, folder):
    port = free_port()
    command = [environment / "bin/mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command.append(f"--backend-store-uri=sqlite:///{folder}/mlflow.db")
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
    with serving(command, settings, folder, port, "/health"):
        yield port, {**PROTOBUF, "x-mlflow-experiment-id": "0"}, partial(stored_spans, folder / "mlflow.db")


@contextmanager
def serving(command, settings, folder, port, health):
    def ready():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        try:
            return urllib3.request("GET", f"http://127.0.0.1:{port}{health}", retries=False).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    environment = {"PATH": f"{command[0].parent}:{os.defpath}", "HOME": str(folder), **settings}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log, process_group=0)
    try:
        eventually(ready, seconds=300)
        wait_until_idle(process.pid)
        yield
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until_idle(pid):
    """A peer's workers go on loading after it reports itself healthy, which must not be counted against it."""

    def used():
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return sum(sum(member.cpu_times()[:2]) for member in family)

    for _ in range(120):
        before = used()
        time.sleep(2)
        if used() - before < 0.2:
            return


def stored_spans(database):
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True, timeout=60)) as connection:
        return connection.execute("SELECT count(*) FROM spans").fetchone()[0]


def rate_of(server, environment, spans):
    spans -= spans % CONNECTIONS
    shares = shares_of(spans)
    with tempfile.TemporaryDirectory() as folder, server(environment, Path(folder)) as (port, headers, stored):
        before = stored() + WARM_SPANS
        send_all(partial(send, port, headers=headers), shares_of(WARM_SPANS, seed=2))
        eventually(lambda: stored() == before, seconds=120)
        began = time.perf_counter()
        send_all(partial(send, port, headers=headers), shares)
        while stored() < before + spans:
            assert time.perf_counter() - began < 3600, f"{stored() - before} of {spans} spans were stored"
            time.sleep(0.1)
        return spans / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--phoenix", type=Path, help="its virtual environment")
    parser.add_argument("--mlflow", type=Path, help="its virtual environment")
    parser.add_argument("--spans", type=int, default=500_000, help="for Tailstop")
    parser.add_argument("--peer-spans", type=int, default=20_000, help="for each peer, which would take too long")
    args = parser.parse_args()

    ours = rate_of(tailstop, None, args.spans)
    print(f"{'':10}{'spans':>10}{'spans/s':>10}{'Tailstop is':>14}")
    print(f"{'Tailstop':10}{args.spans:10,}{ours:10,.0f}")
    for name, server, environment in [("Phoenix", phoenix, args.phoenix), ("MLflow", mlflow, args.mlflow)]:
        if environment:
            rate = rate_of(server, environment.absolute(), args.peer_spans)
            print(f"{name:10}{args.peer_spans:10,}{rate:10,.0f}{ours / rate:13.1f}x")


if __name__ == "__main__":
    main()
