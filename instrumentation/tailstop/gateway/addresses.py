"""The gateway's URLs: `[/t/<name>=<value>,…]/<upstream>/<the provider's own path>`."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from tailstop.access import Denied
from tailstop.core.upstreams import NAMING_PREFIX

# What a caller can say of its call, in the path or after `X-Tailstop-`.
CEILINGS = {"max-usd": float, "max-tokens": int, "max-steps": int, "max-seconds": float}
NAMES = {"run", "task", "session", "agent", "state", "blocker", "labels", *CEILINGS}
BASE_PATHS = {"OPENAI_BASE_URL": "openai/v1", "ANTHROPIC_BASE_URL": "anthropic", "GOOGLE_GEMINI_BASE_URL": "gemini"}
# Servers differ over these, so with one the guard and the upstream could see different routes.
AMBIGUOUS_PATH = re.compile(r"/\.\.?(/|$)|[\\;?#%\x00-\x1f\x7f]")


class GatewayAddress(NamedTuple):
    said: dict[str, str]
    upstream: str
    path: str  # this and the query are as the caller encoded them
    query: str


def base_urls(gateway_url: str, **names: object) -> dict[str, str]:
    """The environment variables that send the providers' SDKs through a gateway, such as with `run="job-1"`."""
    said = ",".join(
        f"{name.replace('_', '-')}={quote(str(value), safe='')}" for name, value in names.items() if value is not None
    )
    root = gateway_url.rstrip("/") + (f"/{NAMING_PREFIX}/{said}" if said else "")
    return {variable: f"{root}/{path}" for variable, path in BASE_PATHS.items()}


def parse(target: str) -> GatewayAddress:
    path, _, query = target.partition("?")
    if not path.startswith("/") or "#" in query:
        raise Denied(400, "the gateway is a base URL, not a forward proxy: ask for /<upstream>/<path>")
    first, slash, rest = path[1:].partition("/")
    said = {}
    if first == NAMING_PREFIX:
        pairs, _, rest = rest.partition("/")
        said = _said_in(pairs)
        first, slash, rest = rest.partition("/")
    if AMBIGUOUS_PATH.search(unquote(slash + rest)):
        raise Denied(400, "a path must not hold dot segments, control characters or any of \\ ; ? # %")
    return GatewayAddress(said, first, slash + rest, query)


def _said_in(pairs: str) -> dict[str, str]:
    said = {}
    for pair in pairs.split(","):
        name, equals, value = pair.partition("=")
        if not equals or name not in NAMES:
            raise Denied(400, f"/{NAMING_PREFIX}/ takes name=value pairs, with the names {', '.join(sorted(NAMES))}")
        said[name] = unquote(value)
    return said
