"""Work that a provider's own tools do inside a call: what a request allows, and what its reply says was done."""

from collections.abc import Mapping, Sequence
from typing import Any

from tailstop.core.events import Usage
from tailstop.core.usage import add_pass, add_units, objects_in, read_usage
from tailstop.core.values import count_of, name_of

DEFAULT_IMAGE_MODEL = "gpt-image-1"
PICTURE_TOKENS = 6_240  # the largest of that model
PICTURE_PROMPT_TOKENS = 1_000
ADVICE_TOKENS = 8_192  # for an advisor with no `max_tokens`
SEARCHES = 5  # for a search tool with no `max_uses`


def most_usage(tools: object, prompt_tokens: int) -> Usage:
    """What to hold for a request's hosted tools. One with no limit on its uses is taken to be used as is usual."""
    most, searches = Usage(), 0
    for tool in objects_in(tools):
        kind, uses = name_of(tool.get("type")), count_of(tool.get("max_uses"))
        if kind.startswith("web_search"):
            searches += uses or SEARCHES
        elif kind == "file_search":
            add_units(most, storage_searches=SEARCHES)
        elif kind == "image_generation":
            add_pass(most, _image_model([tool]), _pictures(1))
        elif kind.startswith("advisor"):
            answer = Usage(prompt_tokens, count_of(tool.get("max_tokens")) or ADVICE_TOKENS)
            for _ in range(min(uses or 1, 100)):
                add_pass(most, name_of(tool.get("model")), answer)
    most.web_searches = searches or SEARCHES
    return most


def add_used(usage: Usage, calls: Sequence[tuple[str, Any]], tool_usage: object, tools: object) -> bool:
    """Adds a Responses reply's hosted tools, which its `usage` leaves out. True if some of it had to be guessed.

    `calls` are the type and action of each item of its output, and `tools` are the request's.
    """
    kinds = [kind for kind, _ in calls]
    searches, drawn = (_inner(tool_usage, name) for name in ("web_search", "image_gen"))
    if "num_requests" in searches:
        usage.web_searches = count_of(searches["num_requests"])
    elif not usage.web_searches:  # opening a page is free
        actions = [action for kind, action in calls if kind == "web_search_call"]
        usage.web_searches = sum(not isinstance(one, dict) or one.get("type", "search") == "search" for one in actions)
    add_units(
        usage, storage_searches=kinds.count("file_search_call"), code_executions=kinds.count("code_interpreter_call")
    )
    reported = read_usage(drawn, cache_apart=False).usage
    if reported.output_tokens:
        add_pass(usage, _image_model(tools), as_pictures(reported))
    elif pictures := kinds.count("image_generation_call"):
        add_pass(usage, _image_model(tools), _pictures(pictures))
        return True
    return False


def grounding_fees(model: str, queries: Sequence[object]) -> int:
    """The searches that Gemini bills: one for a prompt before Gemini 3, and since then one for each query."""
    count = sum(map(bool, queries))
    return min(count, 1) if "gemini-1." in model or "gemini-2." in model else count


def add_grounding(usage: Usage, model: str, candidates: object) -> None:
    """From a Gemini reply as JSON, in either spelling."""
    for candidate in objects_in(candidates):
        grounding = _inner(candidate, "groundingMetadata") or _inner(candidate, "grounding_metadata")
        if isinstance(queries := grounding.get("webSearchQueries") or grounding.get("web_search_queries"), list):
            usage.web_searches = max(usage.web_searches, grounding_fees(model, queries))


def as_pictures(usage: Usage) -> Usage:
    """An image model's output is pictures, unless it says how much of it is."""
    if "output_image_tokens" not in (usage.units or ()):
        add_units(usage, output_image_tokens=usage.output_tokens)
    return usage


def _pictures(count: int) -> Usage:
    return as_pictures(Usage(count * PICTURE_PROMPT_TOKENS, count * PICTURE_TOKENS))


def _image_model(tools: object) -> str:
    named = (name_of(tool.get("model")) for tool in objects_in(tools) if tool.get("type") == "image_generation")
    return next(named, "") or DEFAULT_IMAGE_MODEL


def _inner(outer: object, name: str) -> Mapping[str, Any]:
    return inner if isinstance(outer, dict) and isinstance(inner := outer.get(name), dict) else {}
