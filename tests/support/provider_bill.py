"""The fake provider's own bill. It comes from genai-prices directly, and shares no code with Tailstop."""

import contextlib

import genai_prices

STAND_IN = "gpt-4.1"  # for a model that the list lacks


def listed_usd(model, url=None, context=None, **counts):
    """`counts` have genai-prices' names. Without a URL, the model's maker sends the bill."""
    usage = genai_prices.Usage(**counts)
    return float(genai_prices.calc_price(usage, model, provider_api_url=url, price_context=context).total_price)


def bill_usd(request, answer):
    names = ("output_tokens", "cache_read_tokens", "cache_write_tokens")
    counts = {name: getattr(answer, name) for name in names}
    counts["input_tokens"] = max(answer.input_tokens, answer.cache_read_tokens + answer.cache_write_tokens)
    hosts = {"converse": "https://bedrock-runtime.us-east-1.amazonaws.com", "embeddings": "https://api.openai.com"}
    with contextlib.suppress(LookupError):
        return listed_usd(request.model, hosts.get(request.api), **counts)
    return listed_usd(STAND_IN, **counts)
