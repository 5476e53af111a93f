"""How a task's runs are shaped before they need killing."""

from msgspec import Struct


class Policy(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    task: str = "*"
