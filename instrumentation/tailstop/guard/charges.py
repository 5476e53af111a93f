"""What an attempt used, when the provider has said so and when it has not."""

from typing import Literal

from msgspec import Struct, structs

from tailstop.core.events import Usage
from tailstop.core.prices import estimate_tokens
from tailstop.providers.reading import Reading

UNSEEN_TOKENS = 256  # written by the provider and still on their way
UNSEEN_TOKENS_PER_SECOND = 100  # a model that reasons shows nothing meanwhile
UNANSWERED_TOKENS = 4096  # for a request with no output limit
MOST_TOKENS = 10**9  # no real call comes near it
MAYBE_BILLED = (504, 524)  # a proxy stopped waiting, and the model may have gone on

Outcome = Literal["reported", "missing", "interrupted", "error", "rejected"]


class Charge(Struct, gc=False):
    outcome: Outcome
    usage: Usage
    estimated: bool = False
    error: str = ""
    whole: bool = False  # we have seen all of the reply

    @property
    def free(self) -> bool:
        return bool(self.error) and not self.estimated and not self.usage.input_tokens


class Attempt(Struct, gc=False):
    """What was sent, and how it ended."""

    input_tokens: int
    output_tokens: int | None  # the most that it allowed
    seconds: float = 0
    status: int = 0
    broke: str = ""  # the error that ended it
    left: bool = False  # the caller or the guard ended it
    sent: bool = True
    stream: bool = False
    overran: bool = False  # the guard ended it because it had used up its hold
    unseen: bool = False  # the caller has seen nothing of the reply
    refused_upstream: bool = False  # by another guard


def charge_for(attempt: Attempt, reading: Reading | None) -> Charge:
    ending: Outcome = "interrupted" if attempt.left else "error"
    if not attempt.sent:
        return Charge(ending, Usage(), error=attempt.broke or "not_sent")
    if reading is None or attempt.status in MAYBE_BILLED:
        return Charge(ending, _unanswered(attempt), True, attempt.broke or str(attempt.status or "unanswered"))
    if attempt.status >= 300:
        transient = attempt.status in (408, 429) or attempt.status >= 500
        return Charge("error" if transient else "rejected", Usage(), error=str(attempt.status))
    reply = reading.reply
    if reply.usage and not _plausible(reply.context_tokens, *structs.astuple(reply.usage)):
        reply.usage, reply.context_tokens = None, 0
    if reply.pending and not attempt.stream:
        return Charge("interrupted", _unanswered(attempt), True)
    whole = reply.ended or (bool(reply.finish_reason) and not attempt.broke and not attempt.left)
    if whole and reply.usage and (reply.usage.input_tokens or reply.usage.output_tokens):
        return Charge("error" if reply.error else "reported", reply.usage, error=reply.error, whole=True)
    if whole:
        written = attempt.output_tokens if reply.at_limit and attempt.output_tokens else _written(reading)
        return Charge("missing", Usage(attempt.input_tokens, _within(attempt, written)), True, reply.error, True)
    if reading.splitter is None:
        error = attempt.broke or ("unreadable_reply" if reading.size else "")
        return Charge(ending if attempt.broke else "missing", _unanswered(attempt), True, error)
    written = _written(reading) + _unseen(attempt)
    known = reply.usage if reply.usage and reply.usage.input_tokens else Usage(attempt.input_tokens)
    usage = structs.replace(known, output_tokens=max(known.output_tokens, _within(attempt, written)))
    error = reply.error or attempt.broke
    return Charge("error" if reply.error else ending if error else "interrupted", usage, True, error)


def _plausible(*counts: int) -> bool:
    return min(counts) >= 0 and max(counts) < MOST_TOKENS


def _unseen(attempt: Attempt) -> int:
    return UNSEEN_TOKENS + int(attempt.seconds * UNSEEN_TOKENS_PER_SECOND)


def _unanswered(attempt: Attempt) -> Usage:
    """A provider stops writing a stream that nobody reads, but finishes any other reply."""
    if attempt.stream:
        return Usage(attempt.input_tokens, _within(attempt, _unseen(attempt)))
    return Usage(attempt.input_tokens, UNANSWERED_TOKENS if attempt.output_tokens is None else attempt.output_tokens)


def _written(reading: Reading) -> int:
    """An event of a stream carries a token or more, also of thinking that we do not keep."""
    reply = reading.reply
    characters = len(reply.text) + sum(len(call.name) + len(str(call.arguments)) for call in reply.asked)
    return max(estimate_tokens(characters), reading.events, 1)


def _within(attempt: Attempt, tokens: int) -> int:
    return tokens if attempt.output_tokens is None else min(tokens, attempt.output_tokens)
