"""The fake provider's answers in each wire format, whole and streamed."""

import json
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from tests.support.provider_script import BYTES_PER_TOKEN

CREATED = 1_790_000_000


def data(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


def event(kind, **payload):
    return f"event: {kind}\n".encode() + data({"type": kind, **payload})


def reported(answer, key, usage):
    return {key: usage} if answer.reports_usage else {}


def chat_usage(answer):
    usage = {
        "prompt_tokens": answer.input_tokens,
        "completion_tokens": answer.output_tokens,
        "total_tokens": answer.input_tokens + answer.output_tokens,
        "prompt_tokens_details": {
            "cached_tokens": answer.cache_read_tokens,
            "cache_write_tokens": answer.cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
    return reported(answer, "usage", usage)


def chat_head(request, answer, kind):
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": CREATED, "model": request.model}


def chat_calls(answer):
    return [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for id, name, arguments in answer.tool_calls
    ]


def chat(request, answer):
    message = {"role": "assistant", "content": answer.text}
    if answer.tool_calls:
        message |= {"content": answer.text or None, "tool_calls": chat_calls(answer)}
    choice = {"message": message, "finish_reason": answer.ending("stop", "tool_calls", "length")}
    choices = [{"index": index, **choice} for index in range(request.json.get("n") or 1)]
    return {**chat_head(request, answer, "chat.completion"), "choices": choices, **chat_usage(answer)}


def chat_stream(request, answer):
    head = chat_head(request, answer, "chat.completion.chunk")
    with_usage = (request.json.get("stream_options") or {}).get("include_usage")

    def chunk(delta, ending=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": ending}]
        return data({**head, "choices": choices, **({"usage": None} if with_usage else {})})

    yield chunk({"role": "assistant", "content": ""})
    yield from (chunk({"content": word}) for word in answer.words)
    for index, call in enumerate(chat_calls(answer)):
        yield chunk({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        for piece in halves(call["function"]["arguments"]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    yield chunk({}, answer.ending("stop", "tool_calls", "length"))
    if with_usage and answer.reports_usage:
        yield data({**head, "choices": [], **chat_usage(answer)})
    yield b"data: [DONE]\n\n"


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def responses(request, answer):
    part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
    message = {"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]}
    calls = [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": json.dumps(arguments)}
        | (dict(zip(("namespace", "name"), name.split("."), strict=True)) if "." in name else {})
        for id, name, arguments in answer.tool_calls
    ]
    items = [message, *calls] if answer.text or not calls else calls
    usage = {
        "input_tokens": answer.input_tokens,
        "output_tokens": answer.output_tokens,
        "total_tokens": answer.input_tokens + answer.output_tokens,
        "input_tokens_details": {
            "cached_tokens": answer.cache_read_tokens,
            "cache_write_tokens": answer.cache_write_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
    }
    return {
        "id": f"resp_{answer.id}",
        "object": "response.compaction" if request.route.endswith("/compact") else "response",
        "created_at": CREATED,
        "model": request.model,
        "status": answer.ending("completed", "completed", "incomplete"),
        "incomplete_details": {"reason": "max_output_tokens"} if answer.cut_short else None,
        "output": [{**item, "status": "completed"} for item in items],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        **reported(answer, "usage", usage),
    }


def responses_stream(request, answer):
    for number, (kind, payload) in enumerate(responses_events(responses(request, answer), answer)):
        yield event(f"response.{kind}", sequence_number=number, **payload)


def responses_events(whole, answer):
    yield "created", {"response": {**whole, "status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(whole["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            at["content_index"] = 0
            yield "output_item.added", {"output_index": index, "item": {**item, "content": []}}
            yield "content_part.added", {**at, "part": {**item["content"][0], "text": ""}}
            yield from (("output_text.delta", {**at, "delta": word, "logprobs": []}) for word in answer.words)
            yield "output_text.done", {**at, "text": answer.text, "logprobs": []}
            yield "content_part.done", {**at, "part": item["content"][0]}
        else:
            yield "output_item.added", {"output_index": index, "item": {**item, "arguments": ""}}
            yield from (("function_call_arguments.delta", {**at, "delta": part}) for part in halves(item["arguments"]))
            yield "function_call_arguments.done", {**at, "name": item["name"], "arguments": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield whole["status"], {"response": whole}


def embeddings(request, answer):
    count = len(request.messages) if isinstance(request.messages, list) else 1
    vectors = [{"object": "embedding", "index": index, "embedding": [0.25, 0.5]} for index in range(count)]
    usage = {"prompt_tokens": answer.input_tokens, "total_tokens": answer.input_tokens}
    return {"object": "list", "model": request.model, "data": vectors, **reported(answer, "usage", usage)}


def anthropic(request, answer):
    text = [{"type": "text", "text": answer.text}] if answer.text else []
    calls = [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in answer.tool_calls]
    usage = {
        "input_tokens": answer.fresh_tokens,
        "cache_read_input_tokens": answer.cache_read_tokens,
        "cache_creation_input_tokens": answer.cache_write_tokens,
        "output_tokens": answer.output_tokens,
    }
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": text + calls,
        "stop_reason": answer.ending("end_turn", "tool_use", "max_tokens"),
        "stop_sequence": None,
        **reported(answer, "usage", usage),
    }


def anthropic_stream(request, answer):
    whole = anthropic(request, answer)
    usage = whole.get("usage", {})
    so_far = reported(answer, "usage", {**usage, "output_tokens": 1})
    yield event("message_start", message={**whole, "content": [], "stop_reason": None, **so_far})
    yield event("ping")
    for index, block in enumerate(whole["content"]):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in answer.words]
        else:
            pieces = halves(json.dumps(block["input"]))
            empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield event("content_block_start", index=index, content_block=block | empty)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield event("message_delta", delta=ending, **reported(answer, "usage", usage))
    yield event("message_stop")


def gemini_chunk(request, answer, parts, **ending):
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}, **ending}
    return {"candidates": [candidate], "modelVersion": request.model, "responseId": answer.id}


def gemini(request, answer, text=None):
    text = answer.text if text is None else text
    calls = [{"functionCall": {"name": name, "args": arguments}} for _, name, arguments in answer.tool_calls]
    parts = [{"text": text}, *calls] if text or not calls else calls
    usage = {
        "promptTokenCount": answer.input_tokens,
        "cachedContentTokenCount": answer.cache_read_tokens,
        "candidatesTokenCount": answer.output_tokens - answer.reasoning_tokens,
        "thoughtsTokenCount": answer.reasoning_tokens,
        "totalTokenCount": answer.input_tokens + answer.output_tokens,
    }
    chunk = gemini_chunk(request, answer, parts, finishReason=answer.ending("STOP", "STOP", "MAX_TOKENS"))
    return chunk | reported(answer, "usageMetadata", usage)


def gemini_stream(request, answer):
    *words, last = answer.words or [""]
    yield from (data(gemini_chunk(request, answer, [{"text": word}])) for word in words)
    yield data(gemini(request, answer, last))


def converse(request, answer):
    text = [{"text": answer.text}] if answer.text else []
    calls = [{"toolUse": {"toolUseId": id, "name": name, "input": given}} for id, name, given in answer.tool_calls]
    usage = {
        "inputTokens": answer.fresh_tokens,
        "cacheReadInputTokens": answer.cache_read_tokens,
        "cacheWriteInputTokens": answer.cache_write_tokens,
        "outputTokens": answer.output_tokens,
        "totalTokens": answer.input_tokens + answer.output_tokens,
    }
    return {
        "output": {"message": {"role": "assistant", "content": text + calls}},
        "stopReason": answer.ending("end_turn", "tool_use", "max_tokens"),
        "metrics": {"latencyMs": 1},
        **reported(answer, "usage", usage),
    }


def frame(kind, **payload):
    """One message of Amazon's binary event stream."""
    named = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in named.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", len(headers) + len(body) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


def converse_stream(request, answer):
    whole = converse(request, answer)
    yield frame("messageStart", role="assistant")
    for index, block in enumerate(whole["output"]["message"]["content"]):
        if call := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": call["toolUseId"], "name": call["name"]}}
            yield frame("contentBlockStart", contentBlockIndex=index, start=start)
            deltas = [{"toolUse": {"input": piece}} for piece in halves(json.dumps(call["input"]))]
        else:
            deltas = [{"text": word} for word in answer.words]
        yield from (frame("contentBlockDelta", contentBlockIndex=index, delta=delta) for delta in deltas)
        yield frame("contentBlockStop", contentBlockIndex=index)
    yield frame("messageStop", stopReason=whole["stopReason"])
    yield frame("metadata", metrics=whole["metrics"], **reported(answer, "usage", whole.get("usage")))


def token_count_body(request):
    return dict.fromkeys(["input_tokens", "inputTokens", "totalTokens"], len(request.body) // BYTES_PER_TOKEN)


def error_body(api, status, message):
    kind = {400: "invalid_request_error", 404: "not_found_error", 429: "rate_limit_error"}.get(status, "api_error")
    if api == "converse":
        return {"message": message}
    if api == "gemini":
        code = {400: "INVALID_ARGUMENT", 429: "RESOURCE_EXHAUSTED"}.get(status, "INTERNAL")
        return {"error": {"code": status, "message": message, "status": code}}
    if api == "anthropic":
        return {"type": "error", "error": {"type": kind, "message": message}}
    return {"error": {"type": kind, "message": message, "param": None, "code": None}}


class Format(NamedTuple):
    whole: Callable
    stream: Callable | None = None
    stream_type: str = "text/event-stream"


FORMATS = {
    "chat": Format(chat, chat_stream),
    "responses": Format(responses, responses_stream),
    "embeddings": Format(embeddings),
    "anthropic": Format(anthropic, anthropic_stream),
    "gemini": Format(gemini, gemini_stream),
    "converse": Format(converse, converse_stream, "application/vnd.amazon.eventstream"),
}
