"""The tool calls of one agent in one turn, and the loop facts that they show."""

import struct
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh32_digest

from tailstop.core.events import ToolCall
from tailstop.core.fingerprints import CONFIRMS, GIST, READS_AS_ERROR, TERSE
from tailstop.core.loops import Signs

# Recent calls are packed into one string of bytes, which is small to keep and quick to save and to search.
_ENTRY = struct.Struct("<4s4sIfH")
_WINDOW = 24 * _ENTRY.size
_ERROR_WINDOW = 12 * _ENTRY.size
_UNKNOWN = b"\xff\xff\xff\xff"
_pack_pair = struct.Struct("<qq").pack

# The model has not seen the results of calls that it asked for together. So only a few of them lengthen a streak,
# and a nudge can still come between the first sign and the kill.
_COUNTED_PER_REPLY = 2


class Entry(NamedTuple):
    call: bytes  # the tool, its arguments and its result
    answer: bytes  # the result alone, or an error's gist
    step: int
    nanos_before: float
    repeats: int


def call_key(call: ToolCall) -> bytes:
    if call.arguments and call.result:
        return xxh32_digest(_pack_pair(call.arguments, call.result) + call.tool.encode("utf-8", "replace"))
    return _UNKNOWN


class Lane(Struct, array_like=True, gc=False):
    depth: int = 0
    busy_until_ns: int = 0
    user_message: int = 0
    context_tokens: int = 0
    asked: int = 0  # tool calls in the latest reply
    answered: int = 0  # how many of them have been added to `recent`
    recent: bytes = b""
    failures: int = 0  # a bit for each of the last 8 calls
    stale_calls: int = 0
    stale_results: int = 0

    def start_afresh(self) -> None:
        self.recent = b""
        self.failures = self.stale_calls = self.stale_results = 0

    def add(self, call: ToolCall, step: int, nanos_before: int) -> Signs | None:
        result = call.result
        failed = call.failed or result >= READS_AS_ERROR
        key = call_key(call)
        answer = xxh32_digest(_pack_pair(result & GIST if failed else result, failed)) if result else _UNKNOWN
        siblings = self.answered if self.asked > 0 else 0
        self.asked -= 1
        signs = None
        if failed or (result and self.recent.find(answer) >= 0):
            if siblings and self.recent.find(answer if failed else key, -siblings * _ENTRY.size) >= 0:
                return None
            signs = self._weigh(key, answer, result, failed, counts=siblings < _COUNTED_PER_REPLY)
        else:
            self.failures = self.failures << 1 & 0xFF
            self.stale_calls = self.stale_results = 0
        self.answered += 1
        repeats = min(signs.get("repeats", 1), 0xFFFF) if signs else 1
        self.recent = self.recent[_ENTRY.size - _WINDOW :] + _ENTRY.pack(key, answer, step, nanos_before, repeats)
        return signs

    def _weigh(self, key: bytes, answer: bytes, result: int, failed: bool, *, counts: bool) -> Signs:
        """The signs of a call that failed, or whose result is not new."""
        recent = self.recent
        earlier = recent.rfind(key) if key is not _UNKNOWN else -1
        seen = result and recent.find(answer) >= 0
        signs: Signs = {}
        if earlier >= 0 and not result & CONFIRMS:
            # A failure that keeps coming back is counted for as long as it does, and not only within the window.
            signs["repeats"] = 1 + (self._entry_at(earlier).repeats if failed else recent.count(key))
        if failed and seen:
            signs["same_errors"] = 1 + recent.count(answer, _ENTRY.size - _ERROR_WINDOW)
        if counts:
            self.failures = (self.failures << 1 | failed) & 0xFF
        if failed:
            signs["recent_errors"] = self.failures.bit_count()
        self.stale_calls = self.stale_calls + counts if earlier >= 0 or (failed and seen) else 0
        self.stale_results = self.stale_results + counts if seen and not result & (CONFIRMS | TERSE) else 0
        if self.stale_calls:
            signs["stale_calls"] = self.stale_calls
        if self.stale_results:
            signs["stale_results"] = self.stale_results
        return signs

    def origin(self, sign: str, count: int) -> Entry:
        """The call at which the loop began that the latest call has shown."""
        last = len(self.recent) - _ENTRY.size
        if sign == "recent_errors":
            return self._entry_at(max(0, last - (self.failures.bit_length() - 1) * _ENTRY.size))
        if sign in ("stale_calls", "stale_results"):
            last = max(0, last - (count - 1) * _ENTRY.size)
        entry = self._entry_at(last)
        first = self.recent.find(entry.call)
        by_call = sign in ("repeats", "stale_calls") and entry.call != _UNKNOWN and first < last
        return self._entry_at(first if by_call else self.recent.find(entry.answer))

    def _entry_at(self, offset: int) -> Entry:
        return Entry(*_ENTRY.unpack_from(self.recent, offset - offset % _ENTRY.size))
