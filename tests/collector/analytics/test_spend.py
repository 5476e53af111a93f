"""Spend from plain OTLP spans, on both stores."""

import json
import secrets
import time

import pytest

from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.spend import run_context, spend

FRESH, READ, OUTPUT = 2e-6, 0.5e-6, 8e-6  # gpt-4.1's prices


class Trace:
    """One run's spans, a second apart."""

    def __init__(self, run_id, task="job", age_seconds=3600, **attributes):
        self.shared = {"tailstop.run.id": run_id, "tailstop.task": task, **attributes}
        self.trace, self.at_ns, self.spans = secrets.token_hex(16), time.time_ns() - age_seconds * 10**9, []

    def step(self, tokens, cached=None, output=100, model="gpt-4.1", **more):
        counts = {"input_tokens": tokens, "output_tokens": output, "cache_read.input_tokens": cached}
        usage = {f"gen_ai.usage.{name}": count for name, count in counts.items()}
        return self.add("chat", {"gen_ai.request.model": model, **usage, **more})

    def tool(self, name, tokens=None, **more):
        result = None if tokens is None else secrets.token_hex(4) + " abc" * (tokens - 2)
        arguments = json.dumps({"query": secrets.token_hex(4)})
        call = {"name": name, "call.arguments": arguments, "call.result": result}
        return self.add("execute_tool", {f"gen_ai.tool.{key}": value for key, value in call.items()} | more)

    def wait(self, seconds):
        self.at_ns += seconds * 10**9
        return self

    def add(self, operation, attributes):
        values = {**self.shared, "gen_ai.operation.name": operation, **attributes}
        self.spans.append(
            {
                "traceId": self.trace,
                "spanId": secrets.token_hex(8),
                "parentSpanId": self.trace[:16],
                "name": operation,
                "startTimeUnixNano": str(self.at_ns),
                "endTimeUnixNano": str(self.wait(1).at_ns),
                "attributes": [
                    {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": value}}
                    for key, value in values.items()
                    if value is not None
                ],
            }
        )
        return self


def spent(pipeline, *traces, **filters):
    if traces:
        pipeline.send(*(trace.spans for trace in traces))
    found = spend(pipeline.store, *Selection(**filters).where())
    assert sum(part.usd for part in found.parts) == pytest.approx(found.cost_usd)
    return found


def parts_of(found):
    return {part.tool or part.kind: pytest.approx(part.usd) for part in found.parts}


def waste_of(found):
    return {waste.kind: pytest.approx(waste.usd) for waste in found.waste}


def test_each_call_pays_for_what_it_carries_at_its_own_price(pipeline):
    run = Trace("a").step(2000, 0).tool("read", 4000).step(6100, 2000).tool("grep", 200).step(6400, 6100)
    found = spent(pipeline, run)
    assert parts_of(found) == {
        "prompt": 2000 * (FRESH + 2 * READ),
        "read": 4000 * (FRESH + READ),
        "grep": 200 * FRESH,
        "replies": 100 * (FRESH + READ) + 100 * FRESH,
        "output": 300 * OUTPUT,
    }
    assert waste_of(found) == {"large_results": 1500 * (FRESH + READ)}
    assert (found.waste[0].tool, found.waste[0].runs, found.not_known) == ("read", 1, [])
    stored = pipeline.run("a")
    assert (stored.cache_rate, stored.largest_result_tokens) == (pytest.approx(8100 / 14500), 4000)
    assert "Carrying `read` results cost $0.01" in stored.story
    last = run_context(pipeline.store, "a").steps[-1]
    assert {part.tool or part.kind: part.tokens for part in last.parts} == {
        "prompt": 2000, "replies": 200, "read": 4000, "grep": 200,
    }  # fmt: skip
    assert (spent(pipeline, waste="large_results").runs, spent(pipeline, waste="loops").runs) == (1, 0)
    assert spent(pipeline, condition="largest_result_tokens > 3000 and cache_rate > 50% and wasted_usd > 0").runs == 1
    pipeline.restart(found.waste[0].yaml)
    assert pipeline.writer.judging().config.policies[0].context.max_result_chars == 10_000


def test_what_a_source_does_not_report_is_not_known(pipeline):
    run = Trace("a").step(2000).tool("read").tool("grep").step(5100).tool("read").step(5700).step(None, output=None)
    found = spent(pipeline, run)
    assert parts_of(found) == {
        "prompt": 6000 * FRESH,
        "tool_results": 6000 * FRESH,
        "read": 500 * FRESH,
        "replies": 300 * FRESH,
        "output": 300 * OUTPUT,
        "other": 4000 * FRESH + 500 * OUTPUT,
    }
    assert (found.waste, found.cache_rate, pipeline.run("a").cache_rate, len(found.not_known)) == ([], None, None, 3)
    assert spent(pipeline, condition="cache_rate < 50% or cache_rate >= 50%").runs == 0
