"""What is said in a run and who says it, and the loop facts that show there. These span all of its agents."""

import struct

from msgspec import Struct
from xxhash import xxh32_digest

from tailstop.core.events import Step

_WINDOW = 32 * 4
_MESSAGE, _REPLY, _PROGRESS = range(3)
_pack_pair = struct.Struct("<qq").pack
_COMPACTIONS_APART = 4  # with more steps than this between two compactions, the context had room for work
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

    def starts_turn(self, message: int) -> bool:
        """Text-only agents get their results as user messages, so only one that is new starts a turn."""
        if not self._is_new(message, _MESSAGE):
            return False
        if self.streaks:
            self.end("idle_replies", "swelling_steps")
            if self.heard.find(xxh32_digest(_pack_pair(message, _REPLY))) < 0:  # not just another agent's words
                self.end("bounces")
        return True

    def after_step(self, step: Step, number: int, growth: int, *, new_turn: bool) -> dict[str, int]:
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
        if step.blank or not (self._is_new(step.reply, _REPLY) or new_turn or growth < 0):
            grown["idle_replies"] = 1
        else:
            self.end("idle_replies")
        if growth > 0 and not new_turn:
            grown["swelling_steps"] = 1
        else:
            self.end("swelling_steps")
        if step.agent != self.speaker and not new_turn:
            grown |= self.after_handoff(self.speaker, step.agent, number - 1)
        return grown

    def after_handoff(self, giver: str, taker: str, number: int) -> dict[str, int]:
        """One handoff can show as a tool call, a mark and a change of speaker, and counts once."""
        if self.is_new_move(xxh32_digest(f"{giver}\0{taker}".encode("utf-8", "replace"))):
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

    def is_new_move(self, key: bytes) -> bool:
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
