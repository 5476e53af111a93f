"""What a convention's file declares."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from tailstop_collector.normalize.record import Kind
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

Names = tuple[str, ...]
Role = Kind | Literal["dropped"]

# Where the application picks the name under which its session id goes.
SESSION_NAMES = ("session_id", "sessionId", "thread_id", "threadId", "conversation_id", "conversationId", "chat_id")


class Keys(Struct, frozen=True, kw_only=True):
    """The attributes that may hold each thing, best first."""

    session: Names = ()
    agent: Names = ()
    worker: Names = ()
    subagent: Names = ()  # a worker that lies one level below the main agent
    spawned: Names = ()  # the session of a subagent that a tool call started
    turn: Names = ()  # an id that changes with each message from the user

    model: Names = ()  # as the reply names it
    requested_model: Names = ()
    provider: Names = ()
    address: Names = ()  # of the server, as a host name or a URL
    service_tier: Names = ()
    speed: Names = ()
    response_id: Names = ()
    input: Names = ()  # cache included
    fresh_input: Names = ()  # cache left out
    output: Names = ()
    cache_read: Names = ()
    cache_write: Names = ()
    cache_write_1h: Names = ()
    reasoning: Names = ()
    total: Names = ()
    web_searches: Names = ()
    media: Names = ()  # `gen_ai.usage.` and a name in genai.MEDIA_UNITS
    cost_usd: Names = ()  # the client's own figure, which only shows how long its cache writes live
    usage: Names = ()  # an object, in a provider's or a framework's shape
    prompt: Names = ()  # messages, in any of the shapes that `messages` reads
    reply: Names = ()

    tool: Names = ()
    call_id: Names = ()
    result_size: Names = ()  # in characters or bytes, where the result itself is left out
    arguments: Names = ()
    result: Names = ()


class Dialect(Struct, frozen=True, kw_only=True):
    name: str
    # Its answer is cached, so it may look only at the scope, which keys are present, the operation and `name_prefix`.
    speaks: Callable[[ReceivedSpan], bool]
    name_prefix: str = ""  # of its spans' names
    role: Callable[[ReceivedSpan], Role | None] | None = None  # None leaves it to the next dialect
    keys: Keys = Keys()
    numbered_prompt: str = ""  # the prefix of keys such as `<prefix>0.role`
    numbered_reply: str = ""
    restate: Callable[[ReceivedSpan], Attributes] | None = None  # attributes to read as if the span had them
    by_session: bool = False  # a session is a run
    partial_usage: bool = False  # its counts are known to fall short


def has(*keys: str) -> Callable[[ReceivedSpan], bool]:
    return lambda span: any(key in span.attributes for key in keys)
