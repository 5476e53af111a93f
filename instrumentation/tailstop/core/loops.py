"""Signs that a run goes round in circles."""

from msgspec import Struct


class LoopSettings(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    exempt_tools: list[str] = []
