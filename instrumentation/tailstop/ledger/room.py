"""Whether a call fits under its limits, and with how much output."""

import math

from msgspec import Struct

from tailstop.core.budgets import LARGEST, UNLIMITED, Measure, in_words
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.holds import TYPICAL_OUTPUT, CallCost, affordable, lions_share, share
from tailstop.ledger.covers import Cover
from tailstop.ledger.records import RunRecord

NEARLY_SPENT = 0.9  # from here on, a call's own output limit is no longer lowered to fit


class Fits(Struct, gc=False):
    nanos: int
    tokens: int
    output_limit: int | None = None
    limited_by: str = ""
    partial: bool = False


class Blocked(Struct, gc=False):
    cover: Cover
    measure: Measure
    detail: str = ""


class Busy(Struct, gc=False):
    """Only calls in flight stand in the way."""

    cover: Cover


class Room(Struct, gc=False):
    """In output tokens: what the tightest ceiling would cover if nothing were held, and what all cover as it is."""

    alone: int = UNLIMITED
    now: int = UNLIMITED
    tightest: Cover | None = None
    measure: Measure = "nanos"
    fullest: Cover | None = None

    def narrow(self, cover: Cover, measure: Measure, left: int, held: int, fixed: int, rate: float) -> None:
        alone = affordable(left, fixed, rate)
        now = affordable(left - held, fixed, rate) if held else alone
        if alone < self.alone or self.tightest is None:
            self.alone, self.tightest, self.measure = alone, cover, measure
        if now < self.now:
            self.now, self.fullest = now, cover


def fit(run: RunRecord, covers: list[Cover], cost: CallCost, is_tool: bool) -> Fits | Blocked | Busy:
    own = cost.output_limit
    want = cost.output_most if own is None or not cost.output_most else own
    capped = False
    for cover in covers:
        if cover.limit.output < want and cost.can_limit and cost.least_output < want:
            capped, want = True, max(cover.limit.output, cost.least_output)
    typical = min(want, max(TYPICAL_OUTPUT, run.longest_reply))
    strict, loose, busy = Room(), Room(), None
    for cover in covers:
        limit, account = cover.limit, cover.account
        if not limit.stops:
            continue
        if measure := _counted_out(cover, is_tool):
            return Blocked(cover, measure)
        if account.in_flight >= limit.concurrent and is_tool == (cover.tool is not None):
            busy = cover
        room = loose if limit.backstop else strict
        if limit.nanos != UNLIMITED:
            left, rate = limit.nanos - account.nanos, cost.output_rate * cost.choices
            room.narrow(cover, "nanos", left, account.held_nanos, cost.input_nanos, rate)
        if limit.tokens != UNLIMITED:
            left, rate = limit.tokens - account.tokens, cost.choices if want else 0
            room.narrow(cover, "tokens", left, account.held_tokens, cost.input_tokens, rate)
    if loose.tightest and loose.alone < typical:
        return _too_little(loose.tightest, loose.measure, cost, typical)
    if strict.tightest:
        answer = _within(strict, strict.tightest, run, cost, want, chosen=own is not None or capped)
    else:
        answer = _holding(cost, typical)
    if not isinstance(answer, Fits):
        return answer
    if waits_for := busy or (loose.fullest if loose.now < typical else None):
        return Busy(waits_for)
    if capped and answer.output_limit is None:
        answer.output_limit = want
    return answer


def _counted_out(cover: Cover, is_tool: bool) -> Measure | None:
    limit, account = cover.limit, cover.account
    if is_tool and account.tool_calls >= limit.tool_calls:
        return "tool_calls"
    if not is_tool and account.steps >= limit.steps:
        return "steps"
    return "time_ns" if not cover.kills and account.time_ns >= limit.time_ns else None


def _within(room: Room, cover: Cover, run: RunRecord, cost: CallCost, want: int, chosen: bool) -> Fits | Blocked | Busy:
    """`chosen`: the request or a budget's cap set `want`, which otherwise is all that the model might write."""
    least = min(cost.least_output, want) if cost.can_limit else want
    if room.alone < least:
        return _too_little(cover, room.measure, cost, least)
    if chosen and want > room.alone and nearly_spent(cover, room.measure):
        return _too_little(cover, room.measure, cost, want)
    if want == least or (want <= room.alone if chosen else want <= room.now // 2):
        tokens = want
    else:
        tokens = max(least, min(want, _share(room, run, cost)))
    if tokens > room.now:
        return Busy(room.fullest or cover)
    fits = _holding(cost, tokens)
    if tokens < want:
        fits.output_limit, fits.limited_by, fits.partial = tokens, cover.limit.name, tokens < room.alone
    return fits


def nearly_spent(cover: Cover, measure: Measure) -> bool:
    limit: int = getattr(cover.limit, measure)
    return cover.used(measure, 0) >= NEARLY_SPENT * limit


def _share(room: Room, run: RunRecord, cost: CallCost) -> int:
    if run.history.outgrown:
        return room.alone
    if cost.streams and room.now == room.alone and not run.history.side_by_side:
        return lions_share(room.alone)
    return share(room.alone, room.now, run.longest_reply, cost.streams)


def _holding(cost: CallCost, output: int) -> Fits:
    nanos = cost.input_nanos + math.ceil(output * cost.choices * cost.output_rate)
    return Fits(min(nanos, LARGEST), min(cost.input_tokens + output * cost.choices, LARGEST))


def _too_little(cover: Cover, measure: Measure, cost: CallCost, output: int) -> Blocked:
    needed = getattr(_holding(cost, output), measure)
    return Blocked(cover, measure, f", and the next call could take {in_words(measure, needed)}")


def share_used(covers: list[Cover], now_ns: int) -> float:
    used = 0.0
    for cover in covers:
        limit, account = cover.limit, cover.account
        if limit.caps:
            shares = account.nanos / (limit.nanos or 1), account.tokens / (limit.tokens or 1)
            used = max(used, *shares, account.steps / (limit.steps or 1))
            if limit.time_ns != UNLIMITED:
                used = max(used, cover.used("time_ns", now_ns) / (limit.time_ns or 1))
    return used


def pressure(run: RunRecord, covers: list[Cover], cost: CallCost, held: Fits, now_ns: int) -> str | None:
    """What to tell the model when only a few more calls like its last one would fit."""
    for cover in covers if run.account.steps else ():
        limit, account = cover.limit, cover.account
        if not limit.stops or limit.backstop:
            continue
        if (left := limit.steps - account.steps) <= max(2, min(limit.steps // 10, 10)):
            return _ask_to_finish("steps", left)
        if limit.nanos != UNLIMITED and _nearly_out(limit.nanos, account.nanos, run.last_nanos, cost, held.nanos):
            return _ask_to_finish("nanos", limit.nanos - account.nanos)
        if limit.tokens != UNLIMITED and _nearly_out(limit.tokens, account.tokens, run.last_tokens, cost, held.tokens):
            return _ask_to_finish("tokens", limit.tokens - account.tokens)
        if limit.time_ns != UNLIMITED:
            left = limit.time_ns - cover.used("time_ns", now_ns)
            if left <= max(3 * run.last_time_ns, min(limit.time_ns // 5, 120 * NS_PER_SECOND)):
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
