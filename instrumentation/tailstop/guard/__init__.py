"""What every call passes through: admit, call, settle. It moves no bytes to a provider; its drivers do."""

from tailstop.guard.answers import Go, Refusal, Wait
from tailstop.guard.scope import Ceilings, Scope, Span

__all__ = ["Ceilings", "Go", "Refusal", "Scope", "Span", "Wait"]
