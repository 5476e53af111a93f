"""The Vercel AI SDK up to version 6. Later versions follow the GenAI conventions."""

from tailstop.core.values import name_of, parsed
from tailstop_collector.normalize.dialect import SESSION_NAMES, Dialect, Keys, Role, has
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

_OPERATION = "ai.operationId"
_FRESH = "ai.usage.inputTokenDetails.noCacheTokens"


def _role(span: ReceivedSpan) -> Role:
    operation = name_of(span.attributes[_OPERATION])
    if operation.endswith((".doStream", ".doGenerate", ".doEmbed")):
        return "step"
    if operation == "ai.toolCall":
        return "tool"
    return "agent" if operation.endswith(("Text", "Object")) else "other"


def _anthropic_cache(span: ReceivedSpan) -> Attributes:
    """Before version 6 Anthropic's counts were passed on as they came: without the cache."""
    metadata = parsed(span.attributes.get("ai.response.providerMetadata"))
    anthropic = metadata.get("anthropic") if isinstance(metadata, dict) else None
    if not isinstance(anthropic, dict):
        return {}
    return {
        _FRESH: span.attributes.get("ai.usage.inputTokens", span.attributes.get("ai.usage.promptTokens")),
        "gen_ai.usage.cache_read.input_tokens": anthropic.get("cacheReadInputTokens"),
        "gen_ai.usage.cache_write.input_tokens": anthropic.get("cacheCreationInputTokens"),
        "gen_ai.usage.raw": anthropic.get("usage"),
    }


ANTHROPIC_BEFORE_6 = Dialect(
    name="vercel",
    speaks=lambda span: "ai.response.providerMetadata" in span.attributes and _FRESH not in span.attributes,
    restate=_anthropic_cache,
)

DIALECT = Dialect(
    name="vercel",
    speaks=has(_OPERATION),
    role=_role,
    keys=Keys(
        session=tuple(f"ai.telemetry.metadata.{name}" for name in SESSION_NAMES),
        agent=("ai.telemetry.functionId",),
        model=("ai.response.model",),
        requested_model=("ai.model.id",),
        provider=("ai.model.provider",),
        response_id=("ai.response.id",),
        input=("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
        fresh_input=(_FRESH,),
        output=("ai.usage.outputTokens", "ai.usage.completionTokens"),
        cache_read=("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        cache_write=("ai.usage.inputTokenDetails.cacheWriteTokens",),
        reasoning=("ai.usage.outputTokenDetails.reasoningTokens", "ai.usage.reasoningTokens"),
        total=("ai.usage.totalTokens",),
        prompt=("ai.prompt.messages",),
        reply=("ai.response.toolCalls", "ai.response.text", "ai.response.object"),
        tool=("ai.toolCall.name",),
        arguments=("ai.toolCall.args", "ai.toolCall.input"),
        result=("ai.toolCall.result", "ai.toolCall.output"),
    ),
)
