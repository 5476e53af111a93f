"""What the fake provider's script sees and says, and what that costs."""

import json
import re
import threading
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from tests.support.provider_bill import bill_usd

BYTES_PER_TOKEN = 4
ROUTES = {
    "count": r"(/count_tokens|/input_tokens|:countTokens|/count-tokens)$",
    "chat": r"/chat/completions$",
    "responses": r"/responses(/compact)?$",
    "embeddings": r"/embeddings$",
    "anthropic": r"/messages$",
    "gemini": r":(generateContent|streamGenerateContent)$",
    "converse": r"/converse(-stream)?$",
}


@dataclass
class Reply:
    text: str = "Hello from the fake provider."  # also an error's message
    tool_calls: list[tuple[str, dict]] = field(default_factory=list)
    input_tokens: int | None = None  # cached ones included; by default from the request's size
    output_tokens: int | None = None  # reasoning included; by default from the text; never past the request's limit
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    fill: bool = False  # use the whole output limit, and still end normally
    usage: bool = True  # False bills the call and reports nothing
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: dict | None = None  # sent in place of the generated body
    chunks: list[bytes] | None = None  # sent in place of the generated stream
    gzip: bool = False
    delay: float = 0  # seconds before the headers
    chunk_delay: float = 0
    gate: threading.Event | None = None  # the reply waits for it: at `stall_after`, else before the headers
    stall_after: int | None = None  # chunks sent before it hangs
    break_after: int | None = None  # chunks sent before the connection drops


@dataclass
class Answer:
    id: str
    text: str
    tool_calls: list[tuple[str, str, dict]]  # id, name, arguments
    cut_short: bool
    reports_usage: bool
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost_usd: float = 0

    @property
    def fresh_tokens(self):
        return self.input_tokens - self.cache_read_tokens - self.cache_write_tokens

    @property
    def words(self):
        return re.findall(r"\s*\S+\s*", self.text)

    def ending(self, normal, tools, limit):
        return limit if self.cut_short else tools if self.tool_calls else normal


class Request:
    def __init__(self, method, path, headers, body):
        self.method, self.path, self.headers, self.body = method, path, headers, body
        self.route = unquote(path.partition("?")[0])
        posted = (api for api, route in ROUTES.items() if method == "POST" and re.search(route, self.route))
        self.api = next(posted, None)
        self.number = None  # of model calls before this one
        self.answer = None
        self.conversation = []  # the items that the provider keeps for it
        self.disconnected = False

    def __repr__(self):
        return f"<{self.method} {self.path}>"

    @cached_property
    def json(self):
        return json.loads(self.body) if self.body else {}

    @property
    def model(self):
        in_path = re.search(r"/models?/(.+?)(:\w+|/converse(-stream)?)$|/deployments/([^/]+)/", self.route)
        return self.json.get("model") or (in_path[1] or in_path[4] if in_path else "")

    @property
    def stream(self):
        return bool(self.json.get("stream")) or self.route.endswith((":streamGenerateContent", "/converse-stream"))

    @property
    def limit(self):
        fields = {**self.json, **self.json.get("generationConfig", {}), **self.json.get("inferenceConfig", {})}
        fields |= self.json.get("generation_config", {})
        names = ["max_completion_tokens", "max_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens"]
        return next((fields[name] for name in names if fields.get(name) is not None), None)

    @property
    def messages(self):
        return self.json.get("messages") or self.json.get("contents") or self.json.get("input") or []


def answer_to(request, reply, serial, max_output):
    limit = max_output if request.limit is None else request.limit
    written = len(reply.text) + sum(len(name + json.dumps(arguments)) for name, arguments in reply.tool_calls)
    wanted = written // BYTES_PER_TOKEN + 1 + reply.reasoning_tokens
    wanted = limit if reply.fill else wanted if reply.output_tokens is None else reply.output_tokens
    cut_short = wanted > limit
    cached = reply.cache_read_tokens + reply.cache_write_tokens
    read = max(len(request.body) // BYTES_PER_TOKEN, cached) if reply.input_tokens is None else reply.input_tokens
    tool_calls = [(f"call_{serial}_{index}", *call) for index, call in enumerate(reply.tool_calls)]
    answer = Answer(
        id=f"fake{serial:06}",
        text=reply.text[: limit * BYTES_PER_TOKEN] if cut_short else reply.text,
        tool_calls=[] if cut_short else tool_calls,
        cut_short=cut_short,
        reports_usage=reply.usage,
        input_tokens=read,
        output_tokens=0 if request.api == "embeddings" else min(wanted, limit) * (request.json.get("n") or 1),
        cache_read_tokens=reply.cache_read_tokens,
        cache_write_tokens=reply.cache_write_tokens,
        reasoning_tokens=min(reply.reasoning_tokens, limit),
    )
    answer.cost_usd = bill_usd(request, answer)
    return answer
