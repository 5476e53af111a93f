"""OpenTelemetry's GenAI conventions, with the spellings of earlier versions. Every span is read by them last."""

from tailstop.core.identity import SESSION_KEYS
from tailstop.core.usage import MEDIA
from tailstop_collector.normalize.dialect import Dialect, Keys, Role

OPERATION = "gen_ai.operation.name"

ROLES: dict[str, Role] = {
    "chat": "step",
    "generate_content": "step",
    "text_completion": "step",
    "completion": "step",
    "chat.completions": "step",
    "chat.streaming_completions": "step",
    "embeddings": "step",
    "embedding": "step",
    "execute_tool": "tool",
    "invoke_agent": "agent",
    "create_agent": "other",
    "invoke_workflow": "other",
    "execute_task": "other",
    "agent_step": "other",
    "execute_event_loop_cycle": "other",
    "invoke_graph": "other",
    "invoke_swarm": "other",
    "orchestrate_tools": "other",
    "retrieval": "other",
}


# The conventions' names for counts of media, and Pydantic AI's, with the unit that each is.
MEDIA_UNITS = {
    name: unit
    for kind in MEDIA
    for name, unit in (
        (f"{kind}.input_tokens", f"input_{kind}_tokens"),
        (f"{kind}.output_tokens", f"output_{kind}_tokens"),
        (f"{kind}.cache_read.input_tokens", f"cache_{kind}_read_tokens"),
        (f"details.input_{kind}_tokens", f"input_{kind}_tokens"),
        (f"details.output_{kind}_tokens", f"output_{kind}_tokens"),
        (f"details.{kind}_prompt_tokens", f"input_{kind}_tokens"),
        (f"details.{kind}_candidates_tokens", f"output_{kind}_tokens"),
    )
}


def _usage(*names: str) -> tuple[str, ...]:
    return tuple(f"gen_ai.usage.{name}" for name in names)


def _counts(*names: str) -> tuple[str, ...]:
    """Earlier versions of Microsoft.Extensions.AI and Semantic Kernel write these under `gen_ai.response`."""
    return (*_usage(*names), *(f"gen_ai.response.{name}" for name in names))


DIALECT = Dialect(
    name="genai",
    speaks=lambda span: True,
    keys=Keys(
        session=SESSION_KEYS,
        agent=("gen_ai.agent.name", "agent_name"),
        worker=("gen_ai.agent.call.id", "gen_ai.agent.id"),
        model=("gen_ai.response.model",),
        requested_model=("gen_ai.request.model",),
        provider=("gen_ai.provider.name", "gen_ai.system"),
        address=("server.address", "gen_ai.openai.api_base"),
        service_tier=(
            "openai.response.service_tier",
            "gen_ai.openai.response.service_tier",
            "gen_ai.response.service_tier",
            "anthropic.response.service_tier",
        ),
        speed=("anthropic.response.speed", "anthropic.usage.speed"),
        response_id=("gen_ai.response.id",),
        input=_counts("input_tokens", "prompt_tokens"),
        output=_counts("output_tokens", "completion_tokens"),
        cache_read=_usage(
            "cache_read.input_tokens",
            "cache_read_input_tokens",
            "cache_read_tokens",
            "cached_tokens",
            "input_tokens.cached",
            "details.cache_read_tokens",
            "details.cache_read_input_tokens",
            "details.cached_tokens",
        ),
        cache_write=_usage(
            "cache_write.input_tokens",
            "cache_creation.input_tokens",
            "cache_creation_input_tokens",
            "cache_write_input_tokens",
            "cache_write_tokens",
            "input_tokens.cache_write",
            "details.cache_write_tokens",
            "details.cache_creation_input_tokens",
        ),
        cache_write_1h=("anthropic.usage.cache_creation.ephemeral_1h_input_tokens",),
        reasoning=_usage("reasoning.output_tokens", "reasoning_tokens", "thoughts_tokens", "details.thoughts_tokens"),
        total=_usage("total_tokens"),
        web_searches=(
            "anthropic.usage.server_tool_use.web_search_requests",
            *_usage("web_searches", "details.web_search_requests"),
        ),
        media=_usage(*MEDIA_UNITS),
        usage=_usage("raw"),
        prompt=("gen_ai.input.messages", "gen_ai.prompt", "gcp.vertex.agent.llm_request"),
        reply=("gen_ai.output.messages", "gen_ai.completion", "gcp.vertex.agent.llm_response"),
        tool=("gen_ai.tool.name",),
        arguments=("gen_ai.tool.call.arguments", "tool_arguments", "gcp.vertex.agent.tool_call_args"),
        result=(
            "gen_ai.tool.call.result",
            "anthropic.tool_result.content",
            "tool_response",
            "gcp.vertex.agent.tool_response",
        ),
    ),
    numbered_prompt="gen_ai.prompt.",
    numbered_reply="gen_ai.completion.",
)
