"""`@tailstop.tool`, and the one path that every tool takes in this process, a framework's included."""

import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar, cast, overload

from msgspec import Struct

from tailstop.faults import TailstopError
from tailstop.guard import Refusal, Tool, Wait
from tailstop.sdk import context, tasks
from tailstop.sdk.context import Frame
from tailstop.sdk.deadlines import Deadline
from tailstop.sdk.runtime import is_on, runtime
from tailstop.sdk.stops import Stop

F = TypeVar("F", bound=Callable[..., Any])


def _as_it_is(result: Any) -> tuple[Any, bool]:
    return result, False


class ToolUse(Struct):
    name: str
    arguments: Any  # JSON text or an object
    call_id: str = ""  # the model's
    writes: bool = False
    # A framework's ways: how to read a result as (content, failed), and how to give the model a refusal's reason.
    read: Callable[[Any], tuple[Any, bool]] = _as_it_is
    refuse: Callable[[str], Any] | None = None


class Execute(Struct):
    """Asks the driver to call the tool. Its result is sent back, or its exception thrown."""

    frame: Frame
    guarded: Tool | None = None


Course = Generator[Wait | Execute, Any, Any]


def course_of(use: ToolUse, frame: Frame) -> Course:
    """All that happens around a tool call, for sync and async tools alike. It returns what the caller gets."""
    if _is_reported(use, frame.tool):
        return (yield Execute(frame.within()))
    guarded = runtime().guard.begin_tool(use.name, use.arguments, frame.scope, use.call_id)
    while isinstance(answer := guarded.admit(), Wait):
        yield answer
    if isinstance(answer, Refusal):
        return _refuse(use, frame, answer)
    try:
        result = yield Execute(Frame(frame.scope, frame.stops, frame, use), guarded)
    except GeneratorExit:
        raise
    except BaseException as error:
        guarded.finish(f"{type(error).__name__}: {error}", True)
        if isinstance(error, Stop) and not (error.refusal.killed and frame.stops):
            return _refuse(use, frame, error.refusal)
        raise
    guarded.finish(*use.read(result))  # a kill that this causes waits for the next call, so the result is not lost
    return result


def run_tool(use: ToolUse, call: Callable[[], Any]) -> Any:
    course = course_of(use, context.current())
    step = _advance(course.send, None)
    while not isinstance(step, StopIteration):
        try:
            if isinstance(step, Wait):
                outcome = time.sleep(step.seconds)  # type: ignore[func-returns-value]
            else:
                with context.inside(step.frame):
                    outcome = call()
        except BaseException as error:
            step = _advance(course.throw, error)
        else:
            step = _advance(course.send, outcome)
    return step.value


async def arun_tool(use: ToolUse, call: Callable[[], Awaitable[Any]]) -> Any:
    course, remote = course_of(use, context.current()), runtime().guard.remote
    step = await tasks.ask(remote, _advance, course.send, None)
    while not isinstance(step, StopIteration):
        try:
            outcome = await (tasks.sleep(step.seconds) if isinstance(step, Wait) else _execute(step, call))
        except GeneratorExit:
            raise
        except BaseException as error:
            step = await tasks.ask(remote, _advance, course.throw, error)
        else:
            step = await tasks.ask(remote, _advance, course.send, outcome)
    return step.value


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(name: str | None = None, /, *, writes: bool = False) -> Callable[[F], F]: ...
@overload
def tool(*, name: str, writes: bool = False) -> Callable[[F], F]: ...
def tool(target: Any = None, /, *, name: str | None = None, writes: bool = False) -> Any:
    """Marks a function as a tool, so that each call is admitted, timed and recorded. A refused call raises Refused."""
    if target is None or isinstance(target, str):
        return functools.partial(_as_tool, name=name or target, writes=writes)
    return _as_tool(target, name, writes)


def _as_tool(function: F, name: str | None, writes: bool) -> F:
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TailstopError(f"@tailstop.tool marks a function that returns its result, not {function!r}")
    signature = inspect.signature(function)
    tool_name = name or getattr(function, "__name__", type(function).__name__)

    def use(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolUse:
        return ToolUse(tool_name, _named_arguments(signature, args, kwargs), writes=writes)

    def call(*args: Any, **kwargs: Any) -> Any:
        work = functools.partial(function, *args, **kwargs)
        return run_tool(use(args, kwargs), work) if is_on() else work()

    async def acall(*args: Any, **kwargs: Any) -> Any:
        work = functools.partial(function, *args, **kwargs)
        return await (arun_tool(use(args, kwargs), work) if is_on() else work())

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


def _advance(resume: Callable[[Any], Wait | Execute], value: Any) -> Wait | Execute | StopIteration:
    try:
        return resume(value)
    except StopIteration as end:
        return end


async def _execute(step: Execute, call: Callable[[], Awaitable[Any]]) -> Any:
    with context.inside(step.frame):
        if (guarded := step.guarded) is None:
            return await call()
        with Deadline(lambda: (guarded.check(), guarded.seconds_left()), guarded.seconds_left()):
            return await call()
