"""Made-up agent runs as OTLP requests, built before any clock starts, and a collector to send them to."""

import http.client
import json
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import psutil
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support.collector import Collector

CONNECTIONS = 4
BATCH_SPANS = 512  # the OTel SDK's default
PROTOBUF = {"Content-Type": "application/x-protobuf"}
TASKS = ["refund", "triage", "research", "fix-test", "extract-schema"]
TOOLS = ["search", "read_file", "lookup_account", "run_tests", "fetch_page", "query_billing"]
STAMP = b"\xfe\xedstamp\xfe"  # begins every trace id; replacing it makes the same requests into new runs
SECOND = 10**9


def run_spans(rng, steps, *, ended=True, looping=False, prompt_bytes=0):
    """A model call and a tool call for each step, of about 550 bytes each, and then the root."""
    trace, root, task = STAMP + rng.randbytes(8), rng.randbytes(8), rng.choice(TASKS)
    start = time.time_ns() - 2 * steps * SECOND

    def span(name, index, attributes, length=1):
        made = Span(name=name, trace_id=trace, span_id=rng.randbytes(8), parent_span_id=root)
        made.start_time_unix_nano, made.end_time_unix_nano = start + index * SECOND, start + (index + length) * SECOND
        for key, value in {"tailstop.task": task, "gen_ai.operation.name": name.split()[0], **attributes}.items():
            setattr(
                made.attributes.add(key=key).value, "int_value" if isinstance(value, int) else "string_value", value
            )
        return made

    for step in range(steps):
        if not (looping and step):
            tool, result = rng.choice(TOOLS), rng.randbytes(100).hex()
            arguments = json.dumps({"query": rng.randbytes(8).hex()})
        reply = [{"role": "assistant", "parts": [{"type": "tool_call", "name": tool, "arguments": arguments}]}]
        call = {
            "gen_ai.provider.name": "openai",
            "gen_ai.request.model": "gpt-4.1-mini",
            "gen_ai.usage.input_tokens": 900 + 350 * (step % 400),
            "gen_ai.usage.output_tokens": rng.randint(20, 400),
            "gen_ai.output.messages": json.dumps(reply),
        }
        if prompt_bytes:
            prompt = [{"type": "text", "content": rng.randbytes(prompt_bytes // 2).hex()}]
            call["gen_ai.input.messages"] = json.dumps([{"role": "user", "parts": prompt}])
        yield span("chat gpt-4.1-mini", 2 * step, call)
        used = {"gen_ai.tool.name": tool, "gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": result}
        tool_span = span(f"execute_tool {tool}", 2 * step + 1, used)
        tool_span.status.code = 2 if not looping and rng.random() < 0.03 else 0
        yield tool_span
    if ended:
        ending = {"gen_ai.agent.name": task, "tailstop.run.outcome": "success" if rng.random() < 0.8 else "failure"}
        root_span = span(f"invoke_agent {task}", 0, ending, 2 * steps)
        root_span.span_id, root_span.parent_span_id = root, b""
        yield root_span


def many_runs(rng, **shape):
    """Spans without end. Steps a run are heavy-tailed."""
    while True:
        yield from run_spans(rng, min(400, 1 + int(rng.lognormvariate(1.9, 0.7))), **shape)


def requests_of(spans, size=BATCH_SPANS):
    spans = iter(spans)
    while batch := list(islice(spans, size)):
        request = ExportTraceServiceRequest()
        resource = request.resource_spans.add()
        resource.resource.attributes.add(key="service.name").value.string_value = "agents"
        resource.scope_spans.add().spans.extend(batch)
        yield request.SerializeToString()


def shares_of(spans, size=BATCH_SPANS, connections=CONNECTIONS, seed=1, **shape):
    """The requests of each connection. A run stays on one, as it would in one agent's process."""
    runs = (many_runs(random.Random(f"{seed}-{index}"), **shape) for index in range(connections))
    return [list(requests_of(islice(some, spans // connections), size)) for some in runs]


def restamped(bodies, number):
    return (body.replace(STAMP, (number + 1).to_bytes(len(STAMP))) for body in bodies)


def send(port, bodies, headers=PROTOBUF):
    """Posts in order, and waits when the collector asks for that. Gives the seconds that each request took."""
    connection, seconds = http.client.HTTPConnection("127.0.0.1", port, timeout=600), []
    for body in bodies:
        began = time.perf_counter()
        while True:
            connection.request("POST", "/v1/traces", body, headers)
            response = connection.getresponse()
            answer = response.read()
            if response.status not in (429, 503):
                break
            time.sleep(float(response.getheader("Retry-After") or 1))
            connection.close()
        if response.status != 200:
            raise RuntimeError(f"port {port} answered {response.status}: {answer[:200]!r}")
        seconds.append(time.perf_counter() - began)
    return seconds


def send_all(send_one, shares):
    """The seconds that it all took, and those of each request."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(shares)) as pool:
        each = [seconds for share in pool.map(send_one, shares) for seconds in share]
    return time.perf_counter() - began, each


def rank(values, share):
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


@contextmanager
def warm_collector(config="", **options):
    """On an empty home, with the default rules, after a first request has loaded the prices."""
    with tempfile.TemporaryDirectory() as home, Collector(Path(home), config, **options) as collector:
        send(collector.port, requests_of(run_spans(random.Random(0), 2)))
        yield collector


def family_of(collector):
    process = psutil.Process(collector.process.pid)
    return [process, *process.children()]


def peak_megabytes(collector):
    """The sum of the peaks of the collector and its sidecar, which counts the libraries that they share twice."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in family_of(collector))
    return sum(int(status.partition("VmHWM:")[2].partition("kB")[0] or 0) for status in statuses) / 1024


def cpu_seconds(collector):
    return sum(sum(process.cpu_times()[:2]) for process in family_of(collector))


@contextmanager
def background_load(port, shares, spans_per_second=None, first_round=0):
    """Sends the requests again and again as new runs, until the block ends. Gives a list with an item a request."""
    stop, sent = threading.Event(), []
    pause = BATCH_SPANS * len(shares) / spans_per_second if spans_per_second else 0

    def bodies(share):
        due, number = time.perf_counter(), first_round
        while True:
            for body in restamped(share, number):
                due += pause
                if stop.wait(max(0, due - time.perf_counter())):
                    return
                yield body
                sent.append(None)
            number += 1

    with ThreadPoolExecutor(len(shares)) as pool:
        senders = [pool.submit(send, port, bodies(share)) for share in shares]
        try:
            yield sent
        finally:
            stop.set()
        for sender in senders:
            sender.result()
