"""`@tailstop.tool`, and the one path that every tool takes in this process, a framework's included."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TypedDict, TypeVar, Unpack, cast, overload
from weakref import WeakValueDictionary

from msgspec import Struct, structs

from tailstop.core.policies import Policy, ToolPolicy
from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError, log
from tailstop.guard.driver import Abandoned, Flow, Io
from tailstop.guard.tool_call import GuardedTool
from tailstop.guard.tool_policy import Answer, ToolGate
from tailstop.guard.watchdog import Watch
from tailstop.ledger import Ending
from tailstop.policies import schemas, values
from tailstop.sdk import context, otel
from tailstop.sdk.context import Frame
from tailstop.sdk.errors import KillSignal, Refused
from tailstop.sdk.runs import checked_name
from tailstop.sdk.runtime import adrive, drive, is_on, runtime, switch_on

F = TypeVar("F", bound=Callable[..., Any])


NeedsApproval = Callable[[dict[str, Any]], object]

# By these a framework leaves a tool in order to run it again from the top, so they say that nothing was applied.
PAUSES: list[type[BaseException]] = []
# A framework's hook sees a call before the function does, and knows only its name.
marked_by_name: "WeakValueDictionary[str, MarkedTool]" = WeakValueDictionary()


class ToolOptions(TypedDict, total=False):
    writes: bool
    approval: bool | NeedsApproval  # a function gets the arguments, and says whether this call needs it
    approval_seconds: float
    retry_failed: bool
    repeats: Literal["run", "reuse", "block"]
    ignore: Iterable[str]  # parameters that are no part of the operation, such as a connection


class MarkedTool:
    """What `@tailstop.tool` says of a function besides its name."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        approval: bool | NeedsApproval = False,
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
        marked_by_name[name] = self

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


def _as_it_is(result: Any) -> tuple[Any, bool]:
    return result, False


class ToolUse(Struct):
    name: str
    arguments: Any  # JSON text or an object
    call_id: str = ""  # the model's
    marked: MarkedTool | None = None
    call: functools.partial[Any] | None = None  # of a marked function
    # A framework's ways: how to read a result as (content, failed), and give the model a reason or recorded content.
    read: Callable[[Any], tuple[Any, bool]] = _as_it_is
    refuse: Callable[[str], Any] | None = None
    answer: Callable[[Any], Any] = lambda content: content
    # These are set while it runs.
    span_copy: object = None
    guarded: GuardedTool | None = None
    operation_id: str | None = None


def run_tool(use: ToolUse, call: Callable[[], Any]) -> Any:
    def execute(frame: Frame) -> Any:
        with context.inside(frame), _under_own_span(frame.tool):
            return call()

    return drive(_use_tool(use, context.current(), execute))


async def arun_tool(use: ToolUse, call: Callable[[], Awaitable[Any]]) -> Any:
    async def execute(frame: Frame) -> Any:
        with context.inside(frame), _under_own_span(frame.tool):
            if frame.tool is None:
                return await call()
            guarded: GuardedTool = frame.tool.guarded

            def check() -> tuple[Refusal | None, float | None]:
                return drive(guarded.check()), guarded.seconds_left()

            with Watch(guarded.guard.watchdog, check, guarded.seconds_left(), KillSignal):
                return await call()

    return await adrive(_use_tool(use, context.current(), execute))


@contextmanager
def _under_own_span(use: ToolUse | None) -> Iterator[None]:
    """Where the application's backend gets the tool's span, the spans that the tool starts are its children."""
    copier = runtime().exporter.application
    if not (copier and use and use.guarded and (span := use.guarded.begun_span())):
        yield
        return
    with copier.current(span) as use.span_copy:
        yield


def _use_tool(use: ToolUse, frame: Frame, execute: Callable[[Frame], Any]) -> Flow[Any]:
    """All that happens around a tool call, for sync and async tools alike. It returns what the caller gets."""
    if marked_by_name and use.refuse:
        use.marked = marked_by_name.get(use.name)
    outer: ToolUse | None = frame.tool if _is_reported(use, frame.tool) else None
    if outer and use.marked in (None, outer.marked):
        return (yield Io(functools.partial(execute, frame.within())))
    guarded = (outer and outer.guarded) or GuardedTool(
        runtime().guard, use.name, use.arguments, otel.traced(frame.scope), use.call_id
    )
    use.guarded, policy = guarded, (yield from guarded.policy())
    gate = _gate(use, guarded, policy, inner=bool(outer)) if policy or use.marked else None
    instead = yield from (gate.admit(functools.partial(_postpone, frame)) if gate else guarded.admit())
    if isinstance(instead, Answer):
        yield from guarded.finish(instead.result)
        restores = use.refuse is None and instead.recorded
        return use.marked.restored(instead.result) if use.marked and restores else use.answer(instead.result)
    if instead:
        yield from guarded.finish(instead.reason, failed=True)
        if outer:
            raise KillSignal(instead)  # past the framework's handlers, to its hook, which tells the model
        return _refuse(use, frame, instead)

    use.operation_id = gate.operation_id if gate else None
    try:
        result = yield Io(functools.partial(execute, Frame(frame.scope, frame.stops, frame, use)))
    except GeneratorExit:
        raise
    except BaseException as error:
        text = f"{type(error).__name__}: {error}"
        if gate:
            yield from gate.record(_ending_by(error), text)
        yield from guarded.finish(text, failed=True)
        if isinstance(error, KillSignal) and not (error.refusal.killed and frame.stops):
            return _refuse(use, frame, error.refusal)
        if isinstance(error, Refused) and use.refuse and not error.refusal.killed:
            return use.refuse(error.reason)
        raise
    content, failed = use.read(result)
    if gate:
        yield from gate.record("failed" if failed else "done", content)
    yield from guarded.finish(content, failed)  # a kill that this causes waits for the next call, so no result is lost
    return result


def _gate(use: ToolUse, guarded: GuardedTool, policy: Policy | None, inner: bool) -> ToolGate:
    """`inner`: a framework's hook has admitted this call under another name, and checked its state."""
    marked, given = use.marked, values.parsed(use.arguments)
    arguments = marked.arguments(given) if marked else given

    def schema_fault() -> str:
        memory = guarded.guard.memory(guarded.scope.run.id)
        asked = schemas.fault_as_asked(memory.request, memory.reply, use.name, use.call_id, given)
        return asked or (schemas.fault_by_signature(use.call) if use.call else "")

    policy = structs.replace(policy, states=None) if policy and inner else policy or Policy()
    rules = policy.for_tool(use.name, marked.rules_for(arguments) if marked else None)
    salt = "inner" if inner else ""
    return ToolGate(
        guarded, policy, name=use.name, rules=rules, arguments=arguments, schema_fault=schema_fault, salt=salt
    )


def _postpone(frame: Frame, seconds: float) -> None:
    """The tools around a call that waits for a person are not charged for that time."""
    for around in frame.outwards():
        if around.tool:
            around.tool.guarded.postpone(seconds)


def _ending_by(error: BaseException) -> Ending:
    """A kill, a cancellation or an interrupt may have come at any point of the tool's work."""
    if isinstance(error, (Abandoned, *PAUSES)):
        return "unapplied"
    return "failed" if isinstance(error, Exception) else "unfinished"


@overload
def tool(function: F, /, *, name: str | None = None, **rules: Unpack[ToolOptions]) -> F: ...
@overload
def tool(
    target: str | None = None, /, *, name: str | None = None, **rules: Unpack[ToolOptions]
) -> Callable[[F], F]: ...
def tool(target: Any = None, /, *, name: str | None = None, **rules: Unpack[ToolOptions]) -> Any:
    """Marks a function as a tool, so that each call is admitted, timed and recorded. A refused call raises Refused."""
    if target is None or isinstance(target, str):
        return functools.partial(_as_tool, name=name or target, rules=rules)
    return _as_tool(target, name, rules)


def _as_tool(function: F, name: str | None, rules: ToolOptions) -> F:
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TailstopError(f"@tailstop.tool marks a function that returns its result, not {function!r}")
    signature = inspect.signature(function)
    tool_name = name or getattr(function, "__name__", type(function).__name__)
    marked = MarkedTool(function, tool_name, **rules) if any(value is not False for value in rules.values()) else None
    always = bool(rules.get("approval"))  # forgetting init() must not waive it

    def use(work: functools.partial[Any]) -> ToolUse:
        if always:
            switch_on()
        return ToolUse(tool_name, _named_arguments(signature, work.args, work.keywords), "", marked, work)

    def call(*args: Any, **kwargs: Any) -> Any:
        work = functools.partial(function, *args, **kwargs)
        return run_tool(use(work), work) if is_on() or always else work()

    async def acall(*args: Any, **kwargs: Any) -> Any:
        work = functools.partial(function, *args, **kwargs)
        return await (arun_tool(use(work), work) if is_on() or always else work())

    return cast(F, functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call))


def _named_arguments(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """As the model wrote them: no defaults and no `self`. Wrong ones are left for the call itself to refuse."""
    positional = [name for name, parameter in signature.parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]
    named = {**dict(zip(positional, args, strict=False)), **kwargs}
    if positional and positional[0] in ("self", "cls"):
        named.pop(positional[0], None)
    if len(args) > len(positional):
        named["*"] = args[len(positional) :]
    return named


def _is_reported(use: ToolUse, outer: ToolUse | None) -> bool:
    """A framework's tool that is also marked with @tool passes here twice."""
    if outer is None or outer.refuse is None or use.call_id:
        return False
    return use.name == outer.name or bool(use.arguments and use.arguments == outer.arguments)


def _refuse(use: ToolUse, frame: Frame, refusal: Refusal) -> Any:
    if use.refuse and not refusal.killed:
        return use.refuse(refusal.reason)
    raise frame.error_for(refusal)


def operation_id() -> str | None:
    """Inside a tool that writes, its operation's id: the same at every attempt, so pass it on as an idempotency key."""
    running = next((frame.tool for frame in context.current().outwards() if frame.tool), None)
    return running.operation_id if running else None


def repeat(key: object) -> AbstractContextManager[None]:
    """Tool calls in this block are operations of their own, though the run has made the same ones under other keys."""
    return context.inside(context.current().within(repeat=checked_name("a repeat's key", key)))


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)
