"""What every call passes through: admit, send, settle. Start with `model_call.py`."""

from tailstop.core.refusal import Refusal
from tailstop.guard.scope import Scope

__all__ = ["Refusal", "Scope"]
