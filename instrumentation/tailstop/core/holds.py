"""How much output a call may be allowed, given what its budgets have left."""

from typing import Annotated

from msgspec import Meta, Struct

from tailstop.core.budgets import LARGEST, UNLIMITED, Count

TYPICAL_OUTPUT = 2_000  # tokens held under the backstop alone
FIRST_SHARE = 8_192  # the fewest tokens given to a lone call that set no limit
LATER_SHARE = 4_096  # and to one that runs beside others
LONG_REPLY = 65_536  # few models can write more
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


def affordable(left: int, fixed: int, rate: float) -> int:
    """The output tokens that `left` pays for after the fixed part, or -1 when that alone is too much."""
    if not fixed and not rate:
        return UNLIMITED
    if left < fixed:
        return -1
    return int((left - fixed) / rate) if rate else UNLIMITED


def lions_share(alone: int) -> int:
    """The limit for a stream in a run that has made its calls one at a time. It leaves room for others to join it."""
    if alone // 10 < LATER_SHARE:
        return alone
    return min(alone - alone // 10, max(LONG_REPLY, alone // 2))


def share(alone: int, now: int, longest_reply: int, streams: bool) -> int:
    """The limit for a call whose worst case would take too much of the budget, so that other calls fit beside it.

    `alone` is the output that the budget would cover if nothing were held, and `now` what it covers as it is.
    """
    tokens = max(FIRST_SHARE, alone // 3) if now == alone else max(LATER_SHARE, now // 8)
    tokens = max(tokens, 2 * longest_reply, alone // MOST_STREAMS if streams else 0)
    return alone if 3 * tokens > 2 * alone else tokens
