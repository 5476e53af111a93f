"""`@tailstop.tool`, and the one path that every tool takes in this process, a framework's included."""

import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar, Unpack, cast, overload

from msgspec import Struct

from tailstop.errors import TailstopError
from tailstop.guard import Go, Refusal, Tool, Wait
from tailstop.ledger import Ending
from tailstop.policies.gate import Answer, Gate
from tailstop.sdk import context, tasks
from tailstop.sdk.context import Frame
from tailstop.sdk.deadlines import Deadline
from tailstop.sdk.errors import KillSignal, Refused
from tailstop.sdk.marked import PAUSES, Marked, Rules, by_name, gate_of, given_back
from tailstop.sdk.runtime import is_on, runtime, switch_on

F = TypeVar("F", bound=Callable[..., Any])


def _as_it_is(result: Any) -> tuple[Any, bool]:
    return result, False


class ToolUse(Struct):
    name: str
    arguments: Any  # JSON text or an object
    call_id: str = ""  # the model's
    marked: Marked | None = None
    call: functools.partial[Any] | None = None  # of a marked function
    # A framework's ways: how to read a result as (content, failed), and give the model a reason or recorded content.
    read: Callable[[Any], tuple[Any, bool]] = _as_it_is
    refuse: Callable[[str], Any] | None = None
    answer: Callable[[Any], Any] = lambda content: content
    # These two are set while it runs.
    guarded: Tool | None = None
    operation_id: str | None = None


class Execute(Struct):
    """Asks the driver to call the tool. Its result is sent back, or its exception thrown."""

    frame: Frame
    guarded: Tool | None = None


Course = Generator[Wait | Execute, Any, Any]


def course_of(use: ToolUse, frame: Frame) -> Course:
    """All that happens around a tool call, for sync and async tools alike. It returns what the caller gets."""
    if by_name and use.refuse:
        use.marked = by_name.get(use.name)
    outer = frame.tool if _is_reported(use, frame.tool) else None
    if outer and use.marked in (None, outer.marked):
        return (yield Execute(frame.within()))
    guarded = outer.guarded if outer else runtime().guard.begin_tool(use.name, use.arguments, frame.scope, use.call_id)
    use.guarded, policy = guarded, guarded.policy()
    gate = gate_of(use, guarded, policy, inner=bool(outer)) if policy or use.marked else None
    while isinstance(answer := (gate or guarded).admit(), Wait):
        yield from _wait(answer, gate, frame)
    if not isinstance(answer, Go):
        return _in_its_place(use, frame, guarded, answer, inner=bool(outer))
    use.operation_id = gate.operation_id if gate else None
    try:
        result = yield Execute(Frame(frame.scope, frame.stops, frame, use), guarded)
    except GeneratorExit:
        raise
    except BaseException as error:
        text = f"{type(error).__name__}: {error}"
        if gate:
            gate.record(_ending_by(error), text)
        guarded.finish(text, True)
        if isinstance(error, KillSignal) and not (error.refusal.killed and frame.stops):
            return _refuse(use, frame, error.refusal)
        if isinstance(error, Refused) and use.refuse and not error.refusal.killed:
            return use.refuse(error.reason)
        raise
    content, failed = use.read(result)
    if gate:
        gate.record("failed" if failed else "done", content)
    guarded.finish(content, failed)  # a kill that this causes waits for the next call, so the result is not lost
    return result


def _in_its_place(use: ToolUse, frame: Frame, guarded: Tool, answer: Answer | Refusal, inner: bool) -> Any:
    if isinstance(answer, Answer):
        guarded.finish(answer.result)
        return given_back(use, answer)
    guarded.finish(answer.reason, True)
    if inner:
        raise KillSignal(answer)  # past the framework's handlers, to its hook, which tells the model
    return _refuse(use, frame, answer)


def _wait(wait: Wait, gate: Gate | None, frame: Frame) -> Course:
    if gate and gate.waits_for_person:
        for around in frame.outwards():
            if around.tool:
                around.tool.guarded.postpone(wait.seconds)
    try:
        yield wait
    except BaseException as error:
        if gate and not isinstance(error, GeneratorExit):
            gate.record("unapplied")
        raise


def _ending_by(error: BaseException) -> Ending:
    """A kill, a cancellation or an interrupt may have come at any point of the tool's work."""
    return (
        "unapplied" if isinstance(error, tuple(PAUSES)) else "failed" if isinstance(error, Exception) else "unfinished"
    )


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
def tool(function: F, /, *, name: str | None = None, **rules: Unpack[Rules]) -> F: ...
@overload
def tool(target: str | None = None, /, *, name: str | None = None, **rules: Unpack[Rules]) -> Callable[[F], F]: ...
def tool(target: Any = None, /, *, name: str | None = None, **rules: Unpack[Rules]) -> Any:
    """Marks a function as a tool, so that each call is admitted, timed and recorded. A refused call raises Refused."""
    if target is None or isinstance(target, str):
        return functools.partial(_as_tool, name=name or target, rules=rules)
    return _as_tool(target, name, rules)


def _as_tool(function: F, name: str | None, rules: Rules) -> F:
    if not callable(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TailstopError(f"@tailstop.tool marks a function that returns its result, not {function!r}")
    signature = inspect.signature(function)
    tool_name = name or getattr(function, "__name__", type(function).__name__)
    marked = Marked(function, tool_name, **rules) if any(value is not False for value in rules.values()) else None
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
