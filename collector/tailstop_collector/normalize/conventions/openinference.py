"""OpenInference, which Arize's instrumentors write."""

from tailstop.core.values import name_of
from tailstop_collector.normalize.dialect import Dialect, Keys, Role
from tailstop_collector.otlp.spans import ReceivedSpan

KIND = "openinference.span.kind"
_ROLES: dict[str, Role] = {"LLM": "step", "TOOL": "tool", "AGENT": "agent"}


def _role(span: ReceivedSpan) -> Role | None:
    kind, scope = name_of(span.attributes.get(KIND)).upper(), span.source.scope
    if kind == "LLM" and "._prepare" in span.name:  # LlamaIndex gives this kind to methods that call no model
        return "other"
    if kind == "AGENT" and scope.endswith("openai_agents") and "agent.name" not in span.attributes:
        return "other" if span.name == "Agent workflow" or not span.parent_id else "agent"
    if kind == "EMBEDDING" and "llm.token_count.prompt" in span.attributes:
        return "step"
    return _ROLES.get(kind, "other") if kind not in ("", "UNKNOWN") else None


def _speaks(span: ReceivedSpan) -> bool:
    """A span past the limit of 128 attributes may have lost its kind."""
    return any(key.startswith((KIND, "llm.token_count.", "llm.input_messages.")) for key in span.attributes)


DIALECT = Dialect(
    name="openinference",
    speaks=_speaks,
    role=_role,
    keys=Keys(
        agent=("agent.name",),
        model=("llm.response.model_name", "llm.model_name", "embedding.model_name"),
        requested_model=("llm.request.model_name",),
        provider=("llm.provider", "llm.system"),
        input=("llm.token_count.prompt",),
        output=("llm.token_count.completion",),
        cache_read=("llm.token_count.prompt_details.cache_read",),
        cache_write=("llm.token_count.prompt_details.cache_write",),
        reasoning=("llm.token_count.completion_details.reasoning",),
        total=("llm.token_count.total",),
        prompt=("input.value",),
        reply=("output.value",),
        tool=("tool.name",),
        arguments=("input.value",),
        result=("output.value",),
    ),
    numbered_prompt="llm.input_messages.",
    numbered_reply="llm.output_messages.",
)
