"""The servers that the gateway may forward to."""

from msgspec import Struct


class Upstream(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    api: str
    url: str
    api_key_env: str | None = None


BUILT_IN_UPSTREAMS: list[Upstream] = []
