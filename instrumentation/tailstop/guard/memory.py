"""What a guard keeps between calls. It is bounded, and losing any of it loosens no ceiling."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from msgspec import Struct, field

from tailstop.providers.types import Reply

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Recent(Generic[K, V]):
    """A cache of two generations. It needs no lock, so a fork can leave none held."""

    def __init__(self, capacity: int) -> None:
        self._half, self._weight = capacity // 2, 0
        self._new: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}

    def get(self, key: K) -> V | None:
        entry = self._new.get(key) or self._old.get(key)
        return entry[0] if entry else None

    def put(self, key: K, value: V, weight: int = 1) -> V:
        if self._weight > self._half:
            self._old, self._new, self._weight = self._new, {}, 0
        replaced = self._new.get(key)
        self._weight += weight - (replaced[1] if replaced else 0)
        self._new[key] = value, weight
        self._old.pop(key, None)
        return value

    def drop(self, key: K) -> None:
        self._old.pop(key, None)
        if dropped := self._new.pop(key, None):
            self._weight -= dropped[1]


class Measured(Struct, gc=False):
    """A request, and what the provider said that it weighed."""

    digests: list[int]
    size: int  # in bytes
    other_bytes: int  # outside its messages, tools and system prompt
    tokens: int
    guessed: int  # what we would have said without knowing
    model: str = ""


class Answered(Struct):
    """A request that got its reply."""

    call_id: str
    digests: list[int]
    reply: int
    end_ns: int


class Held(Struct, array_like=True):
    """Context that the provider holds, which a request continues by its id."""

    tokens: int
    asked: list[tuple[str, str, int]]  # each tool call's id, name and fingerprint of arguments


class Question(Struct, frozen=True, gc=False):
    """The user's text in the latest request."""

    length: int = 0
    digest: int = 0
    fingerprint: int = 0


class RunMemory(Struct):
    request: bytes = b""
    reply: Reply | None = None
    last_answer: str | None = None
    question: Question = Question()
    answered: Answered | None = None
    measured: dict[str, Measured] = field(default_factory=dict)  # by model
    context_tokens: int = 0
    agents: set[tuple[str, str]] = field(default_factory=set)  # those that a gateway has seen start
    state: str = ""
    unsaved: bool = False  # there has been a call since the last snapshot
    saved: str | None = None  # where that snapshot is
    advised: bool = False
    unsigned_messages: int = 0  # so many first messages have thinking that an edit of ours made invalid


class Quirks(Struct):
    """What one server's answers have shown about one of its models."""

    output_most: int = 0
    old_limit_field: bool = False
    refuses_stream_options: bool = False
