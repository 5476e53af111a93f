"""The list of tools as OpenAI and Anthropic both write it."""

from collections.abc import Callable

from tailstop.providers.json_body import Json


def tool_name(tool: Json) -> str:
    """A provider's own tools often have a type and no name."""
    kind = tool.get("type", "")
    inner = tool.get(kind)
    return str(tool.get("name") or (isinstance(inner, dict) and inner.get("name")) or kind)


def offer_listed(fields: Json, allowed: Callable[[str], bool]) -> list[str]:
    tools = fields.get("tools") or []
    withheld = [name for tool in tools if not allowed(name := tool_name(tool))]
    if not withheld:
        return []
    fields["tools"] = kept = [tool for tool in tools if allowed(tool_name(tool))]
    if kept and "cache_control" in tools[-1]:
        kept[-1]["cache_control"] = tools[-1]["cache_control"]
    choice = fields.get("tool_choice")
    if isinstance(choice, dict) and (tool_name(choice) in withheld or choice.get("type") == "allowed_tools"):
        del fields["tool_choice"]
    if not kept:
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            fields.pop(name, None)
    return withheld
