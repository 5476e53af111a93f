"""The servers that the gateway may forward to."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

NAMING_PREFIX = "t"  # the gateway's `/t/run=…/<upstream>/…`
API_VERSIONS = ("v1", "v1beta")  # a path that starts so is a provider's, and not the gateway's
RESERVED_NAMES = (NAMING_PREFIX, "healthz", *API_VERSIONS)


class Upstream(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    api: Literal["openai", "anthropic", "gemini", "azure", "bedrock", "mcp"]
    url: str
    api_key_env: str | None = None
    api_key_header: str | None = None  # where the key goes, if not where the API usually has it
    timeout_seconds: Annotated[float, Meta(gt=0)] | None = None  # of silence from a model; of a whole tool call

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", self.name, re.ASCII):
            raise ValueError("an upstream's name is part of a URL: use letters, digits, '.', '_' and '-'")
        if self.name in RESERVED_NAMES:
            raise ValueError(f'the gateway uses the path "/{self.name}" itself; choose another name')
        if self.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_env, re.ASCII):
            raise ValueError("api_key_env is the name of an environment variable, not the key itself")
        if self.api_key_header is not None and not (self.api_key_env and re.fullmatch(r"[\w-]+", self.api_key_header)):
            raise ValueError("api_key_header is the name of a header, and needs api_key_env")
        _check_url(self.url)


def _check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or re.search(r"\s", url):
        raise ValueError("url must look like https://host/path")
    if parts.username is not None:
        raise ValueError("url must not hold a user name or password; use api_key_env")
    if "?" in url or "#" in url:
        raise ValueError("url must end with its path; the caller's query is passed on")


BUILT_IN_UPSTREAMS = [
    Upstream(name="openai", api="openai", url="https://api.openai.com"),
    Upstream(name="anthropic", api="anthropic", url="https://api.anthropic.com"),
    Upstream(name="gemini", api="gemini", url="https://generativelanguage.googleapis.com"),
]
