"""What `@tailstop.tool` says of a function besides its name, and the gate that a tool call then passes."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypedDict
from weakref import WeakValueDictionary

from msgspec import structs

from tailstop.core.policies import Policy, ToolPolicy
from tailstop.errors import TailstopError, log
from tailstop.guard import Tool
from tailstop.policies import schemas, values
from tailstop.policies.gate import Answer, Gate
from tailstop.sdk import context
from tailstop.sdk.runs import checked_name
from tailstop.sdk.runtime import runtime

if TYPE_CHECKING:
    from tailstop.sdk.tools import ToolUse

Needs = Callable[[dict[str, Any]], object]

# By these a framework leaves a tool in order to run it again from the top, so they say that nothing was applied.
PAUSES: list[type[BaseException]] = []

# A framework's hook sees a call before the function does, and knows only its name.
by_name: "WeakValueDictionary[str, Marked]" = WeakValueDictionary()


class Rules(TypedDict, total=False):
    writes: bool
    approval: bool | Needs  # a function gets the arguments, and says whether this call needs it
    approval_seconds: float
    retry_failed: bool
    repeats: Literal["run", "reuse", "block"]
    ignore: Iterable[str]  # parameters that are no part of the operation, such as a connection


class Marked:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        approval: bool | Needs = False,
        ignore: Iterable[str] = (),
        **rules: Any,
    ) -> None:
        parameters = inspect.signature(function).parameters
        self._ignore = {ignore} if isinstance(ignore, str) else set(ignore)
        if unknown := self._ignore - parameters.keys():
            raise TailstopError(f"{name} has no parameter {min(unknown)!r} to ignore")
        try:
            self.rules = ToolPolicy(approval=bool(approval), **rules)
        except (TypeError, ValueError) as error:
            raise TailstopError(f"@tailstop.tool on {name}: {error}") from None
        self._function, self._needs = function, approval if callable(approval) else None
        self._defaults = {key: one.default for key, one in parameters.items() if _is_scalar(one.default)}
        by_name[name] = self

    def arguments(self, given: object) -> object:
        """Leaving out a default does not make it another call."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in (self._defaults | given).items() if name not in self._ignore}

    def rules_for(self, arguments: Any) -> ToolPolicy:
        try:
            if self._needs and not self._needs(arguments):
                return structs.replace(self.rules, approval=False)
        except Exception:
            log.exception("Could not tell whether this call needs approval, so it does")
        return self.rules

    def restored(self, result: object) -> object:
        """A recorded result, as the type that the function says it returns."""
        try:
            return values.as_type(result, schemas.hints_of(self._function).get("return", Any))
        except (TypeError, ValueError, NotImplementedError):
            return result


def gate_of(use: "ToolUse", guarded: Tool, policy: Policy | None, inner: bool) -> Gate:
    """`inner`: a framework's hook has admitted this call under another name, and checked its state."""
    desk, marked, given = runtime().guard.desk, use.marked, values.parsed(use.arguments)
    arguments = marked.arguments(given) if marked else given

    def schema_fault() -> str:
        asked = schemas.fault_as_asked(desk.memory(guarded.scope.run.id), use.name, use.call_id, given)
        return asked or (schemas.fault_by_signature(use.call) if use.call else "")

    policy = structs.replace(policy, states=None) if policy and inner else policy or Policy()
    rules = policy.for_tool(use.name, marked.rules_for(arguments) if marked else None)
    return Gate(desk, guarded, policy, use.name, rules, arguments, schema_fault, "inner" * inner)


def given_back(use: "ToolUse", answer: Answer) -> Any:
    if use.refuse is None and use.marked and answer.recorded:
        return use.marked.restored(answer.result)
    return use.answer(answer.result)


def operation_id() -> str | None:
    """Inside a tool that writes, its operation's id: the same at every attempt, so pass it on as an idempotency key."""
    running = next((frame.tool for frame in context.current().outwards() if frame.tool), None)
    return running.operation_id if running else None


def repeat(key: object) -> AbstractContextManager[None]:
    """Tool calls in this block are operations of their own, though the run has made the same ones under other keys."""
    return context.inside(context.current().within(repeat=checked_name("a repeat's key", key)))


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)
