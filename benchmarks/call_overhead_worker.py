"""One tool's side of call_overhead.py. It runs in that tool's environment."""

import contextlib
import itertools
import json
import statistics
import sys
import time

import httpx2
import openai
from openai._base_client import SyncAPIClient
from openai.resources.chat.completions import Completions

HOOKED_CLASSES = [Completions, openai.OpenAI, SyncAPIClient, httpx2.Client]
serial = itertools.count()


def answer(request):
    number, size = next(serial), len(request.content) // 4
    message = {"role": "assistant", "content": f"Answer {number}. " + "word " * 40}
    body = {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1,
        "model": "gpt-4.1",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": size, "completion_tokens": 50, "total_tokens": size + 50},
    }
    stream = httpx2.ByteStream(json.dumps(body).encode())
    return httpx2.Response(200, headers={"content-type": "application/json"}, stream=stream)


def make_client(provider_url):
    if provider_url:
        return openai.OpenAI(api_key="dummy", base_url=f"{provider_url}/v1")
    in_memory = httpx2.Client(transport=httpx2.MockTransport(answer))
    return openai.OpenAI(api_key="dummy", base_url="http://127.0.0.1:9/v1", http_client=in_memory)


def messages_for(case):
    """Messages of 1 KB. The last is new each time, as in a conversation; in the fresh case all are."""
    number = next(serial)
    roles = ["system", "user"] + ([] if case == "short" else ["assistant", "user"] * 49)
    versions = [number if case == "fresh" else 0] * (len(roles) - 1) + [number]
    return [
        {"role": role, "content": f"Message {index} of {version}: ".ljust(24) + "some words " * 91}
        for index, (role, version) in enumerate(zip(roles, versions, strict=True))
    ]


def install(tool, client, sink_url):
    """Gives the block to call in, and what exports the spans. Every tool keeps its default settings."""
    if tool.startswith("tailstop"):
        import tailstop
        from tailstop.sdk.runtime import runtime

        tailstop.init()
        block = (lambda: tailstop.run("benchmark", max_usd=1000)) if tool == "tailstop" else contextlib.nullcontext
        return block, lambda: runtime().exporter.flush(30)

    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    processor = BatchSpanProcessor(OTLPSpanExporter(f"{sink_url}/v1/traces"))
    if tool == "logfire":
        import logfire

        logfire.configure(send_to_logfire=False, console=False, metrics=False, additional_span_processors=[processor])
        logfire.instrument_openai(client)
        return contextlib.nullcontext, logfire.force_flush
    if tool == "openinference":
        from openinference.instrumentation.openai import OpenAIInstrumentor
    elif tool == "openllmetry":
        from opentelemetry.instrumentation.openai import OpenAIInstrumentor
    else:
        from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor
    provider = TracerProvider()
    provider.add_span_processor(processor)
    OpenAIInstrumentor().instrument(tracer_provider=provider)
    return contextlib.nullcontext, provider.force_flush


def methods():
    return {(owner, name): value for owner in HOOKED_CLASSES for name, value in vars(owner).items()}


def use(wanted):
    for (owner, name), value in methods().items():
        if (owner, name) not in wanted:
            delattr(owner, name)
        elif value is not wanted[owner, name]:
            setattr(owner, name, wanted[owner, name])
    for (owner, name), value in wanted.items():
        if name not in vars(owner):
            setattr(owner, name, value)


def turn(client, case, calls, block=contextlib.nullcontext, flush=lambda: None):
    requests = [messages_for(case) for _ in range(calls)]
    start = time.process_time()
    with block():
        for messages in requests:
            client.chat.completions.create(model="gpt-4.1", messages=messages)
    flush()
    return (time.process_time() - start) / calls * 1e6


def main(tool, case, calls, rounds, sink_url, provider_url):
    calls, rounds = int(calls), int(rounds)
    plain_client, client = make_client(provider_url), make_client(provider_url)
    turn(plain_client, case, 2)
    plain_methods = methods()
    block, flush = install(tool, client, sink_url)
    hooked_methods = methods()
    plain, added = [], []
    for _ in range(rounds + 1):
        use(plain_methods)
        plain.append(turn(plain_client, case, calls))
        use(hooked_methods)
        added.append(turn(client, case, calls, block, flush) - plain[-1])
    low, middle, high = statistics.quantiles(added[1:], method="inclusive")  # the first round pays for imports
    figures = {"added": middle, "low": low, "high": high, "plain": statistics.median(plain[1:])}
    print(json.dumps({**figures, "calls": calls * (rounds + 1)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
