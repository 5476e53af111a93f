import json

import pytest

from tailstop.core.events import Pass, Usage
from tailstop.core.usage import read_usage
from tailstop.providers.routes import find_route
from tailstop.providers.types import Reply
from tests.collector.normalize.building import new_trace, span
from tests.collector.normalize.conftest import read_all

PASSES = [
    {"type": "compaction", "input_tokens": 9000, "output_tokens": 700},
    {"type": "message", "input_tokens": 300, "output_tokens": 20},
    {"type": "message", "input_tokens": 400, "output_tokens": 30},
]
# A route, the usage that its provider sends, what that means, and the size of the prompt.
REPORTS = {
    "reasoning only in the total": (
        "/v1/chat/completions",
        {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 1110},
        Usage(100, 1010),
        100,
    ),
    "cache inside the input": (
        "/v1/responses",
        {"input_tokens": 900, "output_tokens": 50, "input_tokens_details": {"cached_tokens": 800}},
        Usage(900, 50, cache_read_tokens=800),
        900,
    ),
    "cache beside the input": (
        "/v1/messages",
        {"input_tokens": 900, "output_tokens": 50, "cache_read_input_tokens": 800},
        Usage(1700, 50, cache_read_tokens=800),
        1700,
    ),
    "inner passes": (
        "/v1/messages",
        {"input_tokens": 700, "output_tokens": 50, "iterations": PASSES},
        Usage(9700, 750, passes=(Pass("", Usage(9000, 700)),)),
        400,
    ),
    "thoughts and a tool's prompt": (
        "/v1beta/models/gemini-2.5-pro:generateContent",
        {"promptTokenCount": 70, "toolUsePromptTokenCount": 30, "candidatesTokenCount": 5, "thoughtsTokenCount": 3},
        Usage(100, 8, reasoning_tokens=3),
        70,
    ),
    "a write that lives for an hour": (
        "/model/amazon.nova-pro-v1:0/converse",
        {
            "inputTokens": 10,
            "outputTokens": 5,
            "cacheWriteInputTokens": 60,
            "cacheDetails": [{"ttl": "1h", "inputTokens": 40}, {"ttl": "5m", "inputTokens": 20}],
        },
        Usage(70, 5, cache_write_tokens=60, cache_write_1h_tokens=40),
        70,
    ),
}


@pytest.mark.parametrize(("path", "sent", "usage", "context_tokens"), REPORTS.values(), ids=REPORTS)
def test_a_guard_and_the_collector_read_a_reply_alike(path, sent, usage, context_tokens):
    body, reply = json.dumps({"usageMetadata" if "gemini" in path else "usage": sent}), Reply()
    find_route("POST", f"http://localhost{path}").format.read_reply(reply, body.encode())
    [step], _ = read_all(span(new_trace(), 0, 1, {"openinference.span.kind": "LLM", "output.value": body}))

    assert (reply.usage, reply.context_tokens) == (usage, context_tokens)
    assert (step.input_tokens, step.output_tokens) == (usage.input_tokens, usage.output_tokens)
    assert (step.cache_read_tokens, step.context_tokens) == (usage.cache_read_tokens, context_tokens)


@pytest.mark.parametrize("count", [-5, 10**15, "many", [1]])
def test_an_impossible_count_is_not_taken_for_a_free_call(count):
    assert not read_usage({"prompt_tokens": 100, "completion_tokens": count}).valid
