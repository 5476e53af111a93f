"""The tool calls of one agent in one turn, and the loop facts that they show."""

import re
import struct
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh32_digest

from tailstop.core.events import Step, ToolCall
from tailstop.core.fingerprints import CONFIRMS, GIST, READS_AS_ERROR, TERSE
from tailstop.core.loop_signs import MAX_NAME, Signs

# Recent calls are packed into one string of bytes, which is small to keep and quick to save and to search.
_ENTRY = struct.Struct("<4s4s4sIfH")
_SIZE = _ENTRY.size
_WINDOW = 24
_UNKNOWN = b"\xff\xff\xff\xff"
_LAST_8, _LAST_24 = 0xFF, 0xFFFFFF
_OTHER_FAILURES = 3  # in an edit and test cycle, only the test fails
_TOOLS_NAMED = 3
_SHORT = CONFIRMS | TERSE
# A tool that is named for an action may answer different calls alike, in any language and at any length.
_ACTS = re.compile(
    "(?:^|[_./-])(?:send|create|add|insert|update|upsert|set|write|save|store|put|post|upload|publish|notify|delete"
    "|remove|archive|move|rename|tag|label|mark|assign|submit)(?![a-z])"
)
_pack_pair = struct.Struct("<qq").pack

# The model has not seen the results of calls that it asked for together. So only a few of them lengthen a streak,
# and a nudge can still come between the first sign and the kill.
_COUNTED_PER_REPLY = 2


class Entry(NamedTuple):
    call: bytes  # the tool, its arguments and its result
    question: bytes  # the tool and its arguments
    answer: bytes  # the result alone, or an error's gist
    step: int
    nanos_before: float
    times: int  # that the call has been made


class Lane(Struct, array_like=True, gc=False):
    depth: int = 0
    busy_until_ns: int = 0
    user_message: int = 0
    context_tokens: int = 0
    unanswered: int = 0  # tool calls of the latest reply that are still to come
    answered: int = 0  # and those that are in `recent`
    recent: bytes = b""
    since_news: int = 0  # calls from the last new one that succeeded
    since_change: int = 0  # calls from the last new one that got a short answer, as an edit or a write does
    failures: int = 0  # a bit for each of the last 24 calls
    stale_calls: int = 0
    stale_results: int = 0
    stale_tools: tuple[str, ...] = ()  # the tools of those two streaks
    asked_ns: int = 0  # when the first of the replies that are weighed as one ended

    def start_afresh(self) -> None:
        self.recent = b""
        self.failures = self.stale_calls = self.stale_results = 0

    def expect_calls(self, step: Step) -> None:
        """Replies that came side by side, as those of threads do, are weighed as one."""
        if step.start_ns < (self.busy_until_ns if self.unanswered > 0 else self.asked_ns):
            self.unanswered = max(self.unanswered, 0) + step.tools_asked
        elif not step.tools_asked:
            self.unanswered = 0
        else:
            self.unanswered, self.answered, self.asked_ns = step.tools_asked, 0, step.end_ns

    def latest_call(self) -> bytes | None:
        """None when its content is not known."""
        call = self.recent[-_SIZE : 4 - _SIZE]
        return None if call == _UNKNOWN else call

    def add(self, call: ToolCall, step: int, nanos_before: int) -> Signs | None:
        result, recent = call.result, self.recent
        failed = call.failed or result >= READS_AS_ERROR
        key = question = answer = _UNKNOWN
        if result:
            answer = xxh32_digest(_pack_pair(result & GIST if failed else result, failed))
            if call.arguments:
                question = xxh32_digest(_pack_pair(call.arguments, 2) + call.tool.encode("utf-8", "replace"))
                key = xxh32_digest(question + _pack_pair(result, failed))
        siblings = self.answered if self.unanswered > 0 else 0
        self.unanswered -= 1
        signs = None
        if failed or (result and recent.find(answer) >= 0):
            same = answer if failed else key
            if siblings and same is not _UNKNOWN and recent.find(same, -siblings * _SIZE) >= 0:
                return None
            tools = self.stale_tools if self.stale_calls or self.stale_results else ()
            self.stale_tools = tools if call.tool in tools else (*tools, call.tool[:MAX_NAME])[:_TOOLS_NAMED]
            is_receipt = bool(result & _SHORT or (not failed and _ACTS.search(call.tool)))
            signs = self._weigh(key, question, answer, result, failed, is_receipt, siblings < _COUNTED_PER_REPLY)
        else:
            self._note_success(result, new=True)
            self.stale_calls = self.stale_results = 0
        self.answered += 1
        self.since_news += 1
        self.since_change += 1
        times = min(signs.get("stuck_checks", 1), 0xFFFF) if signs else 1
        self.recent = recent[(1 - _WINDOW) * _SIZE :] + _ENTRY.pack(key, question, answer, step, nanos_before, times)
        return signs

    def _note_success(self, result: int, *, new: bool) -> None:
        self.failures = self.failures << 1 & _LAST_24
        if new:
            self.since_news = 0
            if not result or result & _SHORT:
                self.since_change = 0

    def _weigh(
        self, key: bytes, question: bytes, answer: bytes, result: int, failed: bool, is_receipt: bool, counts: bool
    ) -> Signs:
        """The signs of a call that failed, or whose result is not new."""
        recent = self.recent
        earlier = recent.rfind(key) if key is not _UNKNOWN else -1
        seen = result and recent.find(answer) >= 0
        signs = self._repeats(key, earlier, result, failed) if earlier >= 0 else {}
        if failed:
            if counts:
                self.failures = (self.failures << 1 | 1) & _LAST_24
            if seen:
                signs["same_errors"] = 1 + recent.count(answer, -11 * _SIZE)
            self._add_failure_signs(signs, question)
        else:
            self._note_success(result, new=earlier < 0)
        self.stale_calls = self.stale_calls + counts if earlier >= 0 or (failed and seen) else 0
        self.stale_results = self.stale_results + counts if seen and not is_receipt else 0
        if self.stale_calls:
            signs["stale_calls"] = self.stale_calls
        if self.stale_results:
            signs["stale_results"] = self.stale_results
        return signs

    def _add_failure_signs(self, signs: Signs, question: bytes) -> None:
        signs["errors_in_8"] = (self.failures & _LAST_8).bit_count()
        signs["errors_in_24"] = failures = self.failures.bit_count()
        if question is _UNKNOWN or not (asked := self.recent.count(question)):
            return
        # With nothing new between, a call that fails again is a repeat however it fails.
        if tries := self.recent.count(question, -self.since_news * _SIZE):
            signs["repeats"] = max(1 + tries, signs.get("repeats", 0))
        if "stuck_checks" in signs and failures - asked - 1 >= _OTHER_FAILURES:
            signs["thrashing"] = signs["stuck_checks"]

    def _repeats(self, key: bytes, earlier: int, result: int, failed: bool) -> Signs:
        if result & _SHORT:  # "scrolled", between pages that are new, is no repeat
            times = self.recent.count(key, -self.since_news * _SIZE)
            return {"repeats": 1 + times} if times else {}
        # A failure is counted for as long as it keeps coming back, and not only within the window.
        times = self._entry_at(earlier).times if failed else self.recent.count(key)
        unchanged = self.recent.count(key, -self.since_change * _SIZE)
        return {"repeats": 1 + unchanged, "stuck_checks": 1 + times} if unchanged else {"stuck_checks": 1 + times}

    def origin(self, sign: str, count: int) -> Entry:
        """The call at which the loop began that the latest call has shown."""
        recent = self.recent
        at = len(recent) - _SIZE
        if sign in ("errors_in_8", "errors_in_24"):
            bits = self.failures & (_LAST_8 if sign == "errors_in_8" else _LAST_24)
            return self._entry_at(max(0, len(recent) - bits.bit_length() * _SIZE))
        if sign in ("stale_calls", "stale_results"):
            at = max(0, len(recent) - count * _SIZE)
        entry = self._entry_at(at)
        if sign == "same_errors":
            return self._entry_at(recent.find(entry.answer, -12 * _SIZE))
        first = recent.find(entry.call if entry.times > 1 or sign != "repeats" else entry.question)
        by_call = sign != "stale_results" and entry.call != _UNKNOWN and first < at
        return self._entry_at(first if by_call else recent.find(entry.answer))

    def _entry_at(self, offset: int) -> Entry:
        return Entry(*_ENTRY.unpack_from(self.recent, offset - offset % _SIZE))
