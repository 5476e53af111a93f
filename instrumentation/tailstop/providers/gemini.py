"""Gemini's generateContent, on Google AI and Vertex AI. A request may spell its fields in either case."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct, field

from tailstop.core.hosted_tools import grounding_fees
from tailstop.core.usage import tier_of
from tailstop.providers.json_body import Json, encode, reader, result_text, with_inner_field
from tailstop.providers.types import ABSENT, Format, Message, Reply, Request, RequestedCall, Result, Rewrite

_SERVER_TOOL = re.compile(rb'(?i)"(?:google_?search|google_?maps|url_?context|code_?execution|file_?search|retrieval")')
_ACTING_TOOL = re.compile(rb'"(?:codeExecution|code_execution|mcpServers|mcp_servers)":')


class Generation(Struct):
    limit: int | None = field(default=None, name="maxOutputTokens")
    choices: int | None = field(default=None, name="candidateCount")
    max_output_tokens: int | None = None
    candidate_count: int | None = None


class Body(Struct):
    contents: list[Raw] | Json
    tools: Raw = ABSENT
    system: Raw = field(default=ABSENT, name="systemInstruction")
    generation: Generation | None = field(default=None, name="generationConfig")
    cache: str | None = field(default=None, name="cachedContent")
    continuation: Raw = field(default=ABSENT, name="continuationToken")
    continuation_token: Raw = ABSENT
    system_instruction: Raw = ABSENT
    generation_config: Generation | None = None
    cached_content: str | None = None
    tier: str | None = field(default=None, name="serviceTier")
    service_tier: str | None = None


class Function(Struct):
    name: str = ""
    id: str | None = None
    args: Any = None
    response: Any = None


class Part(Struct):
    text: str | None = None
    thought: bool | None = None
    call: Function | None = field(default=None, name="functionCall")
    result: Function | None = field(default=None, name="functionResponse")
    function_call: Function | None = None
    function_response: Function | None = None


class Content(Struct):
    role: str | None = None
    parts: list[Part] | None = None

    def text(self) -> str:
        return "".join([part.text for part in self.parts or () if part.text and not part.thought])

    def asked(self) -> list[RequestedCall]:
        calls = [call for part in self.parts or () if (call := part.call or part.function_call)]
        return [RequestedCall(call.id or "", call.name, call.args or {}) for call in calls]


class Grounding(Struct, rename="camel"):
    web_search_queries: list[str] = []


class Candidate(Struct, rename="camel"):
    index: int = 0
    content: Content | None = None
    finish_reason: str = ""
    grounding_metadata: Grounding | None = None


class Feedback(Struct, rename="camel"):
    block_reason: str = ""


class Response(Struct, rename="camel"):
    response_id: str = ""
    model_version: str = ""
    candidates: list[Candidate] = []
    usage_metadata: Json | None = None
    prompt_feedback: Feedback | None = None
    error: Any = None


_body, _content, _response, _responses = reader(Body), reader(Content), reader(Response), reader(list[Response])


class Gemini(Format):
    operation = "generate_content"
    transcript_field = "contents"

    def request(self, body: bytes) -> Request:
        wire = _body(body)
        generation = wire.generation or wire.generation_config or Generation()
        outer = "generation_config" if wire.generation_config else "generationConfig"
        inner = "maxOutputTokens" if generation.max_output_tokens is None else "max_output_tokens"
        return Request(
            body=body,
            messages=wire.contents if isinstance(wire.contents, list) else [Raw(encode(wire.contents))],
            system=wire.system or wire.system_instruction,
            tools=wire.tools,
            output_limit=generation.limit or generation.max_output_tokens,
            limit_field=f"{outer}.{inner}",
            choices=generation.choices or generation.candidate_count or 1,
            effects=bool(wire.tools and _ACTING_TOOL.search(wire.tools)),
            resumes=bool(wire.continuation or wire.continuation_token),
            service_tier=tier_of(wire.tier or wire.service_tier),
            cache=wire.cache or wire.cached_content or "",
            server_tools=bool(wire.tools and _SERVER_TOOL.search(wire.tools)),
        )

    def message(self, raw: Raw) -> Message:
        content = _content(raw)
        if content.role == "model":
            return Message("assistant", content.text(), content.asked())
        functions = [result for part in content.parts or () if (result := part.result or part.function_response)]
        results = [_result(function.id, function.name, function.response) for function in functions]
        return Message("tool" if results else "user", content.text(), results=results)

    def read_reply(self, reply: Reply, body: bytes) -> None:
        """Without `alt=sse`, a stream is one JSON array."""
        for response in _responses(body) if body.lstrip().startswith(b"[") else [_response(body)]:
            _fold(reply, response)
        reply.ended = True

    def read_event(self, reply: Reply, data: bytes) -> bool:
        _fold(reply, _response(data))
        return False

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        outer, inner = request.limit_field.split(".")
        return with_inner_field(body, outer, {inner: tokens})

    def with_advice(self, messages: list[Raw], text: str) -> list[Raw]:
        return [*messages, Raw(encode({"role": "user", "parts": [{"text": text}]}))]

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:
        for part in message["parts"]:
            if function := part.get("functionResponse") or part.get("function_response"):
                result = _result(function.get("id"), function.get("name", ""), function.get("response"))
                if (text := rewrite(result)) is not None:
                    function["response"] = {"error" if result.failed else "result": text}

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        withheld: list[str] = []
        tools = fields.get("tools") or []
        tools = tools if isinstance(tools, list) else [tools]
        for tool in tools:
            for kind, declared in list(tool.items()):
                if kind in ("functionDeclarations", "function_declarations"):
                    withheld += [function["name"] for function in declared if not allowed(function["name"])]
                    tool[kind] = [function for function in declared if allowed(function["name"])]
                elif not allowed(kind):
                    withheld.append(kind)
                    tool[kind] = []
                if tool[kind] == []:
                    del tool[kind]
        if withheld:
            fields["tools"] = [tool for tool in tools if tool]
            _narrow_choice(fields, withheld)
        return withheld


def _narrow_choice(fields: Json, withheld: list[str]) -> None:
    """A choice that names a tool which is no longer declared would be rejected, and dropping it would widen it."""
    if not fields["tools"]:
        for name in ("tools", "toolConfig", "tool_config"):
            fields.pop(name, None)
        return
    config = fields.get("toolConfig") or fields.get("tool_config") or {}
    calling = config.get("functionCallingConfig") or config.get("function_calling_config") or {}
    for name in ("allowedFunctionNames", "allowed_function_names"):
        if calling.get(name):
            calling[name] = [function for function in calling[name] if function not in withheld]
            if not calling[name]:
                del calling[name]
                calling["mode"] = "NONE"
    if not any(kind.startswith("function") for tool in fields["tools"] for kind in tool):
        config.pop("functionCallingConfig", None)
        config.pop("function_calling_config", None)


def _result(call_id: str | None, name: str, response: object) -> Result:
    """The SDKs wrap what a function returns in an object of one field."""
    if isinstance(response, dict) and len(response) == 1 and response.keys() <= {"result", "output", "error"}:
        [(kind, value)] = response.items()
        return Result(call_id or "", result_text(value), kind == "error" and bool(value), name)
    return Result(call_id or "", encode(response).decode(), name=name)


def _fold(reply: Reply, response: Response) -> None:
    reply.id, reply.model = response.response_id or reply.id, response.model_version or reply.model
    searches = reply.usage.web_searches if reply.usage else 0
    for candidate in response.candidates:
        reply.media |= candidate.finish_reason == "CONTINUATION"  # a part that is all thought is no blank answer
        reply.at_limit |= candidate.finish_reason == "MAX_TOKENS"
        if candidate.grounding_metadata:
            searches = max(searches, grounding_fees(reply.model, candidate.grounding_metadata.web_search_queries))
        if candidate.index == 0:
            reply.finish_reason = candidate.finish_reason or reply.finish_reason
            if candidate.content:
                reply.texts.append(candidate.content.text())
                reply.asked += candidate.content.asked()
                reply.media |= any(part.text is None for part in candidate.content.parts or ())
    if response.prompt_feedback:
        reply.finish_reason = response.prompt_feedback.block_reason or reply.finish_reason
    if response.error:
        reply.error = "provider_error"
    if (usage := response.usage_metadata) and usage.get("promptTokenCount"):
        reply.take_usage(usage, web_searches=searches)
        reply.ended = bool(reply.finish_reason)
