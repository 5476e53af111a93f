"""A stand-in for a model provider on loopback. It speaks OpenAI's Chat and Responses APIs and Anthropic's Messages."""

import itertools
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from msgspec import Struct, structs

Json = dict[str, Any]
Events = list[Json]  # the same reply as a stream
CHARACTERS_PER_TOKEN = 4


class ScriptedReply(Struct):
    """Counts that are not given follow from the size of the request and of the reply."""

    text: str = ""
    tool: str | None = None  # the one that it asks for
    arguments: Json = {}
    input_tokens: int | None = None
    output_tokens: int | None = None
    status: int = 200  # any other is an error


Script = Callable[[Json], ScriptedReply | str]


class LoopbackServer(ThreadingHTTPServer):
    """Answers each POST with `answer`, from `with` until its end."""

    request_queue_size = 128

    def __init__(self, answer: Callable[[str, bytes], tuple[int, str, bytes]]) -> None:
        super().__init__(("127.0.0.1", 0), _PostHandler)
        self.answer, self.url = answer, f"http://127.0.0.1:{self.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Prints nothing, since a caller that is killed in the middle of a call is expected to hang up."""


class _PostHandler(BaseHTTPRequestHandler):
    server: LoopbackServer

    def do_POST(self) -> None:
        status, content_type, body = self.server.answer(self.path, self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


class ScriptedModel(LoopbackServer):
    """`script` gives the reply to each request's body. `calls` counts the requests."""

    def __init__(self, script: Script = lambda request: "Done.") -> None:
        super().__init__(self._answer)
        self.script, self.calls = script, 0
        self.last_request: Json | None = None
        self._counter = itertools.count(1)
        self.base_url = f"{self.url}/v1"  # for OpenAI's SDK; Anthropic's takes `url`

    def replies(self, *replies: ScriptedReply | str) -> None:
        """Gives these in turn, and then the last one for ever."""
        waiting = itertools.chain(replies, itertools.repeat(replies[-1]))
        self.script = lambda request: next(waiting)

    def _answer(self, path: str, sent: bytes) -> tuple[int, str, bytes]:
        if (write := _FORMATS.get(path.partition("?")[0].rpartition("/")[2])) is None:
            return _error(404, f"the scripted model has no route {path}")
        self.last_request = request = json.loads(sent)
        self.calls = next(self._counter)
        try:
            reply = self.script(request)
        except Exception as error:
            return _error(400, f"the script raised {error!r}")
        reply = ScriptedReply(reply) if isinstance(reply, str) else reply
        if reply.status != 200:
            return _error(reply.status, reply.text or "a scripted error")
        whole, events = write(request["model"], *_counted(reply, request, len(sent)))
        if not request.get("stream"):
            return 200, "application/json", json.dumps(whole).encode()
        return 200, "text/event-stream", "".join(_sent_events(events)).encode()


def _counted(reply: ScriptedReply, request: Json, size: int) -> tuple[ScriptedReply, bool]:
    """The reply with its counts, and whether the request's output limit has cut it."""
    read, written = reply.input_tokens, reply.output_tokens
    if written is None:
        written = len(reply.text + (reply.tool or "") + json.dumps(reply.arguments)) // CHARACTERS_PER_TOKEN + 1
    limit = request.get("max_completion_tokens") or request.get("max_output_tokens") or request.get("max_tokens")
    read = size // CHARACTERS_PER_TOKEN if read is None else read
    kept = min(written, limit or written)
    return structs.replace(reply, input_tokens=read, output_tokens=kept), kept < written


def _error(status: int, message: str) -> tuple[int, str, bytes]:
    body = {"type": "error", "error": {"type": "api_error", "message": message}}
    return status, "application/json", json.dumps(body).encode()


def _sent_events(events: Events) -> Iterable[str]:
    """Chat's events have no names, and end with a mark."""
    for event in events:
        name = f"event: {event['type']}\n" if "type" in event else ""
        yield f"{name}data: {json.dumps(event)}\n\n"
    if "type" not in events[0]:
        yield "data: [DONE]\n\n"


def _new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def _chat(model: str, reply: ScriptedReply, cut: bool) -> tuple[Json, Events]:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.tool:
        function = {"name": reply.tool, "arguments": json.dumps(reply.arguments)}
        message["tool_calls"] = [{"index": 0, "id": _new_id("call_"), "type": "function", "function": function}]
    choice = {"index": 0, "finish_reason": "length" if cut else "tool_calls" if reply.tool else "stop"}
    head = {"id": _new_id("chatcmpl-"), "created": int(time.time()), "model": model}
    read, written = reply.input_tokens or 0, reply.output_tokens or 0
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    whole = {**head, "object": "chat.completion", "choices": [{**choice, "message": message}], "usage": usage}
    chunk = {**head, "object": "chat.completion.chunk"}
    return whole, [{**chunk, "choices": [{**choice, "delta": message}]}, {**chunk, "choices": [], "usage": usage}]


def _responses(model: str, reply: ScriptedReply, cut: bool) -> tuple[Json, Events]:
    items: list[Json] = []
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        items.append({"type": "message", "id": _new_id("msg_"), "role": "assistant", "content": [part]})
    if reply.tool:
        call = {"call_id": _new_id("call_"), "name": reply.tool, "arguments": json.dumps(reply.arguments)}
        items.append({"type": "function_call", "id": _new_id("fc_"), **call})
    read, written = reply.input_tokens or 0, reply.output_tokens or 0
    head = {"id": _new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model}
    whole = {
        **head,
        "status": "incomplete" if cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": [{**item, "status": "completed"} for item in items],
        "usage": {"input_tokens": read, "output_tokens": written, "total_tokens": read + written},
    }
    events: Events = [{"type": "response.created", "response": {**head, "status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        empty: Json = {"content": []} if "content" in item else {"arguments": ""}
        events.append({"type": "response.output_item.added", "output_index": index, "item": item | empty})
        if "content" in item:
            events.append({"type": "response.content_part.added", **place, "part": item["content"][0] | {"text": ""}})
            events.append({"type": "response.output_text.delta", **place, "delta": reply.text, "logprobs": []})
        else:
            events.append({"type": "response.function_call_arguments.delta", **place, "delta": item["arguments"]})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def _messages(model: str, reply: ScriptedReply, cut: bool) -> tuple[Json, Events]:
    blocks: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
    if reply.tool:
        blocks.append({"type": "tool_use", "id": _new_id("toolu_"), "name": reply.tool, "input": reply.arguments})
    stop = {"stop_reason": "max_tokens" if cut else "tool_use" if reply.tool else "end_turn", "stop_sequence": None}
    usage = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
    head = {"id": _new_id("msg_"), "type": "message", "role": "assistant", "model": model, "usage": usage}
    events: Events = [{"type": "message_start", "message": {**head, "content": []}}]
    for index, block in enumerate(blocks):
        if "text" in block:
            start, delta = block | {"text": ""}, {"type": "text_delta", "text": reply.text}
        else:
            start, delta = (
                block | {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        events += [
            {"type": "content_block_start", "index": index, "content_block": start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return {**head, **stop, "content": blocks}, events


_FORMATS = {"completions": _chat, "responses": _responses, "messages": _messages}
