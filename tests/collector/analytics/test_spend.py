"""Spend from plain OTLP spans, on both stores."""

import json
import random
import secrets
import time

import pytest

from tailstop.config.file import parse
from tailstop.core.rules import Rule
from tailstop_collector.analytics.backtest import backtest
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.spend import run_context, spend
from tailstop_collector.analytics.usual import UsualRuns
from tailstop_collector.analytics.window_rules import firing
from tests.support.agent_spans import STEP_USD, run_spans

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
    bare = spent(pipeline, Trace("b", "bare").step(2000).step(5100), task="bare")
    assert (parts_of(bare)["other"], "messages" in parts_of(bare)) == (3000 * FRESH, False)


def growing(trace, steps, *, tool="read", result=1000, cached=True, first=2000, model="gpt-4.1", **more):
    tokens, before = first, 0
    for _ in range(steps):
        trace.step(tokens, before * cached, model=model).tool(tool, result, **more)
        before, tokens = tokens, tokens + 100 + result
    return trace.step(tokens, before * cached, model=model)


def ended(trace, **attributes):
    root = trace.add("invoke_agent", attributes).spans[-1]
    root.update(spanId=root["parentSpanId"], parentSpanId="", startTimeUnixNano=trace.spans[0]["startTimeUnixNano"])
    return trace


def test_cache_misses_have_their_causes(pipeline):
    claude = "claude-sonnet-4-5"
    found = spent(
        pipeline,
        Trace("idle").step(5000, 0).tool("read", 100).wait(400).step(5200, 0),
        Trace("changed").step(5000, 0).tool("read", 100).step(5200, 2000),
        Trace("moved").step(5000, 0, model="gpt-4o").tool("read", 100).step(5200, 0),
        Trace("unasked").step(5000, 0, model=claude).tool("read", 100).step(5200, 0, model=claude),
        Trace("short").step(900, 0).tool("read", 100).step(1100, 0),
    )
    assert waste_of(found) == {
        "cache_idle": 5000 * (FRESH - READ),
        "cache_prefix": 3000 * (FRESH - READ),
        "cache_model": 5000 * (FRESH - READ),
        "cache_off": 5000 * (3e-6 - 0.3e-6),
    }


def test_a_compaction_ends_the_cost_of_what_it_removed_and_agents_are_followed_apart(pipeline):
    run = Trace("a").step(2000).tool("read", 20_000).step(22_100)
    run.step(700, **{"gen_ai.agent.name": "helper"}).tool("find", 300, **{"gen_ai.agent.name": "helper"})
    run.step(2500).tool("grep", 200).step(1100, **{"gen_ai.agent.name": "helper"}).step(2800)
    assert parts_of(spent(pipeline, run)) == {
        "prompt": (4 * 2000 + 2 * 700) * FRESH,
        "read": 20_000 * FRESH,
        "messages": 2 * 500 * FRESH,
        "grep": 200 * FRESH,
        "find": 300 * FRESH,
        "replies": 300 * FRESH,
        "output": 600 * OUTPUT,
    }


def test_failing_tools_loops_failed_runs_and_spend_after_a_kill_are_waste(pipeline):
    pipeline.restart('rules: [{name: long, task: killed, when: "steps >= 2", then: kill}]')
    failing = Trace("a").step(1000).tool("pay", 50, **{"error.type": "timeout"}).step(1150).tool("pay", 50).step(1300)
    assert waste_of(spent(pipeline, failing)) == {"tool_errors": 1000 * FRESH + 100 * OUTPUT + 2 * 50 * FRESH}
    failed = ended(Trace("b", "failed").step(1000), **{"tailstop.run.outcome": "failure"})
    assert waste_of(spent(pipeline, failed, task="failed")) == {"failed_runs": STEP_USD}
    found = spent(pipeline, Trace("c", "killed").step(1000).step(1000).step(1000).step(1000), task="killed")
    assert waste_of(found) == {"after_kill": 2 * STEP_USD}
    pipeline.send(run_spans("d", 30, task="stuck*", loop=True))
    [loop] = spent(pipeline, task="stuck*").waste
    assert (loop.kind, loop.tool, loop.usd) == ("loops", "read", pytest.approx(29 * STEP_USD, rel=0.15))
    [policy] = parse(loop.yaml).policies
    assert (policy.task, policy.for_tool("read").repeats) == ("stuck[*]", "block")


def test_the_parts_of_a_long_run_do_not_depend_on_how_its_spans_came(pipeline):
    whole, shuffled = (growing(Trace(name, name), 200) for name in ("whole", "shuffled"))
    random.Random(1).shuffle(shuffled.spans)
    for first in range(0, len(shuffled.spans), 150):
        pipeline.send(shuffled.spans[first : first + 150])
        pipeline.restart()
    expected = parts_of(spent(pipeline, whole, task="whole"))
    assert {part.tool or part.kind: part.usd for part in spent(pipeline, task="shuffled").parts} == expected
    assert expected["read"] == 1000 * (200 * FRESH + sum(range(200)) * READ)
    assert all(len(memo) < 5000 for (memo,) in pipeline.rows("SELECT memo FROM runs"))


def test_a_story_says_what_set_the_run_apart(pipeline):
    usual = [ended(growing(Trace(f"usual-{number}"), 2, result=100)) for number in range(6)]
    spent(pipeline, *usual, ended(growing(Trace("large"), 19, result=8000)))
    large, other = UsualRuns(pipeline.store).tell([pipeline.run("large"), pipeline.run("usual-0")])
    assert large.story == (
        "$1.04, 112 times the median: 20 steps (usually 3) at up to 156k tokens of context (usually 2.4k)."
        " Carrying `read` results cost $0.99."
    )
    before = parts_of(spent(pipeline))
    pipeline.restart()
    pipeline.writer.set_outcome("large", "success")  # which writes its row again
    assert {part.tool or part.kind: part.usd for part in spent(pipeline).parts} == before
    assert other.story == "$0.0093, about the median: 3 steps at up to 2.4k tokens of context."


def test_a_backtest_prices_what_a_policy_would_save(pipeline):
    def what_ifs(task, policy):
        report = backtest(pipeline.store, parse(f"policies: [{{task: {task}, {policy}}}]"), Selection())
        assert "not measured" in report.what_if_note
        return {what_if.setting: what_if.saved_usd for what_if in report.what_ifs}

    def cost(task, cached=True, **shape):
        return spent(pipeline, growing(Trace(task, task), 12, cached=cached, **shape), task=task).cost_usd

    real, mini = cost("real", result=4000), "gpt-4.1-mini"
    assert what_ifs("real", f"context: {{max_result_chars: 2000}}, routing: {{model: {mini}}}") == {
        "max_result_chars": pytest.approx(real - cost("capped", result=500)),
        "model": pytest.approx(real - cost("cheaper", result=4000, model=mini)),
        "together": pytest.approx(real - cost("both", result=500, model=mini)),
    }
    cost("uncached", cached=False)
    stale = "context: {keep_steps: 2, block_steps: 1, payback_steps: null}"
    assert what_ifs("uncached", stale) == {"keep_steps": pytest.approx(sum(range(11)) * (1000 - 22) * FRESH)}
    assert what_ifs("capped", stale.replace("2", "8"))["keep_steps"] < 0  # it loses more cache than it saves


def test_a_window_rule_compares_with_the_window_before_and_names_a_tool(pipeline):
    def fires(when, **more):
        return sorted(
            firing(pipeline.store, Rule(name="r", over="1h", when=when, then="alert", **more), time.time_ns())
        )

    earlier = [growing(Trace(f"{task}-0", task, age_seconds=5400), 4) for task in ("rose", "same", "gone")]
    rose = growing(Trace("rose-1", "rose", 600), 8, tool="fetch", cached=False, **{"error.type": "down"})
    spent(pipeline, *earlier, rose, growing(Trace("same-1", "same", 600), 4))
    assert fires("spend_usd > 2 * before(spend_usd)") == ["rose"]
    assert fires("runs < before(runs)") == ["gone"]
    assert fires("max(steps) == before(max(steps))") == ["same"]
    assert fires("cache_rate < before(cache_rate) / 2 and wasted_usd > before(wasted_usd)") == ["rose"]
    assert fires("tool_error_rate == 1 and tool_uses == 8 and tool_results_usd > 0.07", tool="fet*") == ["rose"]
    assert fires("runs == 1 and before(tool_uses) == 12 and tool_error_rate == 0", tool="read", per="all") == ["all"]
    assert fires("runs > 0", tool="unused") == []
    for when, fault in [("steps > before(steps)", "compares two windows"), ("before(1) > 0", "takes one figure")]:
        with pytest.raises(ValueError, match=fault):
            Rule(name="r", when=when, then="alert")
