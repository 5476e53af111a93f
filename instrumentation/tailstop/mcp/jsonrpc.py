"""The little of JSON-RPC and MCP that the guard reads and writes. Every other message passes as it came."""

import json
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tailstop.errors import TailstopError
from tailstop.trace_context import MAX_NAME_LENGTH, is_name

MAX_MESSAGE_BYTES = 64 << 20
MAX_DEPTH = 200
PARSE_ERROR, INVALID_REQUEST, INVALID_PARAMS = -32700, -32600, -32602
REFUSED = 1402  # ours, outside the range that JSON-RPC reserves
NOTE_KEY = "tailstop_note"

Message = dict[str, Any]
RequestId = str | int | float


class OwnMessage(Message):
    """A response that the guard wrote in the server's place."""


class BadMessage(TailstopError):
    """What the guard cannot read is not passed on, since a more lenient server might run it unguarded."""

    def __init__(self, code: int, cause: str, request_id: RequestId | None = None) -> None:
        super().__init__(cause)
        self.answer = encode(protocol_error(request_id, code, f"Tailstop: {cause}"))


class ToolRequest(Struct):
    id: RequestId
    name: str
    arguments: Any
    meta: dict[str, Any]
    continues: bool  # it brings the input that the server asked for
    request_state: Any
    as_task: bool = False  # the client expects a task to poll, and could not read a tool's result


class Cancellation(Struct):
    id: RequestId


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def from_client(data: bytes) -> ToolRequest | Cancellation | None:
    try:
        message = _decode(data)
    except (ValueError, RecursionError):
        raise BadMessage(PARSE_ERROR, "the message is not JSON") from None
    if isinstance(message, list) and any(_object(part).get("method") == "tools/call" for part in message):
        raise BadMessage(INVALID_REQUEST, "a tool call cannot be part of a batch")
    method, params = _object(message).get("method"), _object(_object(message).get("params"))
    if method == "tools/call":
        return _tool_request(message.get("id"), params)
    if method == "notifications/cancelled" and isinstance(params.get("requestId"), RequestId):
        return Cancellation(params["requestId"])
    return None


def _tool_request(request_id: object, params: Message) -> ToolRequest:
    if not isinstance(request_id, RequestId):
        raise BadMessage(INVALID_REQUEST, "a tool call needs an id")
    name, state = params.get("name"), params.get("requestState")
    if not isinstance(name, str) or not name or not is_name(name):
        raise BadMessage(INVALID_PARAMS, f"a tool call needs a name of up to {MAX_NAME_LENGTH} characters", request_id)
    if _is_deeper(params, MAX_DEPTH):
        raise BadMessage(INVALID_PARAMS, f"a tool call can be nested at most {MAX_DEPTH} deep", request_id)
    continues = state is not None or params.get("inputResponses") is not None
    arguments, meta = params.get("arguments") or {}, _object(params.get("_meta"))
    return ToolRequest(request_id, name, arguments, meta, continues, state, as_task=params.get("task") is not None)


def response_in(data: bytes) -> Message | None:
    """A server's answer to a request, as opposed to its own requests, notifications and stray output."""
    try:
        message = _object(_decode(data))
    except (ValueError, RecursionError):
        return None
    answers = "method" not in message and ("result" in message or "error" in message)
    return message if answers and isinstance(message.get("id"), RequestId) else None


def result_of(response: Message) -> Message:
    return _object(response.get("result"))


def outcome(response: Message) -> tuple[str, bool]:
    """What the model will read, and whether the call failed."""
    if "error" in response:
        return str(_object(response["error"]).get("message", "")), True
    result = result_of(response)
    content = result.get("content")
    blocks = content if content and isinstance(content, list) else [result.get("structuredContent", result)]
    texts = [text if isinstance(text := _object(block).get("text"), str) else json.dumps(block) for block in blocks]
    return "\n".join(texts), result.get("isError") is True


def tool_error(request_id: RequestId, text: str) -> Message:
    """A result and not a JSON-RPC error, because only a result is sure to reach the model."""
    result = {"content": [{"type": "text", "text": text}], "isError": True, "resultType": "complete"}
    return OwnMessage(jsonrpc="2.0", id=request_id, result=result)


def protocol_error(request_id: RequestId | None, code: int, text: str) -> Message:
    """An id that could not be read is left out, since MCP allows no null there."""
    named = {} if request_id is None else {"id": request_id}
    return OwnMessage(jsonrpc="2.0", **named, error={"code": code, "message": text})


def refusal(request: ToolRequest, text: str) -> Message:
    return protocol_error(request.id, REFUSED, text) if request.as_task else tool_error(request.id, text)


def with_note(response: Message, text: str, fits_schema: Callable[[object], bool]) -> Message:
    """Some clients show the model only `structuredContent`, unless the result is an error."""
    result = result_of(response)
    if not isinstance(result.get("content"), list):
        return response
    if (structured := result.get("structuredContent")) is not None and not result.get("isError"):
        if isinstance(structured, dict) and fits_schema(noted := structured | {NOTE_KEY: text}):
            result = result | {"structuredContent": noted}
        else:
            shown = result["content"] or [{"type": "text", "text": json.dumps(structured)}]
            result = {name: value for name, value in result.items() if name != "structuredContent"}
            result |= {"content": shown, "isError": True}
            text = f"The call succeeded, with the result above. {text}"
    return {**response, "result": {**result, "content": [*result["content"], {"type": "text", "text": text}]}}


def with_meta(request: bytes, meta: Message) -> bytes:
    """A tool call with more in its `_meta`."""
    if not meta:
        return request
    message = _decode(request)
    message["params"]["_meta"] = _object(message["params"].get("_meta")) | meta
    return encode(message)


def cancellation(request_id: RequestId) -> bytes:
    params = {"requestId": request_id, "reason": "Stopped by Tailstop"}
    return encode({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})


def _decode(data: bytes) -> Any:
    """The standard library takes what real peers write and strict parsers refuse: NaN and halves of an emoji."""
    return json.loads(data.decode("utf-8-sig", "replace"))


def _is_deeper(value: object, levels: int) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_is_deeper(part, levels - 1) for part in parts if isinstance(part, dict | list))


def _object(value: object) -> Message:
    return value if isinstance(value, dict) else {}
