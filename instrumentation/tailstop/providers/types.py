"""Requests, messages and replies in one vocabulary, and what a wire format must do to speak it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from msgspec import Raw, Struct

from tailstop.core.events import Usage
from tailstop.core.usage import read_usage
from tailstop.providers.json_body import Json, encode, is_text, read_object, result_text, with_field

Role = Literal["system", "user", "assistant", "tool"]
ABSENT = Raw()
LEAST_THINKING = 1024  # the smallest budget for thinking that Claude takes


class RequestedCall(Struct, array_like=True):
    """A tool call that the model wrote."""

    id: str
    name: str
    arguments: Any  # JSON text or the object that it stands for


class Result(Struct):
    id: str
    text: str
    failed: bool = False
    name: str = ""
    media: bool = False  # the text stands in part for an image or a file, so it cannot be cut

    @classmethod
    def of(cls, call_id: str | None, content: object, failed: bool | None = False, name: str | None = "") -> "Result":
        media = isinstance(content, list) and not all(map(is_text, content))
        return cls(call_id or "", result_text(content), bool(failed), name or "", media)


class Message(Struct):
    role: Role
    text: str = ""
    asked: list[RequestedCall] = []
    results: list[Result] = []


class Fallback(Struct):
    model: str = ""  # empty when the provider chooses
    max_tokens: int | None = None


class Request(Struct, kw_only=True):
    """Messages stay unparsed, since only the last few are ever read."""

    body: bytes
    model: str = ""
    messages: list[Raw] = []
    system: Raw = ABSENT
    tools: Raw = ABSENT
    stream: bool = False
    reports_usage: bool = True
    output_limit: int | None = None
    limit_field: str = ""
    least_output: int = 16
    choices: int = 1
    continues: str = ""  # the provider's id for context that it holds
    cache: str = ""  # the same, for a fixed prompt that many conversations share
    cache_write: Literal["", "5m", "1h"] = "5m"  # the dearest way in which its input may be billed
    cache_marks: bool = False
    stored: bool = False  # a later request may continue this one by the reply's id
    background: bool = False
    effects: bool = False  # the provider may act on it, as with a hosted MCP tool, so it is sent only once
    resumes: bool = False  # it asks for the rest of a reply, by a token that the reply gave
    server_tools: bool = False
    compaction: bool = False
    service_tier: str = ""
    speed: str = ""
    region: str = ""
    long_cache: bool = False  # what it writes to the cache lives 12 hours
    completion_window: str = ""
    fallbacks: list[Fallback] = []  # the models that may each try after the one before has declined
    characters: int = 0  # of the text that it has spoken


class Reply(Struct):
    id: str = ""
    model: str = ""
    texts: list[str] = []
    asked: list[RequestedCall] = []
    open_call: RequestedCall | None = None  # the one whose arguments a stream is still writing
    usage: Usage | None = None
    context_tokens: int = 0  # where the input that is billed is more than the prompt
    finish_reason: str = ""
    media: bool = False  # it holds something besides text and tool calls, such as an image
    at_limit: bool = False
    ended: bool = False  # the provider has said all that it will, usage included
    unbilled: bool = False  # it was cancelled, and the provider says that it used nothing
    pending: bool = False  # the work goes on at the provider
    compaction: bool = False
    error: str = ""
    service_tier: str = ""
    speed: str = ""
    region: str = ""
    hosted_calls: list[tuple[str, Any]] = []  # these two are for `hosted_tools.add_used`
    tool_usage: Any = None
    usage_so_far: Json = {}  # for a stream that reports its usage in parts
    body_start: bytes = b""  # of a reply that is no stream; an error has its message there

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def take_usage(self, sent: Json, *, cache_apart: bool = False, web_searches: int = 0) -> None:
        """Reads the provider's usage object. One with an impossible count leaves the reply without usage."""
        report = read_usage(sent, cache_apart=cache_apart)
        report.usage.web_searches = report.usage.web_searches or web_searches
        self.usage, self.context_tokens = (report.usage, report.context_tokens) if report.valid else (None, 0)
        self.service_tier, self.speed = report.service_tier or self.service_tier, report.speed or self.speed
        self.region = report.region or self.region
        self.compaction |= report.compaction


Rewrite = Callable[[Result], str | None]


def thinking_within(tokens: int) -> int:
    """A budget for thinking under this output limit. A power of two, since each change costs the cached prompt."""
    return max(LEAST_THINKING, 1 << (tokens * 3 // 4).bit_length() - 1)


class Format(ABC):
    operation: ClassVar[str] = "chat"
    transcript_field: ClassVar[str] = "messages"
    writes: ClassVar[bool] = True
    can_limit: ClassVar[bool] = True
    limit_fields: ClassVar[tuple[str, ...]] = ()  # where servers know the output limit by different names, oldest first
    takes_policies: ClassVar[bool] = True
    caches_any_prefix: ClassVar[bool] = True  # else only up to a point that an earlier request marked

    @abstractmethod
    def request(self, body: bytes) -> Request:
        """Raises ValueError for a body that is not of this format."""

    @abstractmethod
    def read_reply(self, reply: Reply, body: bytes) -> None: ...

    def read_event(self, reply: Reply, data: bytes) -> bool:
        """Folds one event of a stream into the reply. True if it carries usage and nothing else."""
        self.read_reply(reply, data)
        return False

    def message(self, raw: Raw) -> Message:
        return Message("user")

    def with_limit(self, request: Request, body: bytes, tokens: int) -> bytes:
        return with_field(body, request.limit_field, tokens, present=request.output_limit is not None)

    def with_usage_report(self, body: bytes) -> bytes:
        return body

    def takes_advice(self, reply: Raw) -> bool:
        """Whether the model itself reads what follows this message of its own."""
        return True

    def prefers_advice_inside(self, model: str) -> bool:
        """Whether this model takes no user's text straight after tool results."""
        return False

    def with_advice_inside(self, messages: list[Raw], text: str) -> list[Raw] | None:
        """The same turns, with the text at the end of a tool result or a user's text. None if neither is last."""
        last, waiting = read_object(messages[-1]), [text]

        def add_once(result: Result) -> str | None:
            return f"{result.text}\n\n{waiting.pop()}" if waiting and not result.media else None

        if self.message(messages[-1]).results:
            self.rewrite_results(last, add_once)
        elif isinstance(last.get("content"), str):
            last["content"] += f"\n\n{waiting.pop()}"
        return None if waiting else [*messages[:-1], Raw(encode(last))]

    def with_advice(self, messages: list[Raw], text: str) -> list[Raw]:
        """The transcript, which ends with a user's message or tool results, and then this text."""
        return [*messages, Raw(encode({"role": "user", "content": text}))]

    def rewrite_results(self, message: Json, rewrite: Rewrite) -> None:  # noqa: B027
        """Puts new text, in place, into the tool results for which `rewrite` gives any."""

    def is_signed_thinking(self, block: Json) -> bool:
        return False

    def offer(self, fields: Json, allowed: Callable[[str], bool]) -> list[str]:
        """Takes from the request's fields the tools that are not allowed, and names them."""
        return []
