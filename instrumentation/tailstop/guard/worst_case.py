"""The most that a request can cost, which is what the ledger holds for it."""

import time
from collections.abc import Mapping
from typing import Protocol

from tailstop import ledger
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.prices import Served
from tailstop.guard import input_bound
from tailstop.guard.guard import Guard
from tailstop.guard.memory import Quirks
from tailstop.providers.routes import Route
from tailstop.providers.types import Request

MOST_CHOICES = 10_000
LARGEST_LIMIT = 1_000_000
COMPRESSION_RATIO = 4  # assumed of a body that we cannot unpack


class Outgoing(Protocol):
    """A request as the provider will see it."""

    route: Route
    headers: Mapping[str, str]
    shown: Request
    model: str
    readable: bool
    editable: bool
    streams: bool


def cost(guard: Guard, outgoing: Outgoing, input_tokens: int, quirks: Quirks) -> ledger.CallCost:
    """The most that the request can cost, for the ledger to hold."""
    request = outgoing.shown
    tier = "" if request.service_tier == "flex" else request.service_tier  # flex may not be served
    tariff = guard.prices.tariff(
        Served(outgoing.model, "", outgoing.route.provider, tier, request.speed), time.time_ns()
    )
    choices = min(max(request.choices, 1), MOST_CHOICES)
    if outgoing.route.flat_usd:
        flat_nanos = round(outgoing.route.flat_usd * choices * NANOS_PER_USD)
        return ledger.CallCost(input_nanos=0 if tariff.free else flat_nanos)
    if not outgoing.readable and outgoing.headers.get("content-encoding"):
        input_tokens *= COMPRESSION_RATIO
    if request.server_tools:
        input_tokens += input_bound.SERVER_TOOL_TOKENS
    rates = tariff.rates(input_tokens)
    written = {"": 0.0, "5m": rates.cache_write, "1h": rates.cache_write_1h}[request.cache_write]
    fees = rates.request + request.server_tools * input_bound.SERVER_SEARCHES * rates.web_search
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
        input_nanos=round(input_tokens * max(rates.input, written) + fees),
        output_rate=max(rates.output, rates.reasoning),
        output_limit=limit,
        output_most=max(most, limit or 0) if outgoing.route.format.writes else 0,
        choices=choices,
        least_output=min(max(request.least_output, 1), LARGEST_LIMIT),
        can_limit=can_limit,
        streams=outgoing.streams,
    )
