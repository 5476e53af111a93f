"""The most that a request can cost, which is what the ledger holds for it.

A request may not show the model or the tier that will serve it: an Azure deployment has any name, and a project has a
default tier. So the guard notes how a host has served each name, here and in the ledger, and holds at the dearest.
"""

import re
import time
from collections.abc import Mapping
from typing import Protocol

from msgspec import msgpack, structs

from tailstop import ledger
from tailstop.core import hosted_tools
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.prices import LONG_CACHE_FACTOR, Served, Tariff
from tailstop.core.usage import MEDIA
from tailstop.guard import charges, input_bound
from tailstop.guard.driver import Flow
from tailstop.guard.guard import Guard
from tailstop.guard.memory import Quirks
from tailstop.guard.transcript import key_of
from tailstop.providers.json_body import read_any
from tailstop.providers.routes import Route
from tailstop.providers.types import Request

MOST_CHOICES = 10_000
LARGEST_LIMIT = 1_000_000
COMPRESSION_RATIO = 4  # assumed of a body that we cannot unpack
MOST_WAYS_SERVED = 8  # remembered for one name at one host

_SIGNS = {kind: re.compile(rb'"(input_)?%s(_url"|"|\\?/)' % kind.encode()) for kind in MEDIA}


class Outgoing(Protocol):
    """A request as the provider will see it."""

    route: Route
    headers: Mapping[str, str]
    shown: Request
    model: str
    readable: bool
    editable: bool
    streams: bool


def recall(guard: Guard, outgoing: Outgoing) -> Flow[None]:
    """Asks the ledger, once, how other processes were served."""
    if guard.served.get(key := (outgoing.route.host, outgoing.model)) is None:
        note: ledger.Recalled | None = yield ledger.Recall([_note_key(key)])
        guard.served.put(key, msgpack.decode(note.value, type=tuple[Served, ...]) if note and note.value else ())


def remember(guard: Guard, outgoing: Outgoing, charge: charges.StepCharge) -> dict[int, bytes]:
    """Notes how a call was served, leaving out what its request had asked for. Gives the ledger's note, if any."""
    if charge.basis is None or charge.estimated:
        return {}
    served, request = charge.basis.served, outgoing.shown
    if request.service_tier not in ("", "auto") or request.speed or request.region or request.completion_window:
        served = Served(served.requested, served.answered, served.provider)
    known = guard.served.get(key := (outgoing.route.host, outgoing.model)) or ()
    if served in known or request.fallbacks:
        return {}
    ways = sorted((*known, served), key=lambda way: guard.prices.tariff(way, time.time_ns()).base.output)
    guard.served.put(key, kept := tuple(ways[-MOST_WAYS_SERVED:]))
    return {_note_key(key): msgpack.encode(kept)}


def cost(guard: Guard, outgoing: Outgoing, input_tokens: int, quirks: Quirks) -> ledger.CallCost:
    request, route, now_ns = outgoing.shown, outgoing.route, time.time_ns()
    tier = "" if request.service_tier == "flex" else request.service_tier  # flex may not be served
    asked = Served(outgoing.model, "", route.provider, tier, request.speed, request.region)
    tariffs = _tariffs(guard, asked, route.host, now_ns)
    tariff = tariffs[0]
    choices = min(max(request.choices, 1), MOST_CHOICES)
    if route.flat_usd:
        if request.characters and tariff.has_price("input_characters"):
            return ledger.CallCost(input_nanos=tariff.cost(charges.spoken(request)).nanos)
        return ledger.CallCost(input_nanos=0 if tariff.free else round(route.flat_usd * choices * NANOS_PER_USD))
    if not outgoing.readable and outgoing.headers.get("content-encoding"):
        input_tokens *= COMPRESSION_RATIO
    prompt_tokens = input_tokens
    if request.server_tools:
        input_tokens += input_bound.SERVER_TOOL_TOKENS
    fixed = rate = 0.0
    for one in tariffs:
        one_fixed, one_rate = _dearest(one, request, input_tokens)
        fixed, rate = max(fixed, one_fixed), max(rate, one_rate)
    if request.server_tools:
        tools = hosted_tools.most_usage(read_any(request.tools) if request.tools else None, prompt_tokens)
        fixed += guard.prices.cost(structs.replace(asked, answered=tariff.model), tools, now_ns).nanos
    for fallback in request.fallbacks:  # each may be billed in full before the next one tries
        one = guard.prices.tariff(structs.replace(asked, requested=fallback.model or asked.requested), now_ns)
        one_fixed, one_rate = _dearest(one, request, input_tokens)
        fixed += one_fixed + one_rate * min(max(fallback.max_tokens or 0, 0), LARGEST_LIMIT)
        rate += 0 if fallback.max_tokens else one_rate
    longest = input_bound.OUTPUT_MOST_TOKENS
    most = quirks.output_most or min(tariff.context_window or longest, longest)
    can_limit = outgoing.editable and outgoing.route.format.can_limit
    if not can_limit:
        most = min(most, input_bound.UNLIMITED_OUTPUT_TOKENS)
    limit = request.output_limit
    if limit is not None and not 0 <= limit <= LARGEST_LIMIT:  # local servers take either for "no limit"
        limit = None
    return ledger.CallCost(
        input_tokens=input_tokens,
        input_nanos=round(fixed),
        output_rate=rate,
        output_limit=limit,
        output_most=max(most, limit or 0) if outgoing.route.format.writes else 0,
        choices=choices,
        least_output=min(max(request.least_output, 1), LARGEST_LIMIT),
        can_limit=can_limit,
        streams=outgoing.streams,
    )


def _tariffs(guard: Guard, asked: Served, host: str, now_ns: int) -> list[Tariff]:
    """Those that the call may be billed by. A name with no price of its own stands for the models that it has meant."""
    own, others = guard.prices.tariff(asked, now_ns), []
    for way in guard.served.get((host, asked.requested)) or ():
        if asked.service_tier not in ("", "auto"):
            way = structs.replace(way, service_tier=asked.service_tier)
        if asked.speed or asked.region:
            way = structs.replace(way, speed=asked.speed or way.speed, region=asked.region or way.region)
        others.append(guard.prices.tariff(way, now_ns))
        if not own.known and way.service_tier == "flex":  # which may not be served again
            others.append(guard.prices.tariff(structs.replace(way, service_tier=""), now_ns))
    return [own, *others] if own.known or not others else others


def _dearest(tariff: Tariff, request: Request, input_tokens: int) -> tuple[float, float]:
    """Nanodollars for the input, and for each token of output."""
    rates = tariff.rates(input_tokens)
    written = rates.cache_write_1h if request.cache_write == "1h" else rates.cache_write if request.cache_write else 0
    sent = max(rates.input * (LONG_CACHE_FACTOR if request.long_cache else 1), written)
    output = max(rates.output, rates.reasoning)
    for kind in tariff.media:
        output = max(output, own_output := tariff.token_rate(f"output_{kind}_tokens", input_tokens))
        rate = tariff.token_rate(f"input_{kind}_tokens", input_tokens)
        if rate > sent and (own_output or _may_carry(request, kind)):  # a voice session's audio is in no request
            sent = rate
    return input_tokens * sent + rates.request, output


def _may_carry(request: Request, kind: str) -> bool:
    """Context that the provider holds may be of any kind."""
    return bool(request.continues or request.cache or _SIGNS[kind].search(request.body))


def _note_key(key: tuple[str, str]) -> int:
    return key_of("served", *key)


def allow_for_one_attempt(cost: ledger.CallCost, request: Request, quirks: Quirks) -> None:
    """A call that cannot be cut and made again is held as a stream is, with nearly all that is left."""
    may_go_unlimited = quirks.takes_no_limit or quirks.largest_request or quirks.doubts_limit
    if request.effects or may_go_unlimited:
        cost.streams = True
    if quirks.takes_no_limit and cost.output_limit is None:
        cost.least_output = max(cost.least_output, input_bound.UNLIMITED_OUTPUT_TOKENS)
