"""A graph's invocation is an agent, and outside a run also a run. Its nodes are states."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.pregel import _runner

from tailstop.integrations import adapt
from tailstop.sdk import context, tasks
from tailstop.sdk.agents import AgentBlock
from tailstop.sdk.context import Frame
from tailstop.sdk.runs import mark
from tailstop.sdk.runtime import runtime

PREBUILT_NODES = ("agent", "model", "tools")


def hook(main: Any) -> None:
    adapt(main.Pregel, "stream", _stream)
    adapt(main.Pregel, "astream", _astream)
    adapt(_runner, "run_with_retry", _run_node)
    adapt(_runner, "arun_with_retry", _arun_node)


def _stream(original: Any, graph: Any, input: Any, config: Any = None, **options: Any) -> Any:
    return _block(graph, config).generate(original(graph, input, config, **options))


def _astream(original: Any, graph: Any, input: Any, config: Any = None, **options: Any) -> Any:
    return _block(graph, config).agenerate(original(graph, input, config, **options))


def _run_node(original: Any, task: Any, *args: Any, **options: Any) -> Any:
    with _inside_node(_enter_node(context.current(), task.name)):
        return original(task, *args, **options)


async def _arun_node(original: Any, task: Any, *args: Any, **options: Any) -> Any:
    with _inside_node(await tasks.ask(runtime().guard.remote, _enter_node, context.current(), task.name)):
        return await original(task, *args, **options)


def _block(graph: Any, config: Any) -> AgentBlock:
    thread_id = ((config or graph.config or {}).get("configurable") or {}).get("thread_id")
    return AgentBlock(graph.get_name(), session=thread_id, pauses=(GraphBubbleUp,))


def _enter_node(frame: Frame, node: str) -> Frame:
    """A prebuilt agent that works inside a state leaves that state's name alone. Its middleware is no state at all."""
    is_plumbing = node.startswith("__") or node.endswith(
        (".before_agent", ".before_model", ".after_model", ".after_agent")
    )
    if is_plumbing or (frame.scope.state and node in PREBUILT_NODES):
        return frame
    inner = frame.within(state=node)
    mark(inner, "state", node)
    return inner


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
