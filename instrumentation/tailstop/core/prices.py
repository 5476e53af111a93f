"""What a call costs."""

from msgspec import Struct


class Price(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str
    same_as: str | None = None
