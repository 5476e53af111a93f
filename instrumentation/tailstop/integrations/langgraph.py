"""A graph's invocation is an agent, and outside a run also a run. Its nodes are states."""

from functools import partial
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.pregel import _runner
from langgraph.types import Command

from tailstop.core.policies import Policy
from tailstop.guard import states
from tailstop.guard.driver import Flow
from tailstop.integrations import adapt, langgraph_threads
from tailstop.sdk import context, progress
from tailstop.sdk.agents import AgentBlock
from tailstop.sdk.context import Frame
from tailstop.sdk.runs import mark
from tailstop.sdk.runtime import adrive, drive
from tailstop.sdk.tools import PAUSES

PREBUILT_NODES = ("agent", "model", "tools")


def hook(main: Any) -> None:
    PAUSES.append(GraphInterrupt)
    adapt(main.Pregel, "stream", _stream)
    adapt(main.Pregel, "astream", _astream)
    adapt(_runner, "run_with_retry", _run_node)
    adapt(_runner, "arun_with_retry", _arun_node)


def _stream(original: Any, graph: Any, input: Any, config: Any = None, **options: Any) -> Any:
    start = partial(original, graph, input, **options)
    items = langgraph_threads.stream(start, graph, config or {}, input is None) if _saves(graph) else start(config)
    return _block(graph, input, config).generate(items)


def _astream(original: Any, graph: Any, input: Any, config: Any = None, **options: Any) -> Any:
    start = partial(original, graph, input, **options)
    items = langgraph_threads.astream(start, graph, config or {}, input is None) if _saves(graph) else start(config)
    return _block(graph, input, config).agenerate(items)


def _saves(graph: Any) -> bool:
    """A subgraph that only borrows its parent's checkpointer starts afresh in each turn."""
    return bool(graph.checkpointer)


def _run_node(original: Any, task: Any, *args: Any, **options: Any) -> Any:
    with context.inside(frame := drive(_enter_node(context.current(), task))):
        try:
            return original(task, *args, **options)
        except ParentCommand as command:
            drive(_hand_off(frame, command))
            raise


async def _arun_node(original: Any, task: Any, *args: Any, **options: Any) -> Any:
    with context.inside(frame := await adrive(_enter_node(context.current(), task))):
        try:
            return await original(task, *args, **options)
        except ParentCommand as command:
            await adrive(_hand_off(frame, command))
            raise


def _block(graph: Any, input: Any, config: Any) -> AgentBlock:
    thread_id = ((config or graph.config or {}).get("configurable") or {}).get("thread_id")
    resumes = input is None or (isinstance(input, Command) and input.resume is not None)
    thread = (str(thread_id), resumes) if graph.checkpointer and thread_id is not None else None
    metadata = {
        key: value for one in (graph.config, config) for key, value in ((one or {}).get("metadata") or {}).items()
    }
    return AgentBlock(graph.get_name(), session=thread_id, pauses=(GraphBubbleUp,), thread=thread, metadata=metadata)


def _enter_node(frame: Frame, task: Any) -> Flow[Frame]:
    """A prebuilt agent that works inside a state leaves that state's name alone. Its middleware is no state at all."""
    node = task.name
    if policy := progress.policy_with_states(frame):
        return (yield from _enter_declared(frame, task, policy))
    is_plumbing = node.startswith("__") or node.endswith(
        (".before_agent", ".before_model", ".after_model", ".after_agent")
    )
    if is_plumbing or (frame.scope.state and node in PREBUILT_NODES):
        return frame
    inner = frame.within(state=node)
    yield from mark(inner, "state", node)
    return inner


def _enter_declared(frame: Frame, task: Any, policy: Policy) -> Flow[Frame]:
    """A node that the policy does not name works in the state that the run is in."""
    if task.name not in (policy.states or ()):
        return frame.within(state=frame.scope.state or (yield from states.latest(frame.scope, policy)))
    settings, graph = task.config["configurable"], frame.scope.worker
    if settings.get("__pregel_checkpointer"):  # a step then has the same name in the process that resumes it
        graph = f"{settings.get('thread_id')}/{settings['checkpoint_ns'].rpartition('|')[0]}"
    yield from progress.enter(frame, task.name, task.input, turn=f"{graph}/{task.config['metadata']['langgraph_step']}")
    return frame.within(state=task.name)


def _hand_off(frame: Frame, command: ParentCommand) -> Flow[None]:
    goto = command.args[0].goto
    for target in goto if isinstance(goto, list | tuple) else [goto]:
        if (name := getattr(target, "node", target)) != "__end__":
            yield from mark(frame, "handoff", str(name))
