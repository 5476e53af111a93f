"""How long each page takes to appear on the demo, and on a large store that also holds one very long run.

    python -m benchmarks.dashboard_pages --spans 10000000 --run-spans 50000

A time runs from opening the page's URL, in a new session of a browser that has the scripts cached, until every chart
is drawn. The large store is the demo's two days of history many times over, so half of it is on the first page.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.sync_api import sync_playwright

from tailstop.client import Client
from tailstop_cli.demo.history import history
from tests.support.agent_spans import body_of, run_spans
from tests.support.collector import Collector
from tests.support.dashboard import LAPTOP, Dashboard, demo, drawn

COPY_MARK = b"copy-no."
LONG_RUN = "the-long-run"


def fill(api: Client, spans: int, run_length: int) -> None:
    def store(body: bytes, content_type: str) -> None:
        api.request("POST", "/v1/traces", body, content_type, **{"import": 1}).drain_conn()

    request = ExportTraceServiceRequest.FromString(history())
    template = request.resource_spans[0].scope_spans[0].spans
    for span in template:
        span.trace_id = COPY_MARK + span.trace_id[8:]
    body = request.SerializeToString()
    for copy in range(-(-spans // len(template))):
        store(body.replace(COPY_MARK, (copy + 1).to_bytes(8)), "application/x-protobuf")
    long_run = run_spans(LONG_RUN, run_length // 2, task="refund")
    while batch := list(islice(long_run, 5000)):
        store(body_of(batch), "application/json")


def page_seconds(page, url: str, run_id: str, repeats: int) -> dict[str, float]:
    def seconds(path: str) -> float:
        page.goto("about:blank")
        start = time.perf_counter()
        page.goto(f"{url}/{path}")
        drawn(page)
        assert not page.locator(".notice[role=alert]").count() or path.startswith("run?"), f"{path} shows an error"
        return time.perf_counter() - start

    paths = {"Tail": "", "Runs": "runs", "Run": f"run?id={run_id}", "Rules": "rules", "Alerts": "alerts"}
    return {name: statistics.median([seconds(path) for _ in range(repeats + 1)][1:]) for name, path in paths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--spans", type=int, default=200_000, help="in the large store")
    parser.add_argument("--run-spans", type=int, default=50_000, help="in its long run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--home", type=Path, help="a store to add to, such as one that ingest_scale has kept")
    options = parser.parse_args()
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as home:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(viewport=LAPTOP)
        with demo() as (api, url):
            worst = api.get("runs", order="-cost_usd", limit=1)["runs"][0]["id"]
            small = page_seconds(page, url, worst, options.repeats)
        with Collector(options.home or Path(home)) as collector, Dashboard(collector.url) as dashboard:
            fill(Client(collector.url), options.spans - collector.get("tail")["spans"], options.run_spans)
            stored = collector.get("tail")
            large = page_seconds(page, dashboard.url, LONG_RUN, options.repeats)
    print(f"Large store: {stored['spans']:,} spans in {stored['runs']:,} runs, one of {options.run_spans:,} spans")
    print(f"{'page':<8}{'demo, s':>10}{'large, s':>10}{'ratio':>8}")
    for name, seconds in small.items():
        print(f"{name:<8}{seconds:>10.2f}{large[name]:>10.2f}{large[name] / seconds:>8.2f}")


if __name__ == "__main__":
    main()
