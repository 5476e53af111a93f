"""A model call's token counts, with the cache inside the input and reasoning inside the output."""

from typing import Any

from msgspec import Struct

from tailstop.core.events import Usage
from tailstop_collector.normalize.dialect import Keys
from tailstop_collector.normalize.values import count_of, first_count, name_of, parsed
from tailstop_collector.otlp.spans import Attributes

# The fields of the usage objects of OpenAI, Anthropic, Gemini, Bedrock, LangChain, Langfuse and MLflow.
_OBJECT = Keys(
    input=("prompt_tokens", "input_tokens", "promptTokenCount", "prompt_token_count", "inputTokens", "input"),
    output=(
        *("completion_tokens", "output_tokens", "candidatesTokenCount", "candidates_token_count"),
        *("outputTokens", "output"),
    ),
    cache_read=(
        *("cached_tokens", "cache_read_input_tokens", "cache_read", "cachedContentTokenCount"),
        *("cached_content_token_count", "cacheReadInputTokens", "input_cache_read", "input_cached_tokens"),
        *("priority_cache_read", "flex_cache_read", "prompt_cache_hit_tokens"),
    ),
    cache_write=(
        *("cache_creation_input_tokens", "cache_write_tokens", "cache_creation", "cacheWriteInputTokens"),
        "input_cache_creation",
    ),
    cache_write_1h=(
        *("ephemeral_1h_input_tokens", "input_cache_creation_1h", "input_ephemeral_1h_input_tokens"),
        "cache_creation_input_tokens_above_1hr",
    ),
    reasoning=(
        *("reasoning_tokens", "reasoning", "thoughtsTokenCount", "thoughts_token_count", "output_reasoning"),
        "output_reasoning_tokens",
    ),
    total=("total_tokens", "totalTokenCount", "total_token_count", "totalTokens", "total"),
    web_searches=("web_search_requests",),
)
_WRITES_5M = ("ephemeral_5m_input_tokens", "input_cache_creation_5m", "input_ephemeral_5m_input_tokens")
_OUTSIDE_OUTPUT = ("thoughtsTokenCount", "thoughts_token_count", "output_reasoning", "output_reasoning_tokens")
_OUTSIDE_INPUT = ("toolUsePromptTokenCount", "tool_use_prompt_token_count")
_BILLED_APART = ("compaction", "advisor_message")  # Anthropic's inner passes that its totals leave out


class Reported(Struct):
    """What a usage object says."""

    usage: Usage
    context_tokens: int
    service_tier: str = ""
    speed: str = ""
    compaction: bool = False


def counted(attributes: Attributes, keys: Keys, model: str = "") -> Usage:
    """From one attribute for each count."""
    read, written = first_count(attributes, keys.cache_read), first_count(attributes, keys.cache_write)
    for_an_hour = first_count(attributes, keys.cache_write_1h)
    written = max(written, for_an_hour)
    prompt, output = first_count(attributes, keys.input), first_count(attributes, keys.output)
    reasoning, total = first_count(attributes, keys.reasoning), first_count(attributes, keys.total)
    if keys.fresh_input and attributes[keys.fresh_input[0]] is not None:
        prompt = first_count(attributes, keys.fresh_input) + read + written
    elif read + written > prompt or total == prompt + output + read + written:
        prompt += read + written
    if reasoning > output or total == prompt + output + reasoning:
        output += reasoning
    elif prompt and total > prompt + output and (not output or "gemini" in model):  # thoughts, in the total alone
        output = total - prompt
    return Usage(prompt, output, read, written, for_an_hour, reasoning, first_count(attributes, keys.web_searches))


def reported(value: Any) -> Reported | None:
    """From a usage object, or its JSON text."""
    if not isinstance(sent := parsed(value), dict):
        return None
    usage = _of_object(sent)
    found = Reported(usage, usage.input_tokens, name_of(sent.get("service_tier")), name_of(sent.get("speed")))
    passes = sent.get("iterations")
    for inner in passes if isinstance(passes, list) else ():
        if isinstance(inner, dict) and inner.get("type") in _BILLED_APART:
            more = _of_object(inner)
            for name in Usage.__struct_fields__:
                setattr(usage, name, min(getattr(usage, name) + getattr(more, name), 4 * 10**9))
            found.compaction |= inner["type"] == "compaction"
    return found


def _of_object(sent: dict[str, Any]) -> Usage:
    fields = _flat(sent)
    split = first_count(fields, _WRITES_5M) + first_count(fields, _OBJECT.cache_write_1h)
    fields["cache_creation_input_tokens"] = max(first_count(fields, _OBJECT.cache_write), split)
    prompt = first_count(fields, _OBJECT.input) + first_count(fields, _OUTSIDE_INPUT)
    output = first_count(fields, _OBJECT.output)
    if "total" not in sent or count_of(sent["total"]) != prompt + output:
        output += first_count(fields, _OUTSIDE_OUTPUT)
        if _leaves_out_cache(sent):
            prompt += first_count(fields, _OBJECT.cache_read) + fields["cache_creation_input_tokens"]
    return counted(fields | {"prompt_tokens": prompt, "completion_tokens": output}, _OBJECT)


def _leaves_out_cache(sent: dict[str, Any]) -> bool:
    """Langfuse's, Bedrock's and Anthropic's do. MLflow uses Anthropic's names for the whole, and adds a total."""
    anthropic = "input_tokens" in sent and not sent.keys() & {
        "total_tokens",
        "input_token_details",
        "input_tokens_details",
    }
    return anthropic or "input" in sent or "inputTokens" in sent


def _flat(sent: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in sent.items():
        if not isinstance(value, dict):
            fields[name] = value or fields.get(name)
        elif depth < 2:
            fields = _flat(value, depth + 1) | {name: value for name, value in fields.items() if value}
    return fields
