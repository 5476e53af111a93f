"""Where events are sent."""

from typing import Literal

from msgspec import Struct


class Webhook(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    url: str
    secret_env: str | None = None
    format: Literal["standard", "slack"] = "standard"
