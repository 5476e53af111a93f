"""Ingest by the form in which spans arrive, each on an empty store with the default rules."""

import argparse
import base64
import json
import random
import time
from functools import partial
from itertools import chain, islice

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import span_load as load

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
PROMPT_BYTES = 100_000
PROMPT_POOL = 2000  # spans that are built, and then sent again as other runs


def as_json(body):
    request = MessageToDict(ExportTraceServiceRequest.FromString(body), use_integers_for_enums=True)
    for span in request["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for key in ("traceId", "spanId", "parentSpanId"):
            span[key] = base64.b64decode(span.get(key, "")).hex()
    return json.dumps(request).encode()


def over_http(collector, bodies, headers=load.PROTOBUF):
    return load.send(collector.port, bodies, headers)


def over_grpc(collector, bodies):
    with grpc.insecure_channel(f"127.0.0.1:{collector.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        export, seconds = channel.unary_unary(EXPORT), []
        for body in bodies:
            began = time.perf_counter()
            export(body)
            seconds.append(time.perf_counter() - began)
    return seconds


def large_prompts(spans):
    """Only model calls, so that every span has a prompt. The text is random and compresses by half at most."""
    rounds, shares = max(1, spans // PROMPT_POOL), []
    for seed in range(load.CONNECTIONS):
        calls = (s for s in load.many_runs(random.Random(seed), prompt_bytes=PROMPT_BYTES) if s.name.startswith("chat"))
        pool = list(load.requests_of(islice(calls, min(spans, PROMPT_POOL) // load.CONNECTIONS), 50))
        shares.append(chain.from_iterable(map(partial(load.restamped, pool), range(rounds))))
    return shares


def interleaved(spans, runs):
    """Each request holds one step of each of many live runs, as from a busy server."""
    shares = []
    for seed in range(load.CONNECTIONS):
        rng = random.Random(seed)
        live = [load.run_spans(rng, spans // runs // 2, ended=False) for _ in range(runs // load.CONNECTIONS)]
        in_turn = (span for _ in range(spans // runs // 2) for run in live for span in islice(run, 2))
        shares.append(list(load.requests_of(in_turn)))
    return shares


def shapes(spans, prompts):
    as_text = partial(over_http, headers={"Content-Type": "application/json"})
    return {
        "protobuf, 512 spans a request": (over_http, lambda: load.shares_of(spans)),
        "JSON": (as_text, lambda: [list(map(as_json, share)) for share in load.shares_of(spans // 2)]),
        "gRPC": (over_grpc, lambda: load.shares_of(spans)),
        "live runs interleaved, 40 spans each": (over_http, lambda: interleaved(spans, spans // 40)),
        "one span a request, 1 connection": (over_http, lambda: load.shares_of(spans // 200, 1, connections=1)),
        "one span a request, 32 connections": (over_http, lambda: load.shares_of(spans // 25, 1, connections=32)),
        "100 KB of prompt a span": (over_http, lambda: large_prompts(prompts)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=200_000, help="the slower forms send a part of this")
    parser.add_argument("--prompts", type=int, default=50_000, help="large prompts; each takes 55 KB of disk")
    parser.add_argument("--only", default="", help="part of a row's name")
    args = parser.parse_args()

    print(f"{'':38}{'spans':>9}{'spans/s':>9}{'CPU µs':>8}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}{'peak MB':>9}")
    for name, (send, build) in shapes(args.spans, args.prompts).items():
        if args.only not in name:
            continue
        shares = build()
        with load.warm_collector(grpc=send is over_grpc) as collector:
            before, cpu = collector.get("tail")["spans"], load.cpu_seconds(collector)
            seconds, each = load.send_all(partial(send, collector), shares)
            cpu, spans = load.cpu_seconds(collector) - cpu, collector.get("tail")["spans"] - before
            waits = "".join(f"{1000 * load.rank(each, share):8.0f}" for share in (0.5, 0.99, 1))
            peak = load.peak_megabytes(collector)
            print(f"{name:38}{spans:9,}{spans / seconds:9,.0f}{1e6 * cpu / spans:8.0f}{waits}{peak:9.0f}", flush=True)


if __name__ == "__main__":
    main()
