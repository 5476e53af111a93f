"""Two days of the same jobs from before any guard stood in their way, as another tool would have exported them.

The second day costs more, for three reasons. Release v2 broke the prompt cache of `fix-bug`, and made `read_page`
return whole pages. And the refunds of one region moved to a larger model.
"""

import itertools
import json
import time
from collections.abc import Iterator
from random import Random

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tailstop.core import attributes
from tailstop.core.events import NS_PER_SECOND
from tailstop.testing.model import CHARACTERS_PER_TOKEN
from tailstop_cli.demo.jobs import INSTRUCTIONS, LOOPING, SOUND

RUNS = 400
HOUR_NS = 3600 * NS_PER_SECOND
LOOP_SHARES = {"v1": 0.015, "v2": 0.05}
RELEASED_HOURS_AGO = 18
REGIONS = ("eu", "us", "apac")
WHOLE_PAGE_TIMES = 4
LEAST_CACHED_TOKENS = 1024


def history() -> bytes:
    random, request = Random(7), ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    for number in range(RUNS):
        age = 0.5 + 47.5 * number / RUNS
        spans.extend(_run(random, age))
    return request.SerializeToString()


def _run(random: Random, hours_ago: float) -> Iterator[Span]:
    start_ns = time.time_ns() - int(hours_ago * HOUR_NS)
    release, region = "v2" if hours_ago < RELEASED_HOURS_AGO else "v1", random.choice(REGIONS)
    loops = random.random() < LOOP_SHARES[release]
    job = random.choice(LOOPING if loops else SOUND)
    trace, root, now = random.randbytes(16), random.randbytes(8), start_ns
    context, cached = len(INSTRUCTIONS) // CHARACTERS_PER_TOKEN, 0
    model = "gpt-4.1" if region == "eu" and hours_ago < 24 else job.model
    caches = job.task == "fix-bug" and release == "v1"

    def span(operation: str, subject: str, seconds: float, values: dict[str, str | int]) -> Span:
        nonlocal now
        made = Span(trace_id=trace, span_id=random.randbytes(8), parent_span_id=root, name=f"{operation} {subject}")
        made.start_time_unix_nano, now = now, now + int(seconds * NS_PER_SECOND)
        made.end_time_unix_nano = now
        for key, value in {"gen_ai.operation.name": operation, **values}.items():
            kind = "int_value" if isinstance(value, int) else "string_value"
            setattr(made.attributes.add(key=key).value, kind, value)
        return made

    for move in itertools.islice(job.script(random), random.randrange(40, 160)):
        written = random.randrange(30, 120)
        usage = {"gen_ai.usage.input_tokens": context, "gen_ai.usage.output_tokens": written}
        usage["gen_ai.usage.cache_read.input_tokens"] = cached if caches and cached >= LEAST_CACHED_TOKENS else 0
        yield span("chat", model, random.uniform(0.6, 3), {"gen_ai.request.model": model, **usage})
        result = move.result * (WHOLE_PAGE_TIMES if move.tool == "read_page" and release == "v2" else 1)
        call = {"gen_ai.tool.call.arguments": json.dumps(move.arguments), "gen_ai.tool.call.result": result}
        yield span("execute_tool", move.tool, random.uniform(0.1, 1), {"gen_ai.tool.name": move.tool, **call})
        context, cached = context + written + len(result) // CHARACTERS_PER_TOKEN, context
    outcome = "failure" if loops or random.random() < 0.08 else "success"
    names = {attributes.TASK: job.task, attributes.OUTCOME: outcome, f"{attributes.LABEL}release": release}
    names[f"{attributes.LABEL}region"] = region
    whole = span("invoke_agent", job.task, 0, {"gen_ai.agent.name": job.task, **names})
    whole.span_id, whole.parent_span_id, whole.start_time_unix_nano = root, b"", start_ns
    yield whole
