"""Amazon Bedrock's Converse."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from tailstop.providers.json_body import Json, encode, read_object, reader, with_inner_field
from tailstop.providers.types import ABSENT, Format, Message, Reply, Request, RequestedCall, Result, Rewrite


class Inference(Struct, rename="camel"):
    max_tokens: int | None = None


class ModelFields(Struct):
    """Each maker has its own shapes: `reasoning_config` is an object for Claude, and a word for DeepSeek and Qwen."""

    thinking: Any = None
    reasoning_config: Any = None

    def thinking_tokens(self) -> int:
        thinking = self.thinking or self.reasoning_config
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        return budget if isinstance(budget, int) else 0


class Tier(Struct):
    type: str = ""


class Body(Struct, rename="camel"):
    messages: list[Raw] = []
    system: Raw = ABSENT
    tool_config: Raw = ABSENT
    inference_config: Inference | None = None
    additional_model_request_fields: ModelFields | None = None
    service_tier: Tier | None = None


class ToolBlock(Struct, rename="camel"):
    tool_use_id: str = ""
    name: str = ""
    input: Any = ""


class Block(Struct, rename="camel"):
    text: str = ""
    tool_use: ToolBlock | None = None
    tool_result: Any = None


class WireMessage(Struct):
    role: str = ""
    content: list[Block] = []

    def text(self) -> str:
        return "".join([block.text for block in self.content])

    def asked(self) -> list[RequestedCall]:
        return [
            RequestedCall(use.tool_use_id, use.name, use.input) for block in self.content if (use := block.tool_use)
        ]


class Output(Struct):
    message: WireMessage | None = None


class Response(Struct, rename="camel"):
    """A whole reply, or any one event of a stream."""

    output: Output | None = None
    start: Block | None = None
    delta: Block | None = None
    stop_reason: str = ""
    usage: Json | None = None
    service_tier: Tier | None = None


_body, _message, _response = reader(Body), reader(WireMessage), reader(Response)


class Converse(Format):
    caches_any_prefix = False

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        fields = wire.additional_model_request_fields or ModelFields()
        return Request(
            body=body,
            messages=wire.messages,
            system=wire.system,
            tools=wire.tool_config,
            output_limit=(wire.inference_config or Inference()).max_tokens,
            least_output=fields.thinking_tokens() + 16,
            effects=b'"systemTool"' in bytes(wire.tool_config),
            cache_write="" if b'"cachePoint"' not in body else "1h" if b'"1h"' in body else "5m",
            service_tier=(wire.service_tier or Tier()).type,
        )

    def message(self, raw: Raw) -> Message:
        wire = _message(raw)
        if wire.role == "assistant":
            return Message("assistant", wire.text(), wire.asked())
        results = [_result(block.tool_result) for block in wire.content if isinstance(block.tool_result, dict)]
        return Message("tool" if results else "user", wire.text(), results=results)

    def read_reply(self, reply: Reply, body: bytes) -> None:
        self.read_event(reply, body)
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        response = _response(data)
        if response.output and (message := response.output.message):
            reply.texts, reply.asked = [message.text()], message.asked()
        if response.start and (use := response.start.tool_use):
            reply.asked.append(RequestedCall(use.tool_use_id, use.name, ""))
        if delta := response.delta:
            reply.texts.append(delta.text)
            if delta.tool_use and reply.asked:
                reply.asked[-1].arguments = f"{reply.asked[-1].arguments}{delta.tool_use.input}"
        if response.stop_reason:
            reply.finish_reason, reply.at_limit = response.stop_reason, response.stop_reason == "max_tokens"
        if usage := response.usage:
            reply.ended, reply.service_tier = True, (response.service_tier or Tier()).type
            reply.take_usage(usage, cache_apart=True)
        return False

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        return with_inner_field(body, "inferenceConfig", {"maxTokens": tokens})

    def prefers_advice_inside(self, model: str) -> bool:
        return "anthropic." not in model

    def with_advice(self, messages: list[Raw], text: str) -> list[Raw]:
        """Roles must alternate, so the text joins the last message."""
        last = read_object(messages[-1])
        return [*messages[:-1], Raw(encode(last | {"content": [*last.get("content", ()), {"text": text}]}))]

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        for block in message["content"]:
            if (result := block.get("toolResult")) and (text := rewrite(_result(result))) is not None:
                result["content"] = [{"text": text}]

    def is_signed_thinking(self, block: Json) -> bool:
        return "reasoningContent" in block

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        """Converse needs at least one tool once the transcript has calls, and has no way to forbid them all."""
        config = fields.get("toolConfig") or {}
        tools = config.get("tools") or []
        withheld = [name for tool in tools if (name := _name(tool)) and not allowed(name)]
        if withheld:
            kept = [tool for tool in tools if _name(tool) not in withheld]
            if not any(map(_name, kept)):
                fields["toolConfig"] = {"tools": [_NO_TOOL]}
            elif config.get("toolChoice", {}).get("tool", {}).get("name") in withheld:
                fields["toolConfig"] = {"tools": kept}
            else:
                config["tools"] = kept
        return withheld


_NO_TOOL = {
    "toolSpec": {
        "name": "no_tool",
        "description": "No tool is available now. Never call this one.",
        "inputSchema": {"json": {"type": "object"}},
    }
}


def _name(tool: Json) -> str:
    """A cache point is listed among the tools, and has no name."""
    return str((tool.get("toolSpec") or tool.get("systemTool") or {}).get("name", ""))


def _result(block: Json) -> Result:
    return Result.of(str(block.get("toolUseId") or ""), block.get("content"), block.get("status") == "error")
