"""The tokens that one agent's calls carry from each to the next, in order, and what they have cost.

A context is a list of segments, each put there by one thing: the first prompt, a reply, a message or a tool's result.
Every call pays for all of them again. To keep that cheap, the context sums the price that a token has paid in all its
calls, and a segment keeps only its difference from that sum. So a call touches just the segments that it did not read
from the cache.
"""

from collections.abc import Iterable
from copy import copy
from typing import Literal

from msgspec import Struct

from tailstop.core.events import Prompt

# `excess` is the part of a result beyond the size at which it counts as large.
Source = Literal["prompt", "replies", "messages", "other", "result", "failed_result", "excess"]
RESULTS = ("result", "failed_result", "excess")

ORDERED_SEGMENTS = 16  # the newest keep their order, and older ones of one source are merged


class Segment(Struct, array_like=True, gc=False):
    source: Source
    tool: str  # empty for a result whose tool is not known
    added: int  # tokens that it had at first
    tokens: int  # and those that are still there
    carried: int  # its tokens summed over all calls, less `tokens` times the context's `calls`
    nanos: float  # its cost, less `tokens` times the context's `price`


class Result(Struct, array_like=True, gc=False):
    """Of a tool call, on its way into the next prompt."""

    tool: str
    chars: int | None
    failed: bool


class Context(Struct, array_like=True, gc=False):
    agent: str
    worker: str
    depth: int
    segments: list[Segment] = []  # the first is the prompt
    results: list[Result] = []
    calls: int = 0
    price: float = 0.0  # nanodollars
    merge_at: int = 2 * ORDERED_SEGMENTS

    # Of its latest call.
    model: str = ""
    start_ns: int = 0
    end_ns: int = 0
    tokens: int = 0
    cached_tokens: int = 0  # read or written
    reply_tokens: int = 0  # without its reasoning, which only some APIs send back
    reasoning_tokens: int = 0
    tools_asked: int = 0
    cost_nanos: int = 0
    user_message: int = 0
    compaction: bool = False
    prompt: Prompt | None = None
    read_rate: float | None = None
    long_cache: bool = False

    def add(self, source: Source, tool: str, tokens: int) -> None:
        if tokens > 0:
            self.segments.append(Segment(source, tool, tokens, tokens, -tokens * self.calls, -tokens * self.price))

    def resize(self, segment: Segment, by: int) -> None:
        segment.tokens += by
        segment.carried -= by * self.calls
        segment.nanos -= by * self.price

    def drop(self, tokens: int, *, results_first: bool) -> None:
        """Takes out the oldest tokens, and those of the prompt last."""
        prompt, *history = self.segments
        if results_first:
            history.sort(key=lambda segment: segment.source not in RESULTS)
        for segment in (*history, prompt):
            taken = min(segment.tokens, tokens)
            self.resize(segment, -taken)
            if not (tokens := tokens - taken):
                return

    def pay(self, unread_tokens: int, read_rate: float, unread_rate: float) -> None:
        """For one call. A cache serves the front of a prompt, so the unread tokens are the last."""
        self.calls += 1
        if unread_tokens >= self.tokens:
            self.price += unread_rate
        else:
            self.price += read_rate
            for segment in reversed(self.segments):
                if segment.tokens >= unread_tokens:
                    segment.nanos += unread_tokens * (unread_rate - read_rate)
                    break
                segment.nanos += segment.tokens * (unread_rate - read_rate)
                unread_tokens -= segment.tokens
        if len(self.segments) > self.merge_at:
            self.segments[:-ORDERED_SEGMENTS] = _merged(self.segments[:-ORDERED_SEGMENTS])
            self.merge_at = len(self.segments) + ORDERED_SEGMENTS


def totals(contexts: Iterable[Context], earlier: Iterable[Segment]) -> list[Segment]:
    """The whole figures for each source and tool, as if no token were carried further. `earlier` are such totals."""
    found = {(one.source, one.tool): copy(one) for one in earlier}
    for context in contexts:
        calls, price = context.calls, context.price
        for one in context.segments:
            carried, nanos = one.carried + one.tokens * calls, one.nanos + one.tokens * price
            if (total := found.get(key := (one.source, one.tool))) is None:
                found[key] = Segment(one.source, one.tool, one.added, 0, carried, nanos)
            else:
                total.added += one.added
                total.carried += carried
                total.nanos += nanos
    return list(found.values())


def _merged(segments: Iterable[Segment]) -> list[Segment]:
    """One for each source and tool. The first of each takes in the others."""
    firsts: dict[tuple[str, str], Segment] = {}
    for one in segments:
        if (first := firsts.setdefault((one.source, one.tool), one)) is not one:
            first.added += one.added
            first.tokens += one.tokens
            first.carried += one.carried
            first.nanos += one.nanos
    return list(firsts.values())
