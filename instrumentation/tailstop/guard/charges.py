"""What an attempt used, when the provider has said so and when it has not."""

from typing import Literal

from msgspec import Struct, structs

from tailstop.core.events import Usage
from tailstop.core.prices import estimate_tokens
from tailstop.providers.reading import Reading
from tailstop.providers.types import Reply

UNSEEN_TOKENS = 256  # written by the provider and still on their way
UNSEEN_TOKENS_PER_SECOND = 100  # a model that reasons shows nothing meanwhile
UNANSWERED_TOKENS = 4096  # for a request with no output limit, unless a ceiling held more
MOST_TOKENS = 10**9  # no real call comes near it
MAYBE_BILLED = (504, 524)  # a proxy stopped waiting, and the model may have gone on

Outcome = Literal["reported", "missing", "interrupted", "error", "rejected"]


class Charge(Struct, gc=False):
    outcome: Outcome
    usage: Usage
    estimated: bool = False
    error: str = ""
    whole: bool = False  # we have seen all of the reply


class Sent(Struct, gc=False):
    input_tokens: int  # our bound
    output_tokens: int | None  # the most that it allowed
    seconds: float  # ago
    stream: bool
    held_output: int  # what its ceilings had set aside for the reply


class Ending(Struct, gc=False):
    status: int = 0
    unseen: bool = False  # the caller has seen nothing of the reply
    refused_upstream: str = ""  # what another guard said
    broke: str = ""  # the error that ended it
    connected: bool = True
    left: bool = False  # the caller or the guard ended it
    overran: bool = False  # the guard ended it because it had used up its hold


def reported_charge(reply: Reply) -> Charge | None:
    """For a whole reply with usage that can be believed."""
    if (usage := reply.usage) is None:
        return None
    counts = reply.context_tokens, *structs.astuple(usage)
    if min(counts) < 0 or not 0 < max(counts) < MOST_TOKENS:
        reply.usage, reply.context_tokens = None, 0
        return None
    return Charge("error" if reply.error else "reported", usage, False, reply.error, True) if reply.ended else None


def other_charge(sent: Sent, ending: Ending, reading: Reading | None) -> Charge:
    outcome: Outcome = "interrupted" if ending.left else "error"
    if not ending.connected:
        return Charge(outcome, Usage(), error=ending.broke or "not_sent")
    if reading is None or ending.status in MAYBE_BILLED:
        return Charge(outcome, _unanswered(sent), True, ending.broke or str(ending.status or "unanswered"))
    if ending.status >= 300:
        transient = ending.status in (408, 429) or ending.status >= 500
        return Charge("error" if transient else "rejected", Usage(), error=str(ending.status))
    reply = reading.reply
    if reply.pending and not sent.stream:
        return Charge("interrupted", _unanswered(sent), True)
    reply.ended |= bool(reply.finish_reason) and not ending.broke and not ending.left  # some servers never say "done"
    if reply.ended:
        written = sent.output_tokens if reply.at_limit and sent.output_tokens else _written(reading)
        guess = Usage(sent.input_tokens, _within(sent, written))
        return reported_charge(reply) or Charge("missing", guess, True, reply.error, True)
    if reading.splitter is None:
        error = ending.broke or ("unreadable_reply" if reading.size else "")
        return Charge(outcome if ending.broke else "missing", _unanswered(sent), True, error)
    known = reply.usage if reply.usage and reply.usage.input_tokens else Usage(sent.input_tokens)
    written = max(known.output_tokens, _within(sent, _written(reading) + _unseen(sent)))
    outcome = "error" if reply.error else outcome if ending.broke else "interrupted"
    return Charge(outcome, structs.replace(known, output_tokens=written), True, reply.error or ending.broke)


def _unseen(sent: Sent) -> int:
    return UNSEEN_TOKENS + int(sent.seconds * UNSEEN_TOKENS_PER_SECOND)


def _unanswered(sent: Sent) -> Usage:
    """A provider stops writing a stream that nobody reads, but finishes any other reply."""
    if sent.stream:
        return Usage(sent.input_tokens, _within(sent, _unseen(sent)))
    unlimited = max(UNANSWERED_TOKENS, sent.held_output)
    return Usage(sent.input_tokens, unlimited if sent.output_tokens is None else sent.output_tokens)


def _written(reading: Reading) -> int:
    """An event of a stream carries a token or more, also of thinking that we do not keep."""
    reply = reading.reply
    characters = len(reply.text) + sum(len(call.name) + len(str(call.arguments)) for call in reply.asked)
    return max(estimate_tokens(characters), reading.events, 1)


def _within(sent: Sent, tokens: int) -> int:
    return tokens if sent.output_tokens is None else min(tokens, sent.output_tokens)
