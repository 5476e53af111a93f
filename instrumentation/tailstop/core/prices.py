"""What a call costs: the user's `prices` first, then genai-prices, then a cautious guess."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

CHARACTERS_PER_TOKEN = 3  # English has about four, but code and other scripts have fewer
CAUTIOUS_PRICES = {
    "input_mtok": 5,
    "output_mtok": 25,
    "cache_read_mtok": 0.5,
    "cache_write_mtok": 6.25,
    "cache_write_1h_mtok": 10,
    "web_searches_kcount": 10,
}
_PERIOD_SECONDS = 1800  # prices change at midnight or on the half hour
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
        if self.same_as is not None and _listed(self.same_as, "") is None:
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


class Tariff(Struct, frozen=True):
    """One model's prices at one time and service tier."""

    base: Rates
    tiers: tuple[tuple[int, Rates], ...]  # for prompts longer than so many tokens, longest first
    known: bool
    free: bool
    context_window: int  # 0 when unknown

    def rates(self, input_tokens: int) -> Rates:
        for start, rates in self.tiers:
            if input_tokens > start:
                return rates
        return self.base

    def cost(self, usage: Usage) -> int:
        rates = self.rates(usage.input_tokens)
        nanos = usage.output_tokens * rates.output + rates.request
        if cached := usage.cache_read_tokens + usage.cache_write_tokens:
            for_an_hour = min(usage.cache_write_1h_tokens, usage.cache_write_tokens)
            nanos += max(usage.input_tokens - cached, 0) * rates.input + usage.cache_read_tokens * rates.cache_read
            nanos += (usage.cache_write_tokens - for_an_hour) * rates.cache_write + for_an_hour * rates.cache_write_1h
        else:
            nanos += usage.input_tokens * rates.input
        if usage.reasoning_tokens:
            nanos += min(usage.reasoning_tokens, usage.output_tokens) * (rates.reasoning - rates.output)
        return round(nanos + usage.web_searches * rates.web_search)


class Prices:
    """Keep one for each configuration, since it caches what it has looked up."""

    def __init__(self, entries: Sequence[Price] = ()) -> None:
        self._models = {entry.model.lower(): entry for entry in entries if entry.model}
        self._tools = {entry.tool.lower(): entry for entry in entries if entry.tool}
        self.has_tools = bool(self._tools)
        self._tariff = lru_cache(4096)(self._look_up)
        self.priced_name = lru_cache(4096)(self._priced_name)

    def warm(self) -> None:
        """Load the price list now, and not during the first call."""
        _providers()

    def tariff(self, model: str, provider: str, at_ns: int, service_tier: str = "", speed: str = "") -> Tariff:
        """`provider` is a hint: a name in any spelling, or a URL. `service_tier` is the one served, or `batch`."""
        period = at_ns // (_PERIOD_SECONDS * NS_PER_SECOND)
        return self._tariff(model, provider, period, service_tier, speed)

    def tool_cost(self, tool: str, tokens: int = 0) -> int:
        """Nanodollars. A tool costs nothing unless the user has priced it."""
        if not self._tools or (entry := _entry(self._tools, tool)) is None:
            return 0
        return round(((entry.per_call or 0) + (entry.per_mtok or 0) * tokens / 1_000_000) * NANOS_PER_USD)

    def _priced_name(self, requested: str, answered: str, provider: str = "") -> str:
        """Which of a call's two model names to price it by."""
        names = [name for name in (answered, requested) if name]
        priced_by_user = (name for name in names if _entry(self._models, name))
        listed = (name for name in names if _listed(name, provider))
        return next(chain(priced_by_user, listed, names), "")

    def _look_up(self, model: str, provider: str, period: int, service_tier: str, speed: str) -> Tariff:
        entry = _entry(self._models, model)
        name = entry.same_as if entry else model
        prices: dict[str, Any] = {}
        window = 0
        if name and (listed := _listed(name, provider)):
            context = {"processing" if service_tier == "batch" else "service_tier": service_tier, "speed": speed}
            at = datetime.fromtimestamp(period * _PERIOD_SECONDS, UTC)
            prices |= vars(listed.get_prices(at, context))
            window = listed.context_window or 0
        if entry:
            prices |= {key: price for key in _TOKEN_PRICES if (price := getattr(entry, key)) is not None}
            window = entry.context_window or window
        known = entry is not None or _prices_tokens(prices)
        return _tariff(prices if known else CAUTIOUS_PRICES, known, window)


def estimate_tokens(characters: int) -> int:
    return -(-characters // CHARACTERS_PER_TOKEN)


def _entry(entries: dict[str, Price], name: str) -> Price | None:
    """The entry of exactly that name, else the first whose pattern matches."""
    name = name.lower()
    return entries.get(name) or next((entry for pattern, entry in entries.items() if fnmatchcase(name, pattern)), None)


def _tariff(prices: dict[str, Any], known: bool, context_window: int) -> Tariff:
    starts = sorted({tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}, reverse=True)
    base = _rates(prices, 0)
    tiers = tuple((start, _rates(prices, start + 1)) for start in starts)
    return Tariff(base, tiers, known, base == _rates({}, 0), context_window)


def _rates(prices: dict[str, Any], input_tokens: int) -> Rates:
    def nanos(key: str, otherwise: float = 0.0, units: int = 1_000_000) -> float:
        if (price := prices.get(key)) is None:
            return otherwise
        if hasattr(price, "tiers"):
            price = next((tier.price for tier in reversed(price.tiers) if input_tokens > tier.start), price.base)
        return float(price * (NANOS_PER_USD // units))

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


def _prices_tokens(prices: dict[str, Any]) -> bool:
    """The list has models with no token price, which is not to say that they are free."""
    return bool(prices.get("input_mtok") or prices.get("output_mtok"))


def _ever_prices_tokens(listed: "ModelInfo") -> bool:
    periods = [one.prices for one in listed.prices] if isinstance(listed.prices, list) else [listed.prices]
    return any(_prices_tokens(vars(prices)) for prices in periods)


def _providers() -> "list[Provider]":
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


@lru_cache(4096)
def _listed(model: str, hint: str) -> "ModelInfo | None":
    for provider, name in _places_to_look(model.lower(), hint.lower()):
        listed = provider.find_model(name, all_providers=_providers())
        if listed and _ever_prices_tokens(listed):
            return listed
    return None


def _places_to_look(model: str, hint: str) -> "Iterator[tuple[Provider, str]]":
    """The hinted provider, the one in a prefix such as `groq/`, and then the model's maker."""
    from genai_prices.data_snapshot import find_provider_by_id

    providers = _providers()
    prefix, rest = [*re.split("[/:]", model, maxsplit=1), ""][:2]
    bare = model.rpartition("/")[2]
    if "://" in hint:
        hinted = [provider for provider in providers if re.match(provider.api_pattern, hint)]
    else:
        spellings = (hint.partition(".")[0], hint) if hint else ()
        hinted = [found for spelling in spellings if (found := find_provider_by_id(providers, spelling))]
    yield from ((provider, name) for provider in hinted for name in dict.fromkeys((model, bare)))
    if rest and (prefixed := find_provider_by_id(providers, prefix)):
        yield prefixed, rest
    if re.match(r"(\w+\.)?(anthropic|amazon|meta|mistral|cohere)\.", bare):
        yield from ((provider, bare) for provider in providers if provider.id == "aws")
    for name in dict.fromkeys((model, bare)):
        yield from ((maker, name) for maker in providers if maker.model_match and maker.model_match.is_match(name))
    yield from ((provider, bare) for provider in providers if provider.id == "openai")  # its embeddings match no maker
