"""CPU that each tool adds to one call of the `openai` SDK, export included.

    python benchmarks/call_overhead.py --peers FOLDER

Each peer gets its own environment in FOLDER. A worker process takes turns between plain and instrumented calls, so that
both meet the same machine, and exports to a counter on loopback. The figure is the median difference in process time.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path

from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from rich.console import Console
from rich.table import Table

PEERS = {
    "openinference": "openinference-instrumentation-openai",
    "openllmetry": "opentelemetry-instrumentation-openai",
    "logfire": "logfire",
    "otel": "opentelemetry-instrumentation-openai-v2==2.4b0 opentelemetry-util-genai==0.4b0",
}
OURS = ["tailstop", "tailstop-unnamed"]  # inside run() with a ceiling, and under init() alone
CASES = {"short": "2 messages", "long": "100 messages", "fresh": "100, all new"}
ROOT = Path(__file__).parents[1]


class Counter(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = TracesData.FromString(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        self.server.spans += sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def python_for(peer, folder):
    python = folder / peer / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder / peer], check=True)
        shared = [
            f"openai=={version('openai')}",
            "httpx",
            "opentelemetry-sdk",
            "opentelemetry-exporter-otlp-proto-http",
        ]
        subprocess.run([python, "-m", "pip", "install", "-q", *shared, *PEERS[peer].split()], check=True)
    return python


def measure(python, tool, case, options, provider_url):
    with ThreadingHTTPServer(("127.0.0.1", 0), Counter) as sink, tempfile.TemporaryDirectory() as home:
        sink.spans = 0
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{sink.server_port}"
        Path(home, "collector.json").write_text(json.dumps({"url": url}))
        own = {
            name: value for name, value in os.environ.items() if not name.startswith(("TAILSTOP_", "OTEL_", "LOGFIRE_"))
        }
        calls = options.calls if case == "short" else max(1, options.calls // 4)
        arguments = [tool, case, calls, options.rounds, url, provider_url]
        worker = subprocess.run(
            [python, Path(__file__).with_name("call_overhead_worker.py"), *map(str, arguments)],
            env={**own, "TAILSTOP_HOME": home},
            cwd=home,
            capture_output=True,
            text=True,
        )
        sink.shutdown()
    assert worker.returncode == 0, worker.stderr
    result = json.loads(worker.stdout.splitlines()[-1])
    assert sink.spans >= result["calls"], f"{tool} exported {sink.spans} spans for {result['calls']} calls"
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, help="where the peers' environments are, or are to be made")
    parser.add_argument("--calls", type=int, default=200, help="calls in one turn; a quarter as many long ones")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tools", nargs="+", choices=[*OURS, *PEERS])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--http", action="store_true", help="call a provider process, not a transport in memory")
    options = parser.parse_args()
    tools = options.tools or [*OURS, *(PEERS if options.peers else [])]
    table = Table("tool", *(CASES[case] for case in options.cases), title="µs of CPU added to a call (middle half)")
    command = [sys.executable, "-m", "tests.support.provider", "--script", "benchmarks.call_overhead:numbered"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as provider:
        try:
            url = provider.stdout.readline().strip()
            for tool in tools:
                python = python_for(tool, options.peers.absolute()) if tool in PEERS else sys.executable
                results = [measure(python, tool, case, options, url if options.http else "") for case in options.cases]
                table.add_row(tool, *("{added:.0f} ({low:.0f} to {high:.0f})".format(**one) for one in results))
            table.add_row("the call itself", *(f"{one['plain']:.0f}" for one in results))
        finally:
            provider.kill()
    Console().print(table)


def numbered(request):
    from tests.support.provider import Reply

    return Reply(f"Answer {request.number}. " + "word " * 40)


if __name__ == "__main__":
    main()
