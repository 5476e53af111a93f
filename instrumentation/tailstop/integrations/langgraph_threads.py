"""Keeps a LangGraph thread usable after a kill.

A kill can fall between a model's reply and its tools. The checkpoint then holds tool calls with no result, and
providers reject every later turn of the thread. So at a kill we add a checkpoint in which those calls have a result.
It names the checkpoint before it, to which `invoke(None)` goes back, so that a resumed run still carries out its tools.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import ensure_config
from langgraph.channels import LastValue
from langgraph.constants import END, START

from tailstop.guard.driver import Flow, Io
from tailstop.sdk.open_calls import STOPPED, answer_after_kill
from tailstop.sdk.runtime import adrive, drive

KILLED_AT = "tailstop_killed_at"  # in a checkpoint's metadata


def stream(start: Callable[[Any], Any], graph: Any, config: Any, resumes: bool) -> Iterator[Any]:
    """`start` takes the config, and gives the graph's own stream."""
    try:
        yield from start(drive(_before_the_kill(graph.get_state, config)) if resumes else config)
    except BaseException as error:
        drive(answer_after_kill(error, _answer(graph, graph.get_state, graph.update_state, config)))
        raise


async def astream(start: Callable[[Any], Any], graph: Any, config: Any, resumes: bool) -> AsyncIterator[Any]:
    try:
        chosen = await adrive(_before_the_kill(graph.aget_state, config)) if resumes else config
        async with aclosing(start(chosen)) as items:
            async for item in items:
                yield item
    except BaseException as error:
        await adrive(answer_after_kill(error, _answer(graph, graph.aget_state, graph.aupdate_state, config)))
        raise


def _before_the_kill(get_state: Any, config: Any) -> Flow[Any]:
    settings = config.get("configurable") or {}
    if "thread_id" not in settings or "checkpoint_id" in settings or settings.get("checkpoint_ns"):
        return config  # the caller or an outer graph chooses the checkpoint
    state = yield Io(partial(get_state, config))
    killed_at = (state.metadata or {}).get(KILLED_AT)
    return {**config, "configurable": {**settings, "checkpoint_id": killed_at}} if killed_at else config


def _answer(graph: Any, get_state: Any, update_state: Any, config: Any) -> Flow[None]:
    given = ensure_config(config)["configurable"]  # a subgraph takes its thread from the graph around it
    latest = {"configurable": {name: value for name, value in given.items() if name != "checkpoint_id"}}
    state = yield Io(partial(get_state, latest))
    if state.interrupts or not isinstance(state.values, dict):  # a person has yet to answer these calls
        return
    finished = [task for task in state.tasks if task.result]
    update = {}
    for name, messages in state.values.items():
        if isinstance(messages, list) and (results := _results_for_open_calls(messages)):
            update[name] = messages + results if isinstance(graph.channels[name], LastValue) else results
    if not update:
        return
    if finished:
        # Going back would run the finished tools again. Their results are saved, and a resumed run goes on after them.
        yield Io(partial(update_state, latest, None, as_node=END))
        yield Io(partial(update_state, latest, update, as_node=finished[0].name))
    else:
        # The waiting node may be a check that must not be skipped, so the update counts as input.
        metadata = {KILLED_AT: state.config["configurable"]["checkpoint_id"]}
        yield Io(partial(update_state, {**latest, "metadata": metadata}, update, as_node=START))


def _results_for_open_calls(messages: list[Any]) -> list[ToolMessage]:
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AIMessage):
            calls = [call for call in message.tool_calls if call["id"] not in answered]
            return [ToolMessage(STOPPED, tool_call_id=call["id"], name=call["name"], status="error") for call in calls]
        if not isinstance(message, ToolMessage):
            break
        answered.add(message.tool_call_id)
    return []
