"""The tool calls of one agent in one turn. Each is asked one thing: did it bring anything new?

| the call                                                   | is                                          |
|------------------------------------------------------------|---------------------------------------------|
| a result or an error that has not been seen                | news, which ends every streak               |
| a new call that gets a known receipt, as a write does      | news                                        |
| nothing new, but the agent is waiting                      | left out, until the wait is long or costly  |
| an earlier call and its result, or an earlier error        | stale                                       |
| a new call whose answer is known, and is no receipt        | stale, but only `stale_results` counts it   |

The loop facts are counts of the stale calls, and a `Loop` is the sum of the calls that one of them counted.
"""

import struct

from msgspec import Struct
from xxhash import xxh32_digest

from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Step, ToolCall
from tailstop.core.fingerprints import (
    COMPLAINT,
    FAILED,
    GIST,
    NUMBERED,
    PAGE,
    PAYLOAD,
    SHORT,
    SLEEPS,
    TERSE,
    has_free_text,
    rewords,
)
from tailstop.core.loop_signs import MAX_NAME, SIGNS, Loop, Signs

WINDOW = 24  # calls that are kept whole
LONGEST_CYCLE = 208  # different calls of which a 4-byte key is kept

# The model has not seen the results of calls that it asked for together. So only a few of them lengthen a streak,
# and several steps lie between the nudge and the kill.
COUNTED_PER_REPLY = 2

BLOCKS_NS = 3 * NS_PER_SECOND  # a call or a pause that takes this long is a short wait
LOOKS_PER_SHORT_WAIT, LOOKS_PER_LONG_WAIT = 2, 6  # the calls after a wait that belong to it
SLOW_FAILURES = 10  # are taken for waits, as those of a client that times out until its server is up
MAX_WAIT_NANOS = 5 * NANOS_PER_USD
MAX_WAIT_NS, MAX_WAIT_CALLS = 1800 * NS_PER_SECOND, 200  # a wait is long once it has passed both

_BRIEF = SHORT | TERSE
_pack = struct.Struct("<qq").pack


class Call(Struct, array_like=True, gc=False):
    tool: str
    arguments: int
    result: int  # with FAILED set if it failed
    step: int
    nanos: int  # its own cost and its share of the step that asked for it
    times: int = 1  # that it has got this result, each within the window of the one before
    first_step: int = 0  # these two are of the earlier of those times
    earlier_nanos: int = 0
    stale: bool = False
    in_loop: bool = False  # `Lane.loop` has counted it


class Wait(Struct, array_like=True, gc=False):
    """The waiting since the latest news."""

    began_ns: int
    calls: int = 0
    nanos: int = 0
    answers: bytes = b""  # four bytes for each different one
    most_answers: int = 1 + LOOKS_PER_SHORT_WAIT

    def is_over(self, now_ns: int) -> bool:
        """An agent that waits looks at a few things. One that goes through many is in a cycle with slow calls in it."""
        is_long = self.calls >= MAX_WAIT_CALLS and now_ns - self.began_ns >= MAX_WAIT_NS
        return is_long or self.nanos >= MAX_WAIT_NANOS or len(self.answers) > 4 * self.most_answers


class Lane(Struct, array_like=True, gc=False):
    """The ledger stores it as an array, so a new field goes last."""

    depth: int = 0
    busy_until_ns: int = 0
    user_message: int = 0
    context_tokens: int = 0
    unanswered: int = 0  # tool calls of the latest reply that are still to come
    answered: int = 0  # and those that are in `recent`
    seen: bytes = b""  # a key for each different call and its result
    since_news: int = 0  # calls from the last new one that succeeded
    since_change: int = 0  # and from the last of those that looked like an edit or a write
    failures: int = 0  # a bit for each call of the window
    stale_calls: int = 0
    stale_results: int = 0
    unused: tuple[str, ...] = ()  # keeps the later fields in their stored places
    asked_ns: int = 0  # when the first of the replies that are weighed as one ended
    recent: list[Call] = []
    answers: bytes = b""  # the gist of each result in `recent`, to search quickly
    step_nanos: int = 0  # what the latest reply cost, less the shares of its calls so far
    step_tokens: int = 0
    step: int = 0  # its number in the run
    looks: int = 0  # calls that still belong to the latest wait
    wait: Wait | None = None
    loop: Loop | None = None

    def start_afresh(self) -> None:
        self.seen = self.answers = b""
        self.recent, self.loop, self.failures = [], None, 0
        self.note_news()

    def note_news(self) -> None:
        self.stale_calls = self.stale_results = self.since_news = self.since_change = 0
        self.wait = None

    def note_pause(self, pause_ns: int, idle_ns: int, long_ns: float) -> None:
        """`idle_ns` is the part of the pause in which no other agent worked either."""
        if pause_ns >= long_ns:
            self.looks = LOOKS_PER_LONG_WAIT
        elif idle_ns >= BLOCKS_NS:
            self.looks = max(self.looks, LOOKS_PER_SHORT_WAIT)

    def takes_for_note(self, step: Step, *, idle: bool) -> bool:
        """Whether the step's message may be a harness's note, in which a number that changes is no news.

        Beside a result it is, unless it is a page that shows what a brief result does not. Elsewhere it is one only if
        it opens with a count, in a conversation that goes on.
        That shows in a context that holds the last reply, or in replies that are `idle` already.
        """
        if self.answered and self.recent:
            result = self.recent[-1].result
            return not (step.user_message & PAGE and result & _BRIEF and result < FAILED)
        return bool(step.user_message & NUMBERED) and (idle or step.context_tokens >= self.step_tokens > 0)

    def expect_calls(self, step: Step, number: int) -> None:
        """Replies that came side by side, as those of threads do, are weighed as one."""
        self.step = number
        if step.start_ns < (self.busy_until_ns if self.unanswered > 0 else self.asked_ns):
            self.unanswered = max(self.unanswered, 0) + step.tools_asked
            self.step_nanos += step.cost_nanos
            return
        self.unanswered, self.answered, self.step_nanos = step.tools_asked, 0, step.cost_nanos
        if step.tools_asked:
            self.asked_ns = step.end_ns

    def add(self, event: ToolCall, steps: int, long_ns: float) -> tuple[Call, Signs | None]:
        """The call as it was judged, and the loop facts that it raises."""
        share = self.step_nanos // self.unanswered if self.unanswered > 1 else self.step_nanos
        siblings = self.answered if self.unanswered > 0 else 0
        self.step_nanos -= share
        self.unanswered -= 1
        result = event.result | FAILED if event.failed else event.result
        call = Call(event.tool[:MAX_NAME], event.arguments, result, self.step or steps, share + event.cost_nanos)
        key = xxh32_digest(_pack(call.arguments, result) + call.tool.encode("utf-8", "replace"))
        answer = (result & GIST | (result >= FAILED) << 30).to_bytes(4)
        repeated = key in self.seen
        known = result != 0 and answer in self.answers
        waiting = self._is_waiting(event, result >= FAILED, repeated, long_ns)
        signs = None
        if known and not (repeated or result >= FAILED or call.arguments & SLEEPS) and self._is_receipt(call):
            known = False
        if repeated or known:
            if waiting and self._may_wait(event, call, answer):
                return call, None
            if siblings and self._has_twin(call, siblings):
                return call, None
            signs = self._weigh(call, repeated, counts=siblings < COUNTED_PER_REPLY)
        elif result >= FAILED:
            self.stale_calls = self.stale_results = 0
            self.wait, signs = None, {}
        else:
            self._note_work(call)
        self._remember(call, answer, siblings)
        if not repeated and call.arguments and event.result:
            self.seen = self.seen[4 - 4 * LONGEST_CYCLE :] + key
        if signs is not None and result >= FAILED:
            self._add_failure_signs(call, signs, waiting)
        return call, signs

    def _is_waiting(self, event: ToolCall, failed: bool, repeated: bool, long_ns: float) -> bool:
        took_ns = event.end_ns - event.start_ns
        if event.arguments & SLEEPS or (took_ns >= long_ns and not failed):
            self.looks = LOOKS_PER_LONG_WAIT
        elif took_ns >= BLOCKS_NS and repeated and not (failed and self.wait and self.wait.calls >= SLOW_FAILURES):
            self.looks = max(self.looks, 0 if failed else LOOKS_PER_SHORT_WAIT)
        elif self.looks:
            self.looks -= 1
            return not event.arguments & PAYLOAD
        else:
            return False
        return True

    def _may_wait(self, event: ToolCall, call: Call, answer: bytes) -> bool:
        wait = self.wait = self.wait or Wait(event.start_ns)
        wait.calls += 1
        wait.nanos += call.nanos
        if self.looks > LOOKS_PER_SHORT_WAIT:
            wait.most_answers = LOOKS_PER_LONG_WAIT
        if answer not in wait.answers:
            wait.answers = wait.answers[-4 * LOOKS_PER_LONG_WAIT :] + answer
        return not wait.is_over(event.end_ns)

    def _has_twin(self, call: Call, siblings: int) -> bool:
        """Equal calls or errors in one reply count once. That covers calls that were cancelled when one failed."""
        if call.result >= FAILED:
            return any(_same_answer(call, other) for other in self.recent[-siblings:])
        return any(_same_call(call, other) and call.result == other.result for other in self.recent[-siblings:])

    def _note_work(self, call: Call) -> None:
        since_change = self.since_change
        self.note_news()
        if call.result and not (call.result & _BRIEF or call.arguments & PAYLOAD):
            self.since_change = since_change

    def _weigh(self, call: Call, repeated: bool, counts: bool) -> Signs:
        """The signs of a call whose result is not new."""
        failed, signs = call.result >= FAILED, {}
        if repeated:
            signs = self._repeats(call)
        self.stale_calls = self.stale_calls + counts if repeated or failed else 0
        self.stale_results = 0 if repeated and call.result & _BRIEF and not failed else self.stale_results + counts
        call.stale = "repeats" in signs or not repeated or self.stale_calls > 1  # a check after a change is work
        if self.stale_calls:
            signs["stale_calls"] = self.stale_calls
        if self.stale_results:
            signs["stale_results"] = self.stale_results
        return signs

    def _is_receipt(self, call: Call) -> bool:
        """Whether a new call with a known answer did work all the same, as each call of a batch does.

        It is taken to have, unless it only rewords a call that got this answer, or its tool usually has more to say.
        """
        if call.result & COMPLAINT:
            return False
        if call.result & TERSE or call.arguments & PAYLOAD or not call.arguments:
            return True
        own = [other for other in self.recent if other.tool == call.tool and other.result < FAILED]
        alike = [other for other in own if _same_answer(call, other)]
        if any(rewords(call.arguments, other.arguments) for other in alike[-3:]):
            return False
        if self.stale_results and own and (own[-1].times > 1 or (own[-1].stale and not has_free_text(call.arguments))):
            return False
        return len({other.result & GIST for other in own}) <= 3

    def _repeats(self, call: Call) -> Signs:
        same = [at for at, other in enumerate(self.recent) if other.result == call.result and _same_call(call, other)]
        if not same:
            return {}
        last = self.recent[same[-1]]
        call.times, call.first_step = last.times + 1, last.first_step or last.step
        call.earlier_nanos = last.earlier_nanos + last.nanos
        brief = call.result & _BRIEF  # "scrolled", between pages that are new, is no repeat
        start = len(self.recent) - (self.since_news if brief else self.since_change)
        signs = {} if brief else {"stuck_checks": call.times}
        if unchanged := sum(at >= start for at in same):
            signs["repeats"] = 1 + unchanged
        return signs

    def _remember(self, call: Call, answer: bytes, siblings: int) -> None:
        self.recent.append(call)
        if len(self.recent) > WINDOW:
            del self.recent[0]
        self.answers = self.answers[4 - 4 * WINDOW :] + answer
        if call.result < FAILED or siblings < COUNTED_PER_REPLY:
            self.failures = (self.failures << 1 | (call.result >= FAILED)) & (1 << WINDOW) - 1
        self.answered += 1
        self.since_news += 1
        self.since_change += 1

    def _add_failure_signs(self, call: Call, signs: Signs, waiting: bool) -> None:
        signs["errors_in_8"] = (self.failures & 0xFF).bit_count()
        signs["errors_in_24"] = failures = self.failures.bit_count()
        if call.result != FAILED and (times := len(self._counted_by("same_errors", call))) > 1:
            signs["same_errors"] = times
        # With nothing new between, a call that fails again is a repeat however it fails.
        tries = [other for other in self.recent[-self.since_news :] if _same_call(call, other)]
        if len(tries) > max(1, signs.get("repeats", 0)) and not waiting:
            signs["repeats"] = len(tries)
        if "stuck_checks" in signs and failures - sum(_same_call(call, other) for other in self.recent) >= 3:
            signs["thrashing"] = signs["stuck_checks"]

    def note_loop(self, call: Call, signs: Signs, run_nanos: int) -> Loop | None:
        """The loop that the latest call is part of, by the sign that describes it best."""
        high = [name for name, sign in SIGNS.items() if signs.get(name, 0) >= sign.shows_at]
        if "stuck_checks" in high and call.result < FAILED:  # it may be a test that keeps passing
            high.remove("stuck_checks")
        if not high:
            return None
        streak = self.recent[-self.stale_calls :] if self.stale_calls > 1 else ()
        sign = "stale_calls" if any(not _same_answer(call, other) for other in streak) else high[0]
        if sign in ("stuck_checks", "thrashing"):
            other_nanos = run_nanos - call.earlier_nanos - call.nanos
            return Loop(sign, call.times, (call.tool,), call.first_step, call.step, other_nanos, run_nanos)
        calls, loop = self._counted_by(sign, call), self.loop
        if loop and loop.sign == sign and any(other.in_loop for other in calls):
            calls = [other for other in calls if not other.in_loop]
        else:
            loop = Loop(sign, 0, (), calls[0].step, 0, 0, 0)
            for other in self.recent:
                other.in_loop = False
        for other in calls:
            other.in_loop = True
            loop = loop.with_call(other.tool, other.step, other.nanos, run_nanos)
        self.loop = loop
        return loop

    def _counted_by(self, sign: str, call: Call) -> list[Call]:
        recent = self.recent
        match sign:
            case "repeats":
                return [other for other in recent[-self.since_change :] if _same_call(call, other)]
            case "same_errors":
                return [other for other in recent[-12:] if _same_answer(call, other)]
            case "errors_in_8" | "errors_in_24":
                return [other for other in recent[-8 if sign == "errors_in_8" else 0 :] if other.result >= FAILED]
        return recent[-(self.stale_calls if sign == "stale_calls" else self.stale_results) :]


def _same_call(one: Call, other: Call) -> bool:
    return one.arguments == other.arguments != 0 and one.tool == other.tool


def _same_answer(one: Call, other: Call) -> bool:
    return not (one.result ^ other.result) & (FAILED | GIST)
