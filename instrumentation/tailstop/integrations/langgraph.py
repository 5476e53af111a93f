"""A graph's invocation is an agent, and outside a run also a run. Its nodes are states."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.pregel import _runner
from langgraph.types import Command

from tailstop.core.policies import Policy
from tailstop.integrations import adapt
from tailstop.policies import states
from tailstop.sdk import context, progress, tasks
from tailstop.sdk.agents import AgentBlock
from tailstop.sdk.context import Frame
from tailstop.sdk.marked import PAUSES
from tailstop.sdk.runs import mark
from tailstop.sdk.runtime import runtime

PREBUILT_NODES = ("agent", "model", "tools")


def hook(main: Any) -> None:
    PAUSES.append(GraphInterrupt)
    adapt(main.Pregel, "stream", _stream)
    adapt(main.Pregel, "astream", _astream)
    adapt(_runner, "run_with_retry", _run_node)
    adapt(_runner, "arun_with_retry", _arun_node)


def _stream(original: Any, graph: Any, input: Any, config: Any = None, **options: Any) -> Any:
    return _block(graph, input, config).generate(original(graph, input, config, **options))


def _astream(original: Any, graph: Any, input: Any, config: Any = None, **options: Any) -> Any:
    return _block(graph, input, config).agenerate(original(graph, input, config, **options))


def _run_node(original: Any, task: Any, *args: Any, **options: Any) -> Any:
    with _inside_node(_enter_node(context.current(), task)):
        return original(task, *args, **options)


async def _arun_node(original: Any, task: Any, *args: Any, **options: Any) -> Any:
    with _inside_node(await tasks.ask(runtime().guard.remote, _enter_node, context.current(), task)):
        return await original(task, *args, **options)


def _block(graph: Any, input: Any, config: Any) -> AgentBlock:
    thread_id = ((config or graph.config or {}).get("configurable") or {}).get("thread_id")
    resumes = input is None or (isinstance(input, Command) and input.resume is not None)
    thread = (str(thread_id), resumes) if graph.checkpointer and thread_id is not None else None
    return AgentBlock(graph.get_name(), session=thread_id, pauses=(GraphBubbleUp,), thread=thread)


def _enter_node(frame: Frame, task: Any) -> Frame:
    """A prebuilt agent that works inside a state leaves that state's name alone. Its middleware is no state at all."""
    node = task.name
    if policy := progress.policy_with_states(frame):
        return _enter_declared(frame, task, policy)
    is_plumbing = node.startswith("__") or node.endswith(
        (".before_agent", ".before_model", ".after_model", ".after_agent")
    )
    if is_plumbing or (frame.scope.state and node in PREBUILT_NODES):
        return frame
    inner = frame.within(state=node)
    mark(inner, "state", node)
    return inner


def _enter_declared(frame: Frame, task: Any, policy: Policy) -> Frame:
    """A node that the policy does not name works in the state that the run is in."""
    if task.name not in (policy.states or ()):
        return frame.within(state=frame.scope.state or states.latest(runtime().guard.desk, frame.scope, policy))
    settings, graph = task.config["configurable"], frame.scope.worker
    if settings.get("__pregel_checkpointer"):  # a step then has the same name in the process that resumes it
        graph = f"{settings.get('thread_id')}/{settings['checkpoint_ns'].rpartition('|')[0]}"
    progress.enter(frame, task.name, task.input, turn=f"{graph}/{task.config['metadata']['langgraph_step']}")
    return frame.within(state=task.name)


@contextmanager
def _inside_node(frame: Frame) -> Iterator[None]:
    with context.inside(frame):
        try:
            yield
        except ParentCommand as leaving:
            goto = leaving.args[0].goto
            for target in goto if isinstance(goto, list | tuple) else [goto]:
                if (name := getattr(target, "node", target)) != "__end__":
                    mark(frame, "handoff", str(name))
            raise
