"""Whether a call paid again for tokens that its last call could have left in the provider's cache, and why."""

from typing import Literal

from msgspec import Struct

from tailstop.core.contexts import Context
from tailstop.core.events import NS_PER_SECOND, Billed, Step

Cause = Literal[
    "cache_off", "cache_model", "cache_tools", "cache_system", "cache_message",
    "cache_idle", "cache_prefix", "cache_lost"
]  # fmt: skip

LEAST_CACHED_TOKENS = 1024  # no provider caches a shorter prompt
SLACK_TOKENS = 256  # providers cache in blocks, and a nudge is in one request only
LIFETIME_NS, LONG_LIFETIME_NS = 300 * NS_PER_SECOND, 3600 * NS_PER_SECOND


class Miss(Struct, array_like=True, gc=False):
    cause: Cause
    message: int  # the first that changed, counting from 1, for `cache_message`
    tokens: int
    nanos: int  # paid above the price of a read


def find_miss(last: Context, step: Step, billed: Billed, kept_tokens: int, unread_rate: float) -> Miss | None:
    """`last` still describes the call before `step`, of whose prompt `step` has `kept_tokens`."""
    missed = kept_tokens - billed.cache_read_tokens
    if missed <= SLACK_TOKENS or kept_tokens < LEAST_CACHED_TOKENS:
        return None
    # Some sources leave out a count of 0.
    read_rate = last.read_rate if billed.read_rate is None and step.model == last.model else billed.read_rate
    if read_rate is None or read_rate >= unread_rate:
        return None
    cause = _cause(last, step, billed)
    message = billed.prompt.changed_message if billed.prompt and cause == "cache_message" else 0
    return Miss(cause, message, missed, round(missed * (unread_rate - read_rate)))


def _cause(last: Context, step: Step, billed: Billed) -> Cause:
    now, before = billed.prompt, last.prompt
    # Claude caches only as far as a request asks, and bills that as a write.
    on_request = "claude" in step.model
    if now.uncached if now else on_request and not (billed.cache_read_tokens or billed.cache_write_tokens):
        return "cache_off"
    if step.model != last.model:
        return "cache_model"
    if on_request and last.cached_tokens - billed.cache_read_tokens <= SLACK_TOKENS:
        return "cache_off"  # it has read all that was written
    if now and before:
        if now.tools != before.tools:
            return "cache_tools"
        if now.system != before.system:
            return "cache_system"
        if now.changed_message:
            return "cache_message"
    if step.start_ns - last.start_ns > (LONG_LIFETIME_NS if last.long_cache else LIFETIME_NS):
        return "cache_idle"
    return "cache_lost" if now and now.edit == "none" else "cache_prefix"
