"""What a model call used and cost, when the provider has said so and when it has not."""

import time

from msgspec import Struct, structs

from tailstop.core import fingerprints, hosted_tools
from tailstop.core.budgets import Amount
from tailstop.core.events import Billed, Step, Usage
from tailstop.core.prices import DISCOUNTED_WINDOWS, Basis, Cost, Prices, Served, Tariff, estimate_tokens
from tailstop.core.refusal import Refusal
from tailstop.core.usage import COUNTS, LONG_CACHE_WRITES, add_units, has_details, has_long_cache
from tailstop.ledger.calls import CallOutcome
from tailstop.providers.json_body import read_any
from tailstop.providers.reading import Reading
from tailstop.providers.routes import UNKNOWN, Route
from tailstop.providers.types import Reply, Request

UNSEEN_TOKENS = 256  # written by the provider and still on their way
UNSEEN_TOKENS_PER_SECOND = 100  # a model that reasons shows nothing meanwhile
UNANSWERED_TOKENS = 4096  # for a request with no output limit, unless a ceiling held more
MOST_TOKENS = 10**9  # no real call comes near it
LEAST_MODEL_LIMIT = 2048  # no model's own limit on output is lower
FRAMING_EVENTS = 64  # of a stream, that carry no token
MAYBE_BILLED = (504, 524)  # a proxy stopped waiting, and the model may have gone on


class StepCharge(Struct, gc=False):
    outcome: CallOutcome
    usage: Usage
    estimated: bool = False
    error: str = ""
    whole: bool = False  # we have seen all of the reply
    basis: Basis | None = None  # these two once it is priced
    cost: Cost | None = None


class Sent(Struct, gc=False):
    input_tokens: int  # our bound
    output_tokens: int | None  # the most that it allowed
    seconds: float  # ago
    stream: bool
    held_output: int  # what its ceilings had set aside for the reply


class AttemptEnd(Struct, gc=False):
    """How an attempt ended."""

    status: int = 0
    unseen: bool = False  # the application has seen nothing of the reply, so the call can be made again
    refused_later: Refusal | None = None  # by a second guard
    error: str = ""  # the type of the exception that ended it
    sent: bool = True  # the provider may have got the request
    left: bool = False  # the application or the guard ended it
    overran: bool = False  # the guard ended it because it had used up its hold


def price(
    step: Step, charge: StepCharge, reply: Reply, prices: Prices, route: Route, request: Request, held_nanos: int
) -> None:
    """Fills in the step from the charge and the reply."""
    if charge.error and not charge.estimated and not charge.usage.input_tokens:
        step.failed = True
        return
    basis = charge.basis = Basis(served(route, step.model, request, reply), guessed=charge.estimated)
    if route.flat_usd:
        charge.outcome, charge.error, basis.guessed = "reported", "", False
        charge.usage = reply.usage or spoken(request)
        if route.operation == "image":
            hosted_tools.as_pictures(charge.usage)
    usage = charge.usage
    if reply.hosted_calls or reply.tool_usage:
        usage = charge.usage = structs.replace(usage)  # the reply's own counts stay as they are
        tools = read_any(request.tools) if request.server_tools else None
        basis.guessed |= hosted_tools.add_used(usage, reply.hosted_calls, reply.tool_usage, tools)
    if request.long_cache and LONG_CACHE_WRITES not in (usage.units or ()):
        add_units(usage, **{LONG_CACHE_WRITES: usage.cache_write_tokens})
    cost = prices.cost(basis.served, usage, step.end_ns)
    if route.flat_usd and not _is_priced_by_usage(route, usage, cost):
        cost, basis.flat = Cost(fees=held_nanos, estimated=True), True
    basis.usage, charge.cost = usage if has_details(usage) else None, cost
    step.cost_nanos, step.estimated = cost.nanos, basis.guessed or cost.estimated
    step.tokens, step.failed = usage.input_tokens + usage.output_tokens, charge.error != ""
    step.context_tokens = reply.context_tokens or usage.input_tokens
    if not (charge.estimated or step.failed):
        step.billed = _billed(usage, cost, prices.tariff(basis.served, step.end_ns))
    if request.compaction or reply.compaction:
        step.compaction = True
    elif charge.whole and route.format.transcript_field:
        text = reply.text
        step.reply, step.tools_asked = fingerprints.of_text(text), len(reply.asked)
        step.blank = not (step.reply or text.strip() or reply.asked or reply.media)


def _billed(usage: Usage, cost: Cost, tariff: Tariff) -> Billed:
    return Billed(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=min(usage.reasoning_tokens, usage.output_tokens),
        cost_parts=cost.parts,
        read_rate=tariff.rates(usage.input_tokens).cache_read,
        long_cache=has_long_cache(usage),
    )


def served(route: Route, model: str, request: Request, reply: Reply) -> Served:
    tier = reply.service_tier or request.service_tier
    if request.completion_window in DISCOUNTED_WINDOWS and tier != "flex":
        tier = request.completion_window
    return Served(
        model, reply.model, route.provider, tier, reply.speed or request.speed, reply.region or request.region
    )


def spoken(request: Request) -> Usage:
    """Speech is priced by the characters of its request."""
    return Usage(units={"input_characters": request.characters} if request.characters else None)


def _is_priced_by_usage(route: Route, usage: Usage, cost: Cost) -> bool:
    """For a route with a flat estimate. The cautious rates are for text, so they say nothing of other media."""
    if cost.estimated:
        return usage.input_tokens > 0 and route.operation in (UNKNOWN, "invoke")
    return cost.nanos > 0 and route.operation not in ("batch", "tuning", "hosted_agent")


def whole_hold(held: Amount) -> tuple[Step, StepCharge]:
    """For a call that we failed to price."""
    step = Step(0, time.time_ns(), tokens=held.tokens, cost_nanos=held.nanos, estimated=True)
    return step, StepCharge("missing", Usage(held.tokens), estimated=True)


def ended_at_limit(reply: Reply, limit: int | None) -> bool:
    """Whether our output limit ended the reply, and not a lower one that the model has."""
    if not (reply.at_limit and limit):
        return False
    written = reply.usage.output_tokens if reply.usage else limit
    return not LEAST_MODEL_LIMIT <= written < 0.9 * limit


def overran(reading: Reading, held_output: int) -> bool:
    """Whether a stream has gone past what its budget pays for, as when the server ignores output limits."""
    return reading.events > held_output + FRAMING_EVENTS


def reported(reply: Reply) -> StepCharge | None:
    """For a whole reply with usage that can be believed."""
    if reply.unbilled:
        return StepCharge("interrupted", Usage(), error=reply.error)
    if (usage := reply.usage) is None:
        return None
    counts = reply.context_tokens, *structs.astuple(usage)[: len(COUNTS)]
    if min(counts) < 0 or max(counts) >= MOST_TOKENS or not (max(counts) or usage.units):
        reply.usage, reply.context_tokens = None, 0
        return None
    return StepCharge("error" if reply.error else "reported", usage, False, reply.error, True) if reply.ended else None


def estimated(sent: Sent, ending: AttemptEnd, reading: Reading | None) -> StepCharge:
    """For a call that `reported` has no charge for."""
    outcome: CallOutcome = "interrupted" if ending.left else "error"
    if not ending.sent:
        return StepCharge(outcome, Usage(), error=ending.error or "not_sent")
    if reading is None or ending.status in MAYBE_BILLED:
        return StepCharge(outcome, _unanswered(sent), True, ending.error or str(ending.status or "unanswered"))
    if ending.status >= 300:
        transient = ending.status in (408, 429) or ending.status >= 500
        return StepCharge("error" if transient else "rejected", Usage(), error=str(ending.status))
    reply = reading.reply
    if reply.pending and not sent.stream:
        return StepCharge("interrupted", _unanswered(sent), True)
    reply.ended |= bool(reply.finish_reason) and not ending.error and not ending.left  # some servers never say "done"
    if reply.ended:
        written = sent.output_tokens if reply.at_limit and sent.output_tokens else _written(reading)
        guess = Usage(sent.input_tokens, _within(sent, written))
        return reported(reply) or StepCharge("missing", guess, True, reply.error, True)
    if reading.splitter is None:
        error = ending.error or ("unreadable_reply" if reading.size else "")
        return StepCharge(outcome if ending.error else "missing", _unanswered(sent), True, error)
    known = reply.usage if reply.usage and reply.usage.input_tokens else Usage(sent.input_tokens)
    written = max(known.output_tokens, _within(sent, _written(reading) + _unseen(sent)))
    outcome = "error" if reply.error else outcome if ending.error else "interrupted"
    return StepCharge(outcome, structs.replace(known, output_tokens=written), True, reply.error or ending.error)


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
