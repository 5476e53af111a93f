"""What every call passes through: admit, call, settle. It moves no bytes to a provider; its drivers do."""

from tailstop.guard.answers import AGAIN, Again, Go, Refusal, Wait
from tailstop.guard.call import Call
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.guard.tool import Tool

__all__ = ["AGAIN", "Again", "Call", "Go", "Guard", "Refusal", "Scope", "Tool", "Wait"]
