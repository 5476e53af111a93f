"""Trace every step of an agent, and stop the runs that go on too long."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tailstop.core.policies import Delegation, Escalation, LeanContext, Policy, Routing, State, ToolPolicy, WhenLow
    from tailstop.sdk.agents import agent
    from tailstop.sdk.errors import Refused, RunKilled, refusal_of
    from tailstop.sdk.runs import Run, current_run, run
    from tailstop.sdk.runtime import init, shutdown
    from tailstop.sdk.tools import operation_id, repeat, tool

__all__ = [
    "Delegation",
    "Escalation",
    "LeanContext",
    "Policy",
    "Refused",
    "Routing",
    "Run",
    "RunKilled",
    "State",
    "ToolPolicy",
    "WhenLow",
    "agent",
    "current_run",
    "init",
    "operation_id",
    "refusal_of",
    "repeat",
    "run",
    "shutdown",
    "tool",
]

# The collector and the command line import this package too, and need none of these.
_MODULES = {
    "agent": "agents",
    "Run": "runs",
    "current_run": "runs",
    "run": "runs",
    "init": "runtime",
    "shutdown": "runtime",
    "Refused": "errors",
    "RunKilled": "errors",
    "refusal_of": "errors",
    "tool": "tools",
    "operation_id": "tools",
    "repeat": "tools",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'tailstop' has no attribute {name!r}")
        module = f"tailstop.sdk.{_MODULES[name]}" if name in _MODULES else "tailstop.core.policies"
        globals()[name] = getattr(importlib.import_module(module), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
