"""A stand-in for OpenAI's Chat API on loopback, for the demo and the drill."""

import json
import threading
import time
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

Message = dict[str, Any]
CHARACTERS_PER_TOKEN = 4


def tool_request(tool: str, arguments: object) -> Message:
    function = {"name": tool, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}]}


class ScriptedProvider(ThreadingHTTPServer):
    """`reply` gives the assistant's message for a request's body, or None for a server error."""

    request_queue_size = 128

    def __init__(self, reply: Callable[[dict[str, Any]], Message | None]) -> None:
        super().__init__(("127.0.0.1", 0), _ChatHandler)
        self.reply = reply
        self.base_url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Prints nothing, since a caller that is killed in the middle of a call is expected to hang up."""


class _ChatHandler(BaseHTTPRequestHandler):
    server: ScriptedProvider

    def do_POST(self) -> None:
        sent = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(sent)
        message = self.server.reply(request)
        answer = _completion(request, len(sent), message) if message else {"error": {"message": "try again"}}
        body = json.dumps(answer).encode()
        self.send_response(200 if message else 500)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def _completion(request: dict[str, Any], size: int, message: Message) -> dict[str, Any]:
    read, written = size // CHARACTERS_PER_TOKEN, len(json.dumps(message)) // CHARACTERS_PER_TOKEN
    written = min(written, request.get("max_completion_tokens") or written)
    ending = "tool_calls" if "tool_calls" in message else "stop"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request["model"],
        "choices": [
            {"index": 0, "finish_reason": ending, "message": {"role": "assistant", "content": None, **message}}
        ],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
