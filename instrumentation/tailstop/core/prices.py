"""What a call costs, for guards and for the collector alike. `Prices.cost` is the one function that says.

A model's rates are the user's `prices`, else genai-prices' for the host that served it, else a cautious guess. Text
tokens are priced from cached rates, in under a microsecond. A call that has other priced units goes to the library.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from tailstop.core import price_list
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Usage
from tailstop.core.usage import LONG_CACHE_WRITES, MEDIA, without_passes

CHARACTERS_PER_TOKEN = 3  # English has about four, but code and other scripts have fewer
CAUTIOUS_PRICES = {
    "input_mtok": 5,
    "output_mtok": 25,
    "cache_read_mtok": 0.5,
    "cache_write_mtok": 6.25,
    "cache_write_1h_mtok": 10,
    "web_searches_kcount": 10,
}
# Two prices that the list does not model.
REGION_FACTORS = {"us": 1.1}  # on tokens, by Anthropic's `inference_geo`
LONG_CACHE_FACTOR = 2  # of the input rate, for OpenAI's cache writes that live 12 hours

# OpenAI's `completion_window`s, in seconds. They stand in for a service tier, and the list lacks their discount.
DISCOUNTED_WINDOWS = {"2h": 2 * 3600, "8h": 8 * 3600}
_PERIOD_SECONDS = 1800  # prices change at midnight or on the half hour
_PERIOD_NS = _PERIOD_SECONDS * NS_PER_SECOND
_TOKEN_PRICES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok", "cache_write_1h_mtok")

Usd = Annotated[float, Meta(ge=0, le=1_000_000)]


class Price(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str = ""  # a name, or a pattern with * and ?
    same_as: str | None = None
    input_mtok: Usd | None = None
    output_mtok: Usd | None = None
    cache_read_mtok: Usd | None = None
    cache_write_mtok: Usd | None = None
    cache_write_1h_mtok: Usd | None = None
    context_window: Annotated[int, Meta(gt=0)] | None = None

    tool: str = ""  # likewise, in place of `model`
    per_call: Usd | None = None
    per_mtok: Usd | None = None  # tokens of arguments and result

    def __post_init__(self) -> None:
        if bool(self.model) == bool(self.tool):
            raise ValueError("needs either model or tool")
        for name in ("same_as", "context_window", *_TOKEN_PRICES) if self.tool else ("per_call", "per_mtok"):
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to a {'tool' if self.tool else 'model'}")
        if self.tool and self.per_call is None and self.per_mtok is None:
            raise ValueError("a tool needs per_call or per_mtok (dollars)")
        if self.model and self.same_as is None and (self.input_mtok is None or self.output_mtok is None):
            raise ValueError("needs same_as, or both input_mtok and output_mtok (dollars for a million tokens)")
        if self.same_as is not None and price_list.find(self.same_as, "") is None:
            raise ValueError(f'same_as: no price is known for "{self.same_as}"; give input_mtok and output_mtok')


class Rates(Struct, frozen=True):
    """Nanodollars for one token, search or request."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    reasoning: float
    web_search: float
    request: float


class Served(Struct, frozen=True, gc=False, omit_defaults=True):
    """All that decides a call's rates, but the time."""

    requested: str = ""  # the model
    answered: str = ""  # the model, as the reply names it
    provider: str = ""  # who sends the bill, in any spelling: see `price_list.billing_provider`
    service_tier: str = ""  # or `batch`
    speed: str = ""
    region: str = ""


class Basis(Struct, gc=False, omit_defaults=True):
    """What a step was priced from, kept so that it can be priced again."""

    served: Served
    usage: Usage | None = None  # None where the step's counts of input, output and cache say all
    guessed: bool = False  # the usage is an estimate
    flat: bool = False  # the cost is a flat estimate, which no price changes


class Cost(Struct, gc=False):
    """Nanodollars. The five parts add up to `nanos`."""

    fresh_input: int = 0
    cache_read: int = 0
    cache_write: int = 0
    output: int = 0
    fees: int = 0  # for searches and requests
    estimated: bool = False

    @property
    def parts(self) -> tuple[int, int, int, int, int]:
        return self.fresh_input, self.cache_read, self.cache_write, self.output, self.fees

    @property
    def nanos(self) -> int:
        return self.fresh_input + self.cache_read + self.cache_write + self.output + self.fees

    def __add__(self, other: "Cost") -> "Cost":
        fresh, read, write, output, fees = map(sum, zip(self.parts, other.parts, strict=True))
        return Cost(fresh, read, write, output, fees, self.estimated or other.estimated)

    def scaled_to(self, nanos: int) -> "Cost":
        """A total that is known from elsewhere, divided in these proportions."""
        if not (whole := self.nanos):
            return Cost(fees=nanos, estimated=self.estimated)
        parts = [part * nanos // whole for part in self.parts]
        parts[parts.index(max(parts))] += nanos - sum(parts)
        fresh, read, write, output, fees = parts
        return Cost(fresh, read, write, output, fees, self.estimated)


class Tariff(Struct, frozen=True):
    """One model's prices at one host, time and service tier."""

    model: str
    base: Rates
    tiers: tuple[tuple[int, Rates], ...]  # for prompts longer than so many tokens, longest first
    known: bool  # False when its rates for tokens are a guess
    free: bool
    context_window: int  # 0 when unknown
    listed: dict[str, Any]  # every price, as genai-prices names and writes it
    media: tuple[str, ...]  # the kinds that have rates of their own
    from_user: bool

    def rates(self, input_tokens: int) -> Rates:
        for start, rates in self.tiers:
            if input_tokens > start:
                return rates
        return self.base

    def has_price(self, unit: str) -> bool:
        return price_list.price_key(unit) in self.listed

    def token_rate(self, unit: str, input_tokens: int) -> float:
        """Nanodollars for a token of a kind such as `output_audio_tokens`, or 0 if it has no rate of its own."""
        return _nanos(self.listed.get(price_list.price_key(unit), 0), input_tokens)

    def cost(self, usage: Usage) -> Cost:
        """Of one pass."""
        rates = self.rates(usage.input_tokens)
        read, written = usage.cache_read_tokens, usage.cache_write_tokens
        cost = Cost(
            round(max(usage.input_tokens - read - written, 0) * rates.input),
            round(read * rates.cache_read) if read else 0,
            0,
            round(usage.output_tokens * rates.output),
            round(rates.request) if rates.request else 0,
            not self.known,
        )
        if written:
            hour = min(usage.cache_write_1h_tokens, written)
            cost.cache_write = round((written - hour) * rates.cache_write + hour * rates.cache_write_1h)
        if usage.reasoning_tokens:
            cost.output += round(min(usage.reasoning_tokens, usage.output_tokens) * (rates.reasoning - rates.output))
        if usage.web_searches:
            cost.fees += round(usage.web_searches * rates.web_search)
        if usage.units:
            cost = self._with_units(cost, usage, usage.units, rates)
        if usage.web_searches and not (rates.web_search or rates.request or self.from_user):
            cost.estimated = True
        return cost

    def _with_units(self, as_text: Cost, usage: Usage, units: dict[str, float], rates: Rates) -> Cost:
        cost = as_text
        priced = {unit: count for unit, count in units.items() if self.has_price(unit)}
        if priced:
            try:
                usd = price_list.calculate(self.listed, _counts(usage) | priced)
            except ValueError:
                cost.estimated = True
            else:
                sent, output, whole = (round(part * NANOS_PER_USD) for part in usd)
                read = min(cost.cache_read, sent)
                write = min(cost.cache_write, sent - read)
                estimated = cost.estimated and usage.input_tokens + usage.output_tokens > 0
                cost = Cost(sent - read - write, read, write, output, max(whole - sent - output, 0), estimated)
        if not self.from_user:  # tokens without a rate of their own cost what text does, but other units are unknown
            cost.estimated |= not priced and any(not unit.endswith("_tokens") for unit in units)
        if long_writes := min(units.get(LONG_CACHE_WRITES, 0), usage.cache_write_tokens):
            cost.cache_write += round(long_writes * max(LONG_CACHE_FACTOR * rates.input - rates.cache_write, 0))
        return cost


class Prices:
    """Keep one for each configuration, since it caches what it has looked up."""

    def __init__(self, entries: Sequence[Price] = ()) -> None:
        self._models = {entry.model.lower(): entry for entry in entries if entry.model}
        self._tools = {entry.tool.lower(): entry for entry in entries if entry.tool}
        self.has_tools = bool(self._tools)
        self._tariff = lru_cache(4096)(self._look_up)

    def warm(self) -> None:
        """Load the price list now, and not during the first call."""
        price_list.providers()

    def tariff(self, served: Served, at_ns: int) -> Tariff:
        return self._tariff(served, at_ns // _PERIOD_NS)

    def cost(self, served: Served, usage: Usage, at_ns: int) -> Cost:
        """A cost that the provider states stands, unless the user has priced the model."""
        tariff = self._tariff(served, at_ns // _PERIOD_NS)
        cost = tariff.cost(without_passes(usage))
        for one in usage.passes:
            own = Served(one.model, provider=served.provider, region=served.region) if one.model else served
            cost += self.tariff(own, at_ns).cost(one.usage)
        stated = usage.stated_nanos
        # A proxy may state 0 for a model that it cannot price. OpenRouter has models that are free.
        if stated is not None and not tariff.from_user and (stated or served.provider == "openrouter"):
            cost = structs.replace(cost.scaled_to(stated), estimated=False)
        return cost

    def tool_cost(self, tool: str, tokens: int = 0) -> int:
        """Nanodollars. A tool costs nothing unless the user has priced it."""
        if not self._tools or (entry := _entry(self._tools, tool)) is None:
            return 0
        return round(((entry.per_call or 0) + (entry.per_mtok or 0) * tokens / 1_000_000) * NANOS_PER_USD)

    def _priced_name(self, served: Served) -> str:
        """Which of a call's two model names to price it by."""
        names = [name for name in (served.answered, served.requested) if name]
        priced_by_user = (name for name in names if _entry(self._models, name))
        listed = {name: listing for name in names if (listing := price_list.find(name, served.provider))}
        by_host = (name for name, listing in listed.items() if not listing.borrowed)
        return next(chain(priced_by_user, by_host, listed, names), "")

    def _look_up(self, served: Served, period: int) -> Tariff:
        model, tier = self._priced_name(served), served.service_tier
        entry = _entry(self._models, model)
        name = entry.same_as if entry else model
        prices: dict[str, Any] = {}
        window, known = 0, False
        if name and (listing := price_list.find(name, served.provider)):
            context = {"processing" if tier == "batch" else "service_tier": tier, "speed": served.speed}
            in_force = listing.model.get_prices(datetime.fromtimestamp(period * _PERIOD_SECONDS, UTC), context)
            prices = {key: price for key, price in vars(in_force).items() if price is not None and key[0] != "_"}
            window, known = listing.model.context_window or 0, not listing.borrowed and tier not in DISCOUNTED_WINDOWS
            if price_list.is_free(listing.model):
                prices.setdefault("input_mtok", Decimal(0))
        if entry:
            prices |= {key: _exact(price) for key in _TOKEN_PRICES if (price := getattr(entry, key)) is not None}
            window, known = entry.context_window or window, True
        if prices.keys().isdisjoint(("input_mtok", "output_mtok", "requests_kcount")):
            prices, known = {key: _exact(price) for key, price in CAUTIOUS_PRICES.items()} | prices, False
        if factor := REGION_FACTORS.get(served.region):
            prices |= {key: _times(price, _exact(factor)) for key, price in prices.items() if key.endswith("_mtok")}
        starts = {step.start for price in prices.values() for step in getattr(price, "tiers", ())}
        return Tariff(
            model=model,
            base=_rates(prices, 0),
            tiers=tuple((start, _rates(prices, start + 1)) for start in sorted(starts, reverse=True)),
            known=known,
            free=not any(prices.values()),
            context_window=window,
            listed=prices,
            media=tuple(kind for kind in MEDIA if any(f"_{kind}_mtok" in key for key in prices)),
            from_user=entry is not None,
        )


def estimate_tokens(characters: int) -> int:
    return -(-characters // CHARACTERS_PER_TOKEN)


def _entry(entries: dict[str, Price], name: str) -> Price | None:
    """The entry of exactly that name, else the first whose pattern matches."""
    name = name.lower()
    return entries.get(name) or next((entry for pattern, entry in entries.items() if fnmatchcase(name, pattern)), None)


def _exact(number: float) -> Decimal:
    return Decimal(str(number))


def _times(price: Any, factor: Decimal) -> Any:
    if not hasattr(price, "tiers"):
        return price * factor
    return replace(price, base=price.base * factor, tiers=[replace(t, price=t.price * factor) for t in price.tiers])


def _counts(usage: Usage) -> dict[str, float]:
    """For the library, which will not assume that none of the cached tokens were media."""
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "cache_write_1h_tokens": usage.cache_write_1h_tokens,
        "output_reasoning_tokens": usage.reasoning_tokens,
        "web_searches": usage.web_searches,
        **{f"cache_{kind}_read_tokens": 0 for kind in MEDIA},
    }


def _nanos(price: Any, input_tokens: int, units: int = 1_000_000) -> float:
    if hasattr(price, "tiers"):
        price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
    return float(price * (NANOS_PER_USD // units))


def _rates(prices: dict[str, Any], input_tokens: int) -> Rates:
    def nanos(key: str, otherwise: float = 0.0, units: int = 1_000_000) -> float:
        return _nanos(prices[key], input_tokens, units) if key in prices else otherwise

    fresh, output = nanos("input_mtok"), nanos("output_mtok")
    write = nanos("cache_write_mtok", fresh)
    return Rates(
        input=fresh,
        output=output,
        cache_read=nanos("cache_read_mtok", fresh),
        cache_write=write,
        cache_write_1h=nanos("cache_write_1h_mtok", write),
        reasoning=nanos("output_reasoning_mtok", output),
        web_search=nanos("web_searches_kcount", units=1000),
        request=nanos("requests_kcount", units=1000),
    )
