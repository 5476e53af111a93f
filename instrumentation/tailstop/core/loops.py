"""Signs that a run goes round in circles."""

from typing import Annotated

from msgspec import Meta, Struct


class LoopSettings(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    exempt_tools: list[str] = []
    wait_seconds: Annotated[float, Meta(gt=0)] = 30
