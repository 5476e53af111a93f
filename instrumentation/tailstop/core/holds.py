"""Whether a call fits under its limits, and how much to hold for it.

A call's input is known, but its output is not. So each limit on dollars or tokens is turned into the output tokens
that it could still pay for. The call goes unchanged if its longest reply fits. Otherwise it gets an output limit,
waits for calls in flight, or is refused. The backstop never edits a request: it only asks for room for a typical reply.
"""

import math
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from tailstop.core.accounts import AppliedLimit, Overrun
from tailstop.core.budgets import LARGEST, UNLIMITED, Count, Measure, in_words
from tailstop.core.events import NS_PER_SECOND

TYPICAL_OUTPUT = 2_000  # tokens held under the backstop alone
FIRST_SHARE = 8_192  # the fewest tokens given to a lone call that set no limit
LATER_SHARE = 4_096  # and to one that runs beside others
LONG_REPLY = 65_536  # few models can write more
NEARLY_SPENT = 0.9  # from here on, a call's own output limit is no longer lowered to fit
MOST_STREAMS = 16  # on shares at once; more of them wait, since a stream that is cut cannot be asked for again


class CallCost(Struct, gc=False, omit_defaults=True):
    """What a request shows of its cost. All zeros is a free call."""

    input_tokens: Count = 0
    input_nanos: Count = 0
    output_rate: Annotated[float, Meta(ge=0, le=LARGEST)] = 0.0  # nanodollars a token
    output_limit: Count | None = None  # the request's own
    output_most: Count = 0  # that the model might write
    choices: Annotated[int, Meta(ge=1, le=LARGEST)] = 1
    least_output: Count = 16  # the smallest limit that the provider takes
    can_limit: bool = True
    streams: bool = False  # so a reply that our limit cuts cannot be asked for again


class PastCalls(Protocol):
    """What a run's earlier calls suggest about its next."""

    last_nanos: int
    last_tokens: int
    last_time_ns: int
    longest_reply: int

    @property
    def outgrown(self) -> bool:
        """A reply was cut short at its share of the budget."""

    @property
    def side_by_side(self) -> bool:
        """Calls have been in flight together."""


class Fits(Struct, gc=False):
    """The call may go, and this much is held for it."""

    nanos: int
    tokens: int
    output_limit: int | None = None  # None leaves the request as it is
    limited_by: str = ""  # the budget that set that limit
    partial: bool = False  # the limit is only a share of what the budget has left


class Busy(Struct, gc=False):
    """Only calls in flight stand in the way."""

    applied: AppliedLimit


class Room(Struct, gc=False):
    """In output tokens: what the limits would pay for if nothing were held (`alone`), and as they stand (`now`)."""

    alone: int = UNLIMITED
    now: int = UNLIMITED
    tightest: AppliedLimit | None = None
    measure: Measure = "nanos"
    fullest: AppliedLimit | None = None

    def narrow(self, applied: AppliedLimit, measure: Measure, left: int, held: int, fixed: int, rate: float) -> None:
        alone = _affordable(left, fixed, rate)
        now = _affordable(left - held, fixed, rate) if held else alone
        if alone < self.alone or self.tightest is None:
            self.alone, self.tightest, self.measure = alone, applied, measure
        if now < self.now:
            self.now, self.fullest = now, applied


def fit(past: PastCalls, limits: list[AppliedLimit], cost: CallCost, is_tool: bool) -> Fits | Overrun | Busy:
    """`want` is the longest reply that the call could get: by its own limit, a budget's cap, or else the model's."""
    own = cost.output_limit
    want = cost.output_most if own is None or not cost.output_most else own
    capped = False
    for applied in limits:
        if applied.limit.output < want and cost.can_limit and cost.least_output < want:
            capped, want = True, max(applied.limit.output, cost.least_output)
    typical = min(want, max(TYPICAL_OUTPUT, past.longest_reply))
    strict, backstop, busy = Room(), Room(), None
    for applied in limits:
        limit, account = applied.limit, applied.account
        if not limit.stops:
            continue
        if measure := _counted_out(applied, is_tool):
            return Overrun(applied, measure)
        if account.in_flight >= limit.concurrent and is_tool == (applied.tool is not None):
            busy = applied
        room = backstop if limit.backstop else strict
        if limit.nanos != UNLIMITED:
            left, rate = limit.nanos - account.nanos, cost.output_rate * cost.choices
            room.narrow(applied, "nanos", left, account.held_nanos, cost.input_nanos, rate)
        if limit.tokens != UNLIMITED:
            left, rate = limit.tokens - account.tokens, cost.choices if want else 0
            room.narrow(applied, "tokens", left, account.held_tokens, cost.input_tokens, rate)
    if backstop.tightest and backstop.alone < typical:
        return _too_little(backstop.tightest, backstop.measure, cost, typical)
    if strict.tightest:
        answer = _within(strict, strict.tightest, past, cost, want, chosen=own is not None or capped)
    else:
        answer = _holding(cost, typical)
    if not isinstance(answer, Fits):
        return answer
    if waits_for := busy or (backstop.fullest if backstop.now < typical else None):
        return Busy(waits_for)
    if capped and answer.output_limit is None:
        answer.output_limit = want
    return answer


def _counted_out(applied: AppliedLimit, is_tool: bool) -> Measure | None:
    """The measure in which there is no room for one more call, whatever it costs."""
    limit, account = applied.limit, applied.account
    if is_tool and account.tool_calls >= limit.tool_calls:
        return "tool_calls"
    if not is_tool and account.steps >= limit.steps:
        return "steps"
    return "time_ns" if not applied.kills and account.time_ns >= limit.time_ns else None


def _within(
    room: Room, applied: AppliedLimit, past: PastCalls, cost: CallCost, want: int, chosen: bool
) -> Fits | Overrun | Busy:
    """Sizes the call under the tightest limit. `chosen` says that the request or a budget's cap set `want`."""
    least = min(cost.least_output, want) if cost.can_limit else want
    if room.alone < least:
        return _too_little(applied, room.measure, cost, least)
    if chosen and want > room.alone and nearly_spent(applied, room.measure):
        return _too_little(applied, room.measure, cost, want)
    if want == least or (want <= room.alone if chosen else want <= room.now // 2):
        tokens = want
    else:
        tokens = max(least, min(want, _share(room, past, cost)))
    if tokens > room.now:
        return Busy(room.fullest or applied)
    fits = _holding(cost, tokens)
    if tokens < want:
        fits.output_limit, fits.limited_by, fits.partial = tokens, applied.limit.name, tokens < room.alone
    return fits


def nearly_spent(applied: AppliedLimit, measure: Measure) -> bool:
    limit: int = getattr(applied.limit, measure)
    return applied.used(measure, 0) >= NEARLY_SPENT * limit


def binding_measure(applied: AppliedLimit) -> Measure:
    """Of dollars and tokens, the one that is nearer to its limit."""
    limit, account = applied.limit, applied.account
    tokens_bind = account.tokens / (limit.tokens or 1) > account.nanos / (limit.nanos or 1)
    return "tokens" if limit.nanos == UNLIMITED or tokens_bind else "nanos"


def _share(room: Room, past: PastCalls, cost: CallCost) -> int:
    if past.outgrown:
        return room.alone
    if cost.streams and room.now == room.alone and not past.side_by_side:
        return _lone_stream_share(room.alone)
    return _fair_share(room.alone, room.now, past.longest_reply, cost.streams)


def _holding(cost: CallCost, output: int) -> Fits:
    nanos = cost.input_nanos + math.ceil(output * cost.choices * cost.output_rate)
    return Fits(min(nanos, LARGEST), min(cost.input_tokens + output * cost.choices, LARGEST))


def _too_little(applied: AppliedLimit, measure: Measure, cost: CallCost, output: int) -> Overrun:
    needed = getattr(_holding(cost, output), measure)
    return Overrun(applied, measure, f", and the next call could take {in_words(measure, needed)}")


def pressure(past: PastCalls, limits: list[AppliedLimit], cost: CallCost, held: Fits, now_ns: int) -> str | None:
    """What to tell the model when only a few more calls like its last one would fit."""
    for applied in limits:
        limit, account = applied.limit, applied.account
        if not limit.stops or limit.backstop:
            continue
        if (left := limit.steps - account.steps) <= max(2, min(limit.steps // 10, 10)):
            return _ask_to_finish("steps", left)
        if limit.nanos != UNLIMITED and _nearly_out(limit.nanos, account.nanos, past.last_nanos, cost, held.nanos):
            return _ask_to_finish("nanos", limit.nanos - account.nanos)
        if limit.tokens != UNLIMITED and _nearly_out(limit.tokens, account.tokens, past.last_tokens, cost, held.tokens):
            return _ask_to_finish("tokens", limit.tokens - account.tokens)
        if limit.time_ns != UNLIMITED:
            left = limit.time_ns - applied.used("time_ns", now_ns)
            if left <= max(3 * past.last_time_ns, min(limit.time_ns // 5, 120 * NS_PER_SECOND)):
                return _ask_to_finish("time_ns", left)
    return None


def _nearly_out(limit: int, spent: int, last: int, cost: CallCost, held: int) -> bool:
    unusable = 0 if cost.output_limit is None else min(held, limit * (1 - NEARLY_SPENT))
    return last > 0 and limit - spent - unusable <= max(3 * last, min(limit // 10, 10 * last))


def _ask_to_finish(measure: Measure, left: int) -> str:
    return (
        f"Your budget is nearly spent: {in_words(measure, left)} left, this reply included."
        " Start nothing new. Finish now with your best answer, and say what remains undone."
    )


def _affordable(left: int, fixed: int, rate: float) -> int:
    """The output tokens that `left` pays for after the fixed part, or -1 when that alone is too much."""
    if not fixed and not rate:
        return UNLIMITED
    if left < fixed:
        return -1
    return int((left - fixed) / rate) if rate else UNLIMITED


def _lone_stream_share(alone: int) -> int:
    """The limit for a stream in a run that has made its calls one at a time. It leaves room for others to join it."""
    if alone // 10 < LATER_SHARE:
        return alone
    return min(alone - alone // 10, max(LONG_REPLY, alone // 2))


def _fair_share(alone: int, now: int, longest_reply: int, streams: bool) -> int:
    """The limit for a call whose worst case would take too much of the budget, so that other calls fit beside it.

    `alone` is the output that the budget would cover if nothing were held, and `now` what it covers as it is.
    """
    tokens = max(FIRST_SHARE, alone // 3) if now == alone else max(LATER_SHARE, now // 8)
    tokens = max(tokens, 2 * longest_reply, alone // MOST_STREAMS if streams else 0)
    return alone if 3 * tokens > 2 * alone else tokens
