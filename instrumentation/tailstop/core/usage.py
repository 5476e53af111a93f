"""The one reader of a model call's token counts, for guards and for the collector.

Providers and tracing libraries disagree on whether the input includes the cache, and whether the output includes
reasoning. A `Usage` always includes both. `read_usage` takes a usage object of any known shape. `reconcile` takes
counts that came one by one, and works out from their sizes and their total what has been left out.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from tailstop.core.events import Usage
from tailstop.core.values import MAX_COUNT, count_of, name_of

# What each count is called by OpenAI, Anthropic, Gemini, Bedrock, LangChain, Langfuse and MLflow, best first.
_NAMES = {
    "input": (
        *("prompt_tokens", "input_tokens", "promptTokenCount", "prompt_token_count", "inputTokens", "input"),
        "total_input_tokens",
    ),
    "tool_input": ("toolUsePromptTokenCount", "tool_use_prompt_token_count"),  # never part of the input
    "output": (
        *("completion_tokens", "output_tokens", "candidatesTokenCount", "candidates_token_count", "outputTokens"),
        *("output", "total_output_tokens"),
    ),
    "reasoning": ("reasoning_tokens", "reasoning", "thinking_tokens"),
    "thoughts": (  # reasoning that is not part of the output
        *("thoughtsTokenCount", "thoughts_token_count", "output_reasoning", "output_reasoning_tokens"),
        "total_thought_tokens",
    ),
    "cache_read": (
        *("cached_tokens", "cache_read_input_tokens", "cache_read", "cachedContentTokenCount"),
        *("cached_content_token_count", "cacheReadInputTokens", "input_cache_read", "input_cached_tokens"),
        *("priority_cache_read", "flex_cache_read", "prompt_cache_hit_tokens"),
    ),
    "cache_write": (
        *("cache_creation_input_tokens", "cache_write_tokens", "cache_creation", "cacheWriteInputTokens"),
        "input_cache_creation",
    ),
    "cache_write_5m": ("ephemeral_5m_input_tokens", "input_cache_creation_5m", "input_ephemeral_5m_input_tokens"),
    "cache_write_1h": (
        *("ephemeral_1h_input_tokens", "input_cache_creation_1h", "input_ephemeral_1h_input_tokens"),
        "cache_creation_input_tokens_above_1hr",
    ),
    "total": ("total_tokens", "totalTokenCount", "total_token_count", "totalTokens", "total"),
    "web_searches": ("web_search_requests",),
}
_MEANINGS = {name: (count, rank) for count, names in _NAMES.items() for rank, name in enumerate(names)}
_NO_COUNTS = dict.fromkeys(_NAMES, 0)
_BILLED_APART = ("compaction", "advisor_message")  # Anthropic's inner passes that its totals leave out
_VERTEX_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}
_MAX_SUM = 4 * MAX_COUNT  # fits the store's 32-bit columns
_MAX_DEPTH = 2


class UsageReport(Struct):
    """What a usage object says."""

    usage: Usage
    context_tokens: int  # the prompt's size, which can be less than the input that is billed
    valid: bool  # False if a count was impossible, and was read as 0
    service_tier: str = ""
    speed: str = ""
    compaction: bool = False


def read_usage(sent: Mapping[str, Any], *, cache_apart: bool | None = None) -> UsageReport:
    """`cache_apart` says whether the input leaves out the cache. Without it, the object's shape decides."""
    cache_apart = _leaves_out_cache(sent) if cache_apart is None else cache_apart
    report = _read_pass(sent, cache_apart)
    if "trafficType" in sent:
        report.service_tier = _VERTEX_TIERS.get(name_of(sent["trafficType"]), "")
    if "service_tier" in sent:
        report.service_tier = name_of(sent["service_tier"]) or report.service_tier
    if "speed" in sent:
        report.speed = name_of(sent["speed"])
    for inner in _objects(sent["iterations"]) if "iterations" in sent else ():
        one = _read_pass(inner, cache_apart)
        if inner.get("type") == "message":
            report.context_tokens = one.context_tokens or report.context_tokens
        elif inner.get("type") in _BILLED_APART:
            pairs = zip(structs.astuple(report.usage), structs.astuple(one.usage), strict=True)
            report.usage = Usage(*(min(sum(pair), _MAX_SUM) for pair in pairs))
            report.valid &= one.valid
            report.compaction |= inner["type"] == "compaction"
    return report


def reconcile(usage: Usage, total: int, *, cache_apart: bool = False) -> Usage:
    """Adds the cache to the input and reasoning to the output, where they were left out. Changes `usage`."""
    usage.cache_write_tokens = max(usage.cache_write_tokens, usage.cache_write_1h_tokens)
    cached = usage.cache_read_tokens + usage.cache_write_tokens
    if cache_apart or cached > usage.input_tokens or total == usage.input_tokens + usage.output_tokens + cached:
        usage.input_tokens += cached
    if usage.reasoning_tokens > usage.output_tokens:
        usage.output_tokens += usage.reasoning_tokens
    if usage.input_tokens:  # some models' reasoning shows only in the total
        usage.output_tokens = max(usage.output_tokens, total - usage.input_tokens)
    return usage


def _read_pass(sent: Mapping[str, Any], cache_apart: bool) -> UsageReport:
    counts = _NO_COUNTS.copy()
    valid = _gather(sent, counts, {}, 0)
    prompt, output = counts["input"] + counts["tool_input"], counts["output"]
    if "total" in sent and counts["total"] == prompt + output:  # a Langfuse object whose details are not extras
        cache_apart = False
    else:
        output += counts["thoughts"]
    for_an_hour = counts["cache_write_1h"]
    for detail in _objects(sent["cacheDetails"]) if "cacheDetails" in sent else ():  # Bedrock's
        for_an_hour += count_of(detail.get("inputTokens")) if detail.get("ttl") == "1h" else 0
    usage = Usage(
        input_tokens=prompt,
        output_tokens=output,
        cache_read_tokens=counts["cache_read"],
        cache_write_tokens=max(counts["cache_write"], counts["cache_write_5m"] + for_an_hour),
        cache_write_1h_tokens=for_an_hour,
        reasoning_tokens=counts["reasoning"] or counts["thoughts"],
        web_searches=counts["web_searches"],
    )
    reconcile(usage, counts["total"], cache_apart=cache_apart)
    return UsageReport(usage, usage.input_tokens - counts["tool_input"], valid)


def _gather(sent: Mapping[str, Any], counts: dict[str, int], ranks: dict[str, tuple[int, int]], depth: int) -> bool:
    """Fills in each count from its best name, nearest the top. False if one was impossible."""
    valid = True
    for name, value in sent.items():
        if not value:
            continue
        if type(value) is dict:
            valid &= depth == _MAX_DEPTH or _gather(value, counts, ranks, depth + 1)
        elif meaning := _MEANINGS.get(name):
            kind, rank = meaning
            if not (count := count_of(value)):
                valid &= value == "0"
            elif kind not in ranks or (rank, depth) < ranks[kind]:
                counts[kind], ranks[kind] = count, (rank, depth)
    return valid


def _leaves_out_cache(sent: Mapping[str, Any]) -> bool:
    """Langfuse's, Bedrock's and Anthropic's do. MLflow uses Anthropic's names for the whole, and adds a total."""
    if "input" in sent or "inputTokens" in sent:
        return True
    signs_of_whole = ("total_tokens", "input_token_details", "input_tokens_details")
    return "input_tokens" in sent and sent.keys().isdisjoint(signs_of_whole)


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
