"""The list of tools that OpenAI's and Anthropic's requests share: what it may do, and how to take tools out of it."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, reader

# Kinds of tool that the application runs, or that only read. A kind that we do not know may do anything.
_HARMLESS = re.compile(
    r"function|custom|namespace|computer|bash_|text_editor|memory_|local_shell|apply_patch"
    r"|web_search|web_fetch|file_search|tool_search|image_generation|advisor"
)


class Kind(Struct):
    type: str | None = None


_kinds = reader(list[Kind] | None)  # type: ignore[arg-type]


def act_at_provider(tools: Raw) -> bool:
    """Whether the provider may run one of these itself, and change something by that."""
    try:
        kinds = {tool.type for tool in _kinds(tools) or ()} if tools else ()
    except ValueError:
        return False  # the provider will not take them either
    return any(kind and not _HARMLESS.match(kind) for kind in kinds)


def tool_name(tool: Json) -> str:
    """A provider's own tools often have a type and no name."""
    kind = tool.get("type", "")
    inner = tool.get(kind)
    return str(tool.get("name") or (isinstance(inner, dict) and inner.get("name")) or kind)


def offer_listed(fields: Json, allowed: Callable[[str], bool]) -> list[str]:
    """Takes out the tools that are not allowed, and whatever the provider would reject without them. Names them."""
    tools, withheld = fields.get("tools") or [], list[str]()
    kept = _allowed_of(tools, allowed, withheld)
    if not withheld:
        return []
    if not kept:
        for name in ("tools", "tool_choice", "parallel_tool_calls", "mcp_servers"):
            fields.pop(name, None)
        return withheld
    fields["tools"] = kept
    if not any("tool_search" in tool.get("type", "") for tool in kept):
        _load_at_once(kept)
    loaded = [tool for tool in kept if not tool.get("defer_loading")]
    if loaded and "cache_control" in tools[-1]:
        loaded[-1]["cache_control"] = tools[-1]["cache_control"]
    gone = {tool.get("mcp_server_name") for tool in tools} - {tool.get("mcp_server_name") for tool in kept}
    if servers := [server for server in fields.pop("mcp_servers", None) or () if server["name"] not in gone]:
        fields["mcp_servers"] = servers
    if isinstance(fields.get("tool_choice"), dict):
        _narrow_choice(fields, withheld)
    return withheld


def _allowed_of(tools: list[Json], allowed: Callable[[str], bool], withheld: list[str]) -> list[Json]:
    """A namespace is kept whole if it is allowed by its own name, and otherwise with the members that are."""
    kept = []
    for tool in tools:
        if allowed(tool_name(tool)):
            kept.append(tool)
        elif tool.get("type") == "namespace" and (members := _allowed_of(tool["tools"], allowed, withheld)):
            kept.append(tool | {"tools": members})
        else:
            withheld.append(tool_name(tool))
    return kept


def _load_at_once(tools: list[Any]) -> None:
    """A deferred tool is found by a tool search, so with no search left it is offered from the start."""
    for tool in tools:
        tool.pop("defer_loading", None)
        _load_at_once(tool.get("tools") or [])
        if tool.get("type") == "mcp_toolset":
            _load_at_once([tool.get("default_config") or {}, *(tool.get("configs") or {}).values()])


def _narrow_choice(fields: Json, withheld: list[str]) -> None:
    choice = fields["tool_choice"]
    if choice.get("type") == "allowed_tools":
        listing = choice.get("allowed_tools", choice)  # Chat nests it, and Responses does not
        listing["tools"] = [tool for tool in listing["tools"] if tool_name(tool) not in withheld]
        if not listing["tools"]:
            fields["tool_choice"] = "none"
    elif tool_name(choice) in withheld:
        del fields["tool_choice"]
