"""The policies that edit a request: which tools it offers, how much context it carries, and which model gets it."""

from msgspec import Raw, Struct

from tailstop.core.format import percent
from tailstop.core.policies import Escalation, Routing, State
from tailstop.providers.json_body import Json, encode, read_any, read_object
from tailstop.providers.types import Format

_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "mcp_servers", "toolConfig", "tool_config")
_NO_TOOLS = State(tools=[])


class ModelChoice(Struct):
    model: str
    why: str = ""
    escalation: Escalation | None = None


def choose_model(routing: Routing, asked: str, *, state: str, agent: str, blocker: str, used: float) -> ModelChoice:
    """The model for escalation is reached with a blocker, or not at all."""
    stronger = routing.escalation
    if stronger and blocker:
        return ModelChoice(stronger.model, f"escalated for the blocker: {blocker}", stronger)
    if routing.when_low and 1 - used <= routing.when_low.left:
        return ModelChoice(routing.when_low.model, f"{percent(max(1 - used, 0))} of the budget is left")
    if model := routing.states.get(state):
        return ModelChoice(model, f"in state {state}")
    if model := routing.agents.get(agent):
        return ModelChoice(model, f"for agent {agent}")
    return ModelChoice(routing.model, "the task's model") if routing.model else ModelChoice(asked)


def offer_tools(fields: Json, wire: Format, states: dict[str, State], state: str) -> str:
    """Edits the request's fields, and says how. A state that is not declared has no tools."""
    offered = {name: read_any(fields.pop(name)) for name in _TOOL_FIELDS if name in fields}
    withheld = wire.offer(offered, states.get(state, _NO_TOOLS).allows)
    fields |= offered
    return f"state {state} does not offer {', '.join(withheld)}" if withheld else ""


def without_thinking(wire: Format, messages: list[Raw], first: int) -> list[Raw]:
    return [_unsigned(wire, raw) for raw in messages[:first]] + messages[first:]


def _unsigned(wire: Format, raw: Raw) -> Raw:
    message = read_object(raw)
    if message.get("role") != "assistant" or not isinstance(blocks := message.get("content"), list):
        return raw
    kept = [block for block in blocks if not wire.is_signed_thinking(block)]
    return Raw(encode(message | {"content": kept})) if 0 < len(kept) < len(blocks) else raw
