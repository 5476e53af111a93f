"""What is said in a run and who says it, and the loop facts that show there. These span all of its agents."""

import struct

from msgspec import Struct
from xxhash import xxh32_digest

from tailstop.core.events import Step, ToolCall
from tailstop.core.fingerprints import GIST

_WINDOW = 48 * 4
_MESSAGE, _REPLY, _PROGRESS, _GIST = range(4)
_pack_pair = struct.Struct("<qq").pack
_COMPACTIONS_APART = 4  # with more steps than this between two compactions, the context had room for work
_STUCK_CHARACTERS = 16_000  # about 4,000 tokens
_STUCK_TIMES = 16
_PIECES_PER_LOOK = 32
_STALLED_PER_REPORT = 4  # so that an application that reports seldom gets a nudge before a kill


class Streak(Struct, array_like=True, gc=False):
    count: int
    first_step: int
    nanos_before: int
    last_step: int


class Talk(Struct, array_like=True, gc=False):
    """Its methods say by how much each streak grows, and end the streaks that are over."""

    heard: bytes = b""  # four bytes for each recent message, reply and report of progress
    moves: bytes = b""  # the same for handoffs, and for tool calls once there has been a handoff
    streaks: dict[str, Streak] = {}
    speaker: str = ""
    quiet_since_ns: int = 0
    reported_at_step: int = 0
    bounced_after_step: int = 0

    def end(self, *signs: str) -> None:
        for sign in signs:
            self.streaks.pop(sign, None)

    def hears_news(self, message: int, *, by_gist: bool) -> bool:
        """Text-only agents get their results as user messages, so one that was heard before is no news."""
        is_new = self._is_new(message, _MESSAGE)
        has_new_gist = self._is_new(message & GIST, _GIST)
        if not (has_new_gist if by_gist else is_new):
            return False
        if self.streaks:
            self.end("idle_replies", "swelling_steps")
            if self.heard.find(xxh32_digest(_pack_pair(message, _REPLY))) < 0:  # not just another agent's words
                self.end("bounces")
        return True

    def after_step(self, step: Step, number: int, growth: int, *, news: bool) -> dict[str, int]:
        """`growth` is by how many tokens this agent's context has grown."""
        if step.failed:
            return {"retries": 1}
        if step.compaction:
            if "compactions" in self.streaks and number - self.streaks["compactions"].last_step > _COMPACTIONS_APART:
                self.end("compactions")
            return {"compactions": 1}
        self.end("retries")
        if step.tools_asked or not (step.reply or step.blank):
            self.end("swelling_steps")
            return {}
        grown = {}
        # A context that shrinks is another conversation, in which the same words are no repeat.
        if step.blank or not (self._is_new(step.reply, _REPLY) or news or growth < 0):
            grown["idle_replies"] = 1
        else:
            self.end("idle_replies")
        if growth > 0 and not news:
            grown["swelling_steps"] = 1
        else:
            self.end("swelling_steps")
        if step.agent != self.speaker and not news:
            grown |= self.after_handoff(self.speaker, step.agent, number - 1)
        return grown

    def after_handoff(self, giver: str, taker: str, number: int) -> dict[str, int]:
        """One handoff can show as a tool call, a mark and a change of speaker, and counts once."""
        if self._is_new_move(xxh32_digest(f"{giver}\0{taker}".encode("utf-8", "replace"))):
            return {}
        counted, self.bounced_after_step = 0 < number == self.bounced_after_step, number
        return {} if counted else {"bounces": 1}

    def after_report(self, progress: int, number: int) -> dict[str, int]:
        steps = min(number - self.reported_at_step, _STALLED_PER_REPORT)
        self.reported_at_step = number
        if not progress or self._is_new(progress, _PROGRESS):
            self.end("stalled_steps")
            return {}
        return {"stalled_steps": steps} if steps else {}

    def is_new_call(self, call: ToolCall) -> bool:
        return self._is_new_move(xxh32_digest(_pack_pair(call.arguments, call.result)))

    def _is_new_move(self, key: bytes) -> bool:
        new = self.moves.find(key) < 0
        if new:
            self.moves = self.moves[4 - _WINDOW :] + key
        return new

    def _is_new(self, fingerprint: int, kind: int) -> bool:
        key = xxh32_digest(_pack_pair(fingerprint, kind))
        at = self.heard.find(key)
        rest = self.heard[4 - _WINDOW :] if at < 0 else self.heard[:at] + self.heard[at + 4 :]
        self.heard = rest + key
        return at < 0


class StreamWatch:
    """Finds a streamed reply that has got stuck: its last 16,000 characters are one passage, 16 times or more."""

    def __init__(self) -> None:
        self._tail, self._pieces = "", 0

    def is_stuck(self, texts: list[str]) -> bool:
        """`texts` are all the pieces of the reply so far."""
        if len(texts) < self._pieces + _PIECES_PER_LOOK:
            return False
        new, self._pieces = "".join(texts[self._pieces :]), len(texts)
        tail = self._tail = (self._tail + new)[-_STUCK_CHARACTERS:]
        if len(tail) < _STUCK_CHARACTERS:
            return False
        longest = _STUCK_CHARACTERS // _STUCK_TIMES
        period = tail.find(tail[:longest], 1, 2 * longest)
        return period > 0 and tail[period:] == tail[:-period]
