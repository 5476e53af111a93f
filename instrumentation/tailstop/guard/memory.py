"""What a guard keeps between calls. It is bounded, and losing any of it loosens no ceiling."""

import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct, field

from tailstop.core.prices import DISCOUNTED_WINDOWS
from tailstop.guard.driver import Flow
from tailstop.providers.reading import Reading
from tailstop.providers.types import Reply

BACKGROUND_SECONDS = 3600  # a background response that nobody fetches is charged its hold after this long


class PromptSize(Struct, gc=False):
    """A request, and what the provider said that it weighed."""

    digests: list[int]
    size: int  # in bytes
    other_bytes: int  # outside its messages, tools and system prompt
    tokens: int
    guessed: int  # what we would have said without knowing
    model: str = ""


class LastReply(Struct):
    """A request that got its reply."""

    call_id: str
    digests: list[int]
    reply: int
    end_ns: int


class HeldContext(Struct, array_like=True):
    """Context that the provider holds, which a request continues by its id."""

    tokens: int
    asked: list[tuple[str, str, int]]  # each tool call's id, name and fingerprint of arguments


class UserText(Struct, frozen=True, gc=False):
    """The user's text in the latest request."""

    length: int = 0
    digest: int = 0
    fingerprint: int = 0


class RunMemory(Struct):
    request: bytes = b""
    reply: Reply | None = None
    last_answer: str | None = None
    user_text: UserText = UserText()
    last_reply: LastReply | None = None
    sizes: dict[str, PromptSize] = field(default_factory=dict)  # by model
    context_tokens: int = 0
    agents: set[tuple[str, str]] = field(default_factory=set)  # those that a proxy has seen start
    state: str = ""  # the latest that a proxy has seen
    unsaved: bool = False  # there has been a call since the last snapshot
    saved: str | None = None  # where that snapshot is
    advised: bool = False  # we have added a nudge or a budget warning to one of its requests
    advice: str = ""  # what its latest request carried
    quirks: dict[str, Any] = field(default_factory=dict)  # fields of Quirks that hold for this run alone
    unsigned_messages: int = 0  # so many first messages have thinking that an edit of ours made invalid
    requests: dict[int, list[int]] = field(default_factory=dict)  # the latest ones' digests, by their reply's key


class Quirks(Struct):
    """What one server's answers have shown about one of its models."""

    output_most: int = 0
    limit_field: str = ""  # the name by which it obeys an output limit
    takes_no_limit: bool = False  # it has said so
    limit_doubted_until: float = 0  # it rejected a request with our limit, and took it without; on the monotonic clock
    largest_request: int = 0  # in tokens of input and output limit
    caps_output: bool = False  # it allows this call less than our limit, so that limit is not needed
    advice_inside: bool = False  # it takes advice only inside the last message
    no_advice: bool = False
    no_shaping: bool = False  # by the policies for context and routing
    refuses_stream_options: bool = False

    @property
    def doubts_limit(self) -> bool:
        return bool(self.limit_doubted_until) and time.monotonic() < self.limit_doubted_until


class BackgroundCall(Struct):
    run_id: str
    settle: Callable[[Reading | None], Flow[object]]  # with the reply that ended it, or None for an estimate
    since: float
    window_seconds: int  # that the request gave the provider, beyond the usual


class BackgroundCalls(dict[str, BackgroundCall]):
    """Responses that go on at the provider after their request, by id. Each keeps its hold until its usage is seen."""

    def add(
        self, response_id: str, run_id: str, settle: Callable[[Reading | None], Flow[object]], window: str = ""
    ) -> None:
        self[response_id] = BackgroundCall(run_id, settle, time.monotonic(), DISCOUNTED_WINDOWS.get(window, 0))

    def settle(self, response_id: str, reading: Reading | None) -> Flow[None]:
        if call := self.pop(response_id, None):
            yield from call.settle(reading)

    def give_up(self, run_id: str | None = None, older_than: float = 0) -> Flow[None]:
        for response_id, call in list(self.items()):
            wait = older_than and older_than + call.window_seconds
            if run_id in (None, call.run_id) and time.monotonic() - call.since >= wait:
                yield from self.settle(response_id, None)

    def give_up_overdue(self) -> Flow[None]:
        return self.give_up(older_than=BACKGROUND_SECONDS)
