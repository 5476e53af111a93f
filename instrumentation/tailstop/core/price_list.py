"""Finding a provider or a model in the list that ships with genai-prices, which is imported on first use."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

# Libraries give these names to any server that speaks their format, so they do not say who sends the bill.
_FORMAT_NAMES = ("openai", "anthropic", "google", "azure")


class Listing(NamedTuple):
    model: "ModelInfo"
    borrowed: bool  # the host has no price for the model, so this is someone else's


def providers() -> "list[Provider]":
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


@lru_cache(1024)
def provider_at(address: str) -> str:
    """The list's name for whoever serves this URL or host name, or "" for a host that it lacks."""
    url = address if "://" in address else f"https://{address}/"
    return next((provider.id for provider in providers() if re.match(provider.api_pattern, url)), "")


def billing_provider(name: str, address: str) -> str:
    """`name`, unless the address shows that someone else sends the bill."""
    host = provider_at(address) if address else ""
    return host if host and host != _listed_name(name) else name


@lru_cache(4096)
def find(model: str, provider: str) -> Listing | None:
    """`provider` is a name in any spelling. The list has models with no price, which is not to say they are free."""
    model, host = model.lower(), _listed_name(provider)
    for place, name in _places_to_look(model, host):
        listed = place.find_model(name, all_providers=providers())
        if listed and (is_free(listed) or _has_prices(listed)):
            return Listing(listed, borrowed=host not in ("", place.id, *_FORMAT_NAMES))
    return None


def is_free(listed: "ModelInfo") -> bool:
    return listed.id.endswith(":free")


@lru_cache(256)
def price_key(unit: str) -> str:
    """What the list calls the price of one of its units, such as `audio_hours` for `audio_seconds`."""
    from genai_prices.data_units import unit_data

    return str(unit_data[unit].get("price_key", unit)) if unit in unit_data else ""


def calculate(prices: dict[str, Any], counts: dict[str, Any]) -> tuple[float, float, float]:
    """Dollars for the input, for the output and in all. Raises ValueError for counts that contradict each other."""
    from genai_prices.types import ModelPrice, Usage

    usd = ModelPrice(**prices).calc_price(Usage(**counts))
    return float(usd["input_price"]), float(usd["output_price"]), float(usd["total_price"])


def _has_prices(listed: "ModelInfo") -> bool:
    periods = [one.prices for one in listed.prices] if isinstance(listed.prices, list) else [listed.prices]
    return any(any(vars(prices).values()) for prices in periods)


@lru_cache(256)
def _listed_name(provider: str) -> str:
    from genai_prices.data_snapshot import find_provider_by_id

    spellings = (provider.partition(".")[0], provider, provider.replace("_", "-")) if provider else ()
    return next((found.id for spelling in spellings if (found := find_provider_by_id(providers(), spelling))), "")


def _places_to_look(model: str, host: str) -> "Iterator[tuple[Provider, str]]":
    """The host, the provider in a prefix such as `groq/`, and then the model's maker."""
    from genai_prices.data_snapshot import find_provider_by_id

    everyone = providers()
    by_id = {provider.id: provider for provider in everyone}
    prefix, rest = [*re.split("[/:]", model, maxsplit=1), ""][:2]
    bare = model.rpartition("/")[2]
    if host:
        names = dict.fromkeys((model, rest if _listed_name(prefix) == host else model, bare))
        yield from ((by_id[host], name) for name in names)
    if rest and (prefixed := find_provider_by_id(everyone, prefix)):
        yield prefixed, rest
    if re.match(r"(\w+\.)?(anthropic|amazon|meta|mistral|cohere)\.", bare):
        yield by_id["aws"], bare
    for name in dict.fromkeys((model, bare)):
        yield from ((maker, name) for maker in everyone if maker.model_match and maker.model_match.is_match(name))
    yield by_id["openai"], bare  # its embeddings match no maker
