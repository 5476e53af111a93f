"""The one reader of a model call's token counts, for guards and for the collector.

Providers and tracing libraries disagree on whether the input includes the cache, and whether the output includes
reasoning. A `Usage` always includes both. `read_usage` takes a usage object of any known shape. `reconcile` takes
counts that came one by one, and works out from their sizes and their total what has been left out.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from tailstop.core.events import NANOS_PER_USD, Pass, Usage
from tailstop.core.values import MAX_COUNT, count_of, name_of

MEDIA = ("audio", "image", "video")
LONG_CACHE_WRITES = "cache_write_12h_tokens"  # the one unit that is not genai-prices'
COUNTS = (
    *("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
    *("reasoning_tokens", "web_searches"),
)

# What each count is called by OpenAI, Anthropic, Gemini, Bedrock, LangChain, Langfuse and MLflow, best first.
_NAMES = {
    "input": (
        *("prompt_tokens", "input_tokens", "promptTokenCount", "prompt_token_count", "inputTokens", "input"),
        "total_input_tokens",
    ),
    # Never part of the input.
    "tool_input": ("toolUsePromptTokenCount", "tool_use_prompt_token_count", "total_tool_use_tokens"),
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
        *("priority_cache_read", "flex_cache_read", "prompt_cache_hit_tokens", "total_cached_tokens"),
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
    "web_searches": ("web_search_requests", "num_search_queries"),
}
_MEANINGS = {name: (count, rank) for count, names in _NAMES.items() for rank, name in enumerate(names)}
_NO_COUNTS = dict.fromkeys(_NAMES, 0)
# The objects that divide a count by its kind of media, and the name of the unit for each kind.
_DETAILS = {
    **dict.fromkeys(("prompt_tokens_details", "input_tokens_details", "input_token_details"), "input_{}_tokens"),
    **dict.fromkeys(("promptTokensDetails", "input_tokens_by_modality"), "input_{}_tokens"),
    **dict.fromkeys(("completion_tokens_details", "output_tokens_details", "output_token_details"), "output_{}_tokens"),
    **dict.fromkeys(("candidatesTokensDetails", "candidates_tokens_details"), "output_{}_tokens"),
    **dict.fromkeys(("responseTokensDetails", "output_tokens_by_modality"), "output_{}_tokens"),
    **dict.fromkeys(("cached_tokens_details", "cacheTokensDetails", "cache_tokens_details"), "cache_{}_read_tokens"),
    "cached_tokens_by_modality": "cache_{}_read_tokens",
}
_MEDIA_NAMES = {name: kind for kind in MEDIA for name in (kind, kind.upper(), f"{kind}_tokens")}
_UNITS = {
    "ttl_12h_tokens": (LONG_CACHE_WRITES,),
    "seconds": ("audio_seconds", "input_audio_seconds"),
    "prompt_audio_seconds": ("audio_seconds", "input_audio_seconds"),
}
_TICKS_PER_NANO = 10  # xAI states a cost in ticks
_MOST_STATED_USD = 1_000_000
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
    region: str = ""


def read_usage(sent: Mapping[str, Any], *, cache_apart: bool | None = None) -> UsageReport:
    """`cache_apart` says whether the input leaves out the cache. Without it, the object's shape decides."""
    cache_apart = _leaves_out_cache(sent) if cache_apart is None else cache_apart
    report = _read_pass(sent, cache_apart)
    if "trafficType" in sent:
        report.service_tier = _VERTEX_TIERS.get(name_of(sent["trafficType"]), "")
    if "service_tier" in sent or "serviceTier" in sent:
        report.service_tier = tier_of(sent.get("service_tier") or sent.get("serviceTier")) or report.service_tier
    if "speed" in sent:
        report.speed = name_of(sent["speed"])
    if "inference_geo" in sent:
        report.region = name_of(sent["inference_geo"])
    if "cost" in sent or "cost_in_usd_ticks" in sent:
        report.usage.stated_nanos = _stated_nanos(sent)
    if "iterations" in sent:
        _read_iterations(report, objects_in(sent["iterations"]), cache_apart)
    return report


def tier_of(name: object) -> str:
    """Google's SDKs may write a tier as `PRIORITY` or `SERVICE_TIER_PRIORITY`."""
    return name_of(name).lower().removeprefix("service_tier_")


def add_pass(usage: Usage, model: str, extra: Usage) -> None:
    """Adds work that the provider's totals leave out."""
    for name in COUNTS:
        setattr(usage, name, min(getattr(usage, name) + getattr(extra, name), _MAX_SUM))
    usage.passes += (Pass(model, extra),)


def without_passes(usage: Usage) -> Usage:
    if not usage.passes:
        return usage
    own = structs.replace(usage, passes=())
    for name in COUNTS:
        setattr(own, name, max(getattr(usage, name) - sum(getattr(one.usage, name) for one in usage.passes), 0))
    return own


def has_long_cache(usage: Usage) -> bool:
    """Whether it wrote to the cache for an hour or more."""
    return usage.cache_write_1h_tokens > 0 or LONG_CACHE_WRITES in (usage.units or ())


def has_details(usage: Usage) -> bool:
    """Whether its price may depend on more than its counts of input, output and cache."""
    extras = usage.cache_write_1h_tokens or usage.reasoning_tokens or usage.web_searches or usage.units or usage.passes
    return bool(extras) or usage.stated_nanos is not None


def add_units(usage: Usage, **units: float) -> None:
    if some := {unit: count for unit, count in units.items() if count}:
        usage.units = (usage.units or {}) | some


def _read_iterations(report: UsageReport, iterations: list[dict[str, Any]], cache_apart: bool) -> None:
    """Anthropic's totals leave out compaction, advisors, and a model that declined midway before a fallback."""
    kinds = [inner.get("type") for inner in iterations]
    answering = "fallback_message" if "fallback_message" in kinds else "message"
    last_model = next((inner.get("model") for inner in reversed(iterations) if inner.get("type") == answering), None)
    for kind, inner in zip(kinds, iterations, strict=True):
        one = _read_pass(inner, cache_apart)
        if kind == answering and (kind == "message" or inner.get("model") == last_model):
            report.context_tokens = one.context_tokens or report.context_tokens
        elif one.usage.output_tokens or kind not in ("message", "fallback_message"):
            add_pass(report.usage, name_of(inner.get("model")), one.usage)
            report.valid &= one.valid
            report.compaction |= kind == "compaction"


def _stated_nanos(sent: Mapping[str, Any]) -> int | None:
    """By OpenRouter, Perplexity or xAI. With the user's own key, OpenRouter's figure is only its fee."""
    usd, details = sent.get("cost"), sent.get("cost_details")
    if isinstance(ticks := sent.get("cost_in_usd_ticks"), int):
        usd = ticks / _TICKS_PER_NANO / NANOS_PER_USD
    amounts = [usd.get("total_cost") if isinstance(usd, dict) else usd]
    if sent.get("is_byok"):
        amounts.append(details.get("upstream_inference_cost") if isinstance(details, dict) else None)
    known = [one for one in amounts if isinstance(one, int | float) and 0 <= one < _MOST_STATED_USD]
    return round(sum(known) * NANOS_PER_USD) if known == amounts else None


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
    units: dict[str, float] = {}
    valid = _gather(sent, counts, {}, units, "", 0)
    prompt, output = counts["input"] + counts["tool_input"], counts["output"]
    if "total" in sent and counts["total"] == prompt + output:  # a Langfuse object whose details are not extras
        cache_apart = False
    else:
        output += counts["thoughts"]
    for_an_hour = counts["cache_write_1h"]
    for detail in objects_in(sent["cacheDetails"]) if "cacheDetails" in sent else ():  # Bedrock's
        for_an_hour += count_of(detail.get("inputTokens")) if detail.get("ttl") == "1h" else 0
    usage = Usage(
        input_tokens=prompt,
        output_tokens=output,
        cache_read_tokens=counts["cache_read"],
        cache_write_tokens=max(counts["cache_write"], counts["cache_write_5m"] + for_an_hour),
        cache_write_1h_tokens=for_an_hour,
        reasoning_tokens=counts["reasoning"] or counts["thoughts"],
        web_searches=counts["web_searches"],
        units=units or None,
    )
    reconcile(usage, counts["total"], cache_apart=cache_apart)
    return UsageReport(usage, usage.input_tokens - counts["tool_input"], valid)


def _gather(
    sent: Mapping[str, Any],
    counts: dict[str, int],
    ranks: dict[str, tuple[int, int]],
    units: dict[str, float],
    inside: str,
    depth: int,
) -> bool:
    """Fills in each count from its best name, nearest the top, and the other units. False if one was impossible."""
    valid = True
    for name, value in sent.items():
        if not value:
            continue
        if type(value) is dict:
            valid &= depth == _MAX_DEPTH or _gather(value, counts, ranks, units, name, depth + 1)
        elif meaning := _MEANINGS.get(name):
            kind, rank = meaning
            if not (count := count_of(value)):
                valid &= value == "0"
            elif kind not in ranks or (rank, depth) < ranks[kind]:
                counts[kind], ranks[kind] = count, (rank, depth)
        elif name in _MEDIA_NAMES and inside in _DETAILS:
            units[_DETAILS[inside].format(_MEDIA_NAMES[name])] = count_of(value)
        elif name in _DETAILS:  # Gemini's are lists
            for item in objects_in(value):
                if media := _MEDIA_NAMES.get(name_of(item.get("modality"))):
                    tokens = item.get("tokenCount") or item.get("token_count") or item.get("tokens")
                    units[_DETAILS[name].format(media)] = count_of(tokens)
        elif name in _UNITS and isinstance(value, int | float) and 0 < value <= MAX_COUNT:
            units.update(dict.fromkeys(_UNITS[name], value))
    return valid


def _leaves_out_cache(sent: Mapping[str, Any]) -> bool:
    """Langfuse's, Bedrock's and Anthropic's do. MLflow uses Anthropic's names for the whole, and adds a total."""
    if "input" in sent or "inputTokens" in sent:
        return True
    signs_of_whole = ("total_tokens", "input_token_details", "input_tokens_details")
    return "input_tokens" in sent and sent.keys().isdisjoint(signs_of_whole)


def objects_in(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
