"""The spans that a guard writes, by the GenAI conventions."""

import time
from itertools import compress
from typing import Any

import msgspec

from tailstop.core import attributes as keys
from tailstop.core.events import Mark, Prompt, Step, ToolCall
from tailstop.core.fingerprints import is_failure
from tailstop.core.identity import own_trace_id
from tailstop.core.redact import scrub, scrub_text
from tailstop.export import Span, new_span_id
from tailstop.guard.charges import StepCharge
from tailstop.guard.scope import Scope
from tailstop.providers.json_body import encode, read_any
from tailstop.providers.routes import Route
from tailstop.providers.types import Message, Reply, RequestedCall

LONGEST_CONTENT_CHARS = 100_000
LONGEST_ERROR_CHARS = 4000
Attributes = dict[str, Any]
_encode_any = msgspec.json.Encoder(enc_hook=repr).encode


def trace_id_of(scope: Scope) -> str:
    return scope.trace_id or own_trace_id(scope.run.id)


def scope_attributes(scope: Scope, guard: str) -> Attributes:
    run = scope.run
    attributes: Attributes = {keys.GUARD: guard, keys.RUN_ID: run.id}
    if run.task:
        attributes[keys.TASK] = run.task
    for name, value in run.labels.items():
        attributes[keys.LABEL + name] = value
    if run.session:
        attributes["gen_ai.conversation.id"] = run.session
    if run.parent_id:
        attributes[keys.PARENT_RUN_ID] = run.parent_id
    if scope.agents:
        attributes |= {"gen_ai.agent.name": scope.agent, keys.WORKER: scope.worker}
    if scope.depth:
        attributes[keys.DEPTH] = scope.depth
    if scope.state:
        attributes[keys.STATE] = scope.state
    if scope.unnamed:
        attributes[keys.UNNAMED] = True
    return attributes


def step_span(
    scope: Scope, guard: str, route: Route, step: Step, charge: StepCharge, reply: Reply, actions: list[str]
) -> Span:
    usage = charge.usage
    attributes = {
        **scope_attributes(scope, guard),
        "gen_ai.operation.name": route.operation,
        "gen_ai.provider.name": route.provider,
        "gen_ai.request.model": step.model,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "server.address": route.host,
        keys.COST_NANOS: step.cost_nanos,
        keys.CONTEXT_TOKENS: step.context_tokens,
    }
    if_any = {
        "gen_ai.response.model": reply.model,
        "gen_ai.response.id": reply.id,
        "gen_ai.response.finish_reasons": reply.finish_reason and [reply.finish_reason],
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "error.type": charge.error,
        keys.ESTIMATED: step.estimated,
        keys.COST_PARTS: charge.cost and list(charge.cost.parts),
        keys.COST_BASIS: charge.basis and _encode_any(charge.basis).decode(),
        keys.BLANK: step.blank,
        keys.TOOLS_ASKED: step.tools_asked,
        keys.COMPACTION: step.compaction,
        keys.USER_MESSAGE: step.user_message,
        keys.REPLY: step.reply,
        keys.ACTIONS: actions,
    }
    attributes.update(compress(if_any.items(), if_any.values()))
    if billed := step.billed:
        attributes[keys.PROMPT] = _encode_any(billed.prompt or Prompt()).decode()
        attributes[keys.CACHE_READ_RATE] = billed.read_rate
    return _span(f"{route.operation} {step.model}".strip(), scope, step, attributes, charge.error, client=True)


def tool_span(scope: Scope, guard: str, call: ToolCall, call_id: str, actions: list[str] | None = None) -> Span:
    attributes = scope_attributes(scope, guard) | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.tool,
        keys.ARGUMENTS: call.arguments,
        keys.RESULT: call.result,
    }
    error = "tool_error" if call.failed or is_failure(call.result) else ""
    if_any = {
        "gen_ai.tool.call.id": call_id,
        "error.type": error,
        keys.COST_NANOS: call.cost_nanos,
        keys.ACTIONS: actions,
    }
    attributes.update(compress(if_any.items(), if_any.values()))
    if call.result_chars is not None:
        attributes[keys.RESULT_CHARS] = call.result_chars
    return _span(f"execute_tool {call.tool}", scope, call, attributes, error)


def mark_span(scope: Scope, guard: str, mark: Mark, refused: str = "") -> Span:
    attributes = scope_attributes(scope, guard)
    if refused:
        attributes[keys.ACTIONS] = [f"delegation: {refused}"]
    else:
        attributes |= {keys.MARK: mark.kind, keys.MARK_NAME: mark.name, keys.MARK_VALUE: mark.value}
    return _span(f"{mark.kind} {mark.name}".strip(), scope, mark, attributes)


def note_span(scope: Scope, guard: str, name: str, fields: Attributes) -> Span:
    """Something that happened in a run just now, and is no call."""
    now = time.time_ns()
    return Span(
        name, trace_id_of(scope), new_span_id(), scope.parent_id, now, now, scope_attributes(scope, guard) | fields
    )


def step_content(new: list[Message], reply: Reply, system: bytes) -> Attributes:
    """`system` is the JSON of a system prompt that stands apart from the messages, or empty."""
    said = Message("assistant", reply.text, reply.asked)
    return ({"gen_ai.system_instructions": shown(read_any(system))} if system not in (b"", b"null") else {}) | {
        "gen_ai.input.messages": encode([_message(message) for message in new if message.role != "assistant"]).decode(),
        "gen_ai.output.messages": encode([_message(said) | {"finish_reason": reply.finish_reason}]).decode(),
    }


def error_message(body: bytes) -> str:
    """What a provider said with an error status."""
    found = _parsed(body[:LONGEST_ERROR_CHARS].decode(errors="replace"))
    while isinstance(found, dict) and (inner := found.get("error") or found.get("message")):
        found = inner
    return shown(found)


def tool_content(arguments: object, result: object) -> Attributes:
    return {"gen_ai.tool.call.arguments": shown(arguments), "gen_ai.tool.call.result": shown(result)}


def shown(value: object) -> str:
    """As text, without credentials, and not too long to store. JSON is rewritten only if it held a credential."""
    if isinstance(value, str) and value.startswith(("{", "[")) and scrub(found := _parsed(value)) != found:
        value = found
    text = scrub_text(value) if isinstance(value, str) else encode(scrub(plain(value))).decode()
    if (over := len(text) - LONGEST_CONTENT_CHARS) > 0:
        half = LONGEST_CONTENT_CHARS // 2  # the newest part of a history is its end
        text = f"{text[:half]}\n… [{over:,} characters were not kept] …\n{text[-half:]}"
    return text.encode(errors="replace").decode()


def plain(value: object) -> object:
    try:
        return read_any(_encode_any(value))
    except (TypeError, ValueError, RecursionError):
        return ascii(value)


def _parsed(text: str) -> object:
    try:
        return read_any(text.encode())
    except ValueError:
        return text


def _message(message: Message) -> Attributes:
    parts: list[Attributes] = [{"type": "text", "content": shown(message.text)}] if message.text else []
    parts += [_call(call) for call in message.asked]
    parts += [{"type": "tool_call_response", "id": one.id, "response": shown(one.text)} for one in message.results]
    return {"role": message.role, "parts": parts}


def _call(call: RequestedCall) -> Attributes:
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": _parsed(shown(call.arguments))}


def _span(
    name: str,
    scope: Scope,
    event: Step | ToolCall | Mark,
    attributes: Attributes,
    error: str = "",
    client: bool = False,
) -> Span:
    ids = trace_id_of(scope), new_span_id(), scope.parent_id
    return Span(name, *ids, event.start_ns, event.end_ns, attributes, error or None, client)
