"""The OpenAI Agents SDK: a Runner's run is an agent, and outside a run also a run."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgspec

from tailstop.guard.driver import Flow, Io
from tailstop.integrations import adapt
from tailstop.sdk import context
from tailstop.sdk.agents import AgentBlock, hand_off
from tailstop.sdk.errors import KillSignal, RunKilled
from tailstop.sdk.open_calls import STOPPED, answer_after_kill
from tailstop.sdk.runtime import adrive
from tailstop.sdk.tools import ToolUse, arun_tool


def hook(run: Any) -> None:
    if not hasattr(run, "AgentRunner"):
        return  # the application has a package called `agents` of its own
    loop, execution = (sys.modules[f"agents.run_internal.{name}"] for name in ("run_loop", "tool_execution"))
    adapt(run.AgentRunner, "run", _run)
    adapt(run, "start_streaming", _run_streamed)
    adapt(run, "run_single_turn", _take_turn)
    adapt(loop, "run_single_turn_streamed", _take_streamed_turn)
    adapt(execution, "_invoke_function_tool_with_metadata", _execute_tool)


@asynccontextmanager
async def _block(agent: Any, options: dict[str, Any]) -> AsyncIterator[None]:
    """The SDK itself drops open tool calls from a session, but not from a conversation that OpenAI keeps."""
    conversation = options.get("conversation_id")
    async with AgentBlock(agent.name, session=getattr(options.get("session"), "session_id", None) or conversation):
        try:
            yield
        except BaseException as error:
            if conversation:
                await adrive(answer_after_kill(error, _answer(agent, options.get("run_config"), conversation)))
            raise


def _answer(agent: Any, run_config: Any, conversation: str) -> Flow[None]:
    config = run_config or sys.modules["agents"].RunConfig()
    model = sys.modules["agents.run_internal.turn_preparation"].get_model(agent, config)
    items = model._get_client().conversations.items

    async def answer() -> None:
        latest = (await items.list(conversation, order="desc", limit=100)).data
        answered = {item.call_id for item in latest if item.type == "function_call_output"}
        for item in reversed(latest):
            if item.type == "function_call" and item.call_id not in answered:
                result = {"type": "function_call_output", "call_id": item.call_id, "output": STOPPED}
                await items.create(conversation, items=[result])

    yield Io(answer)


async def _run(original: Any, runner: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
    async with _block(starting_agent, options):
        return await original(runner, starting_agent, input, **options)


async def _run_streamed(original: Any, **options: Any) -> None:
    """The loop runs in a task of its own, and hands its errors to the reader through the result."""
    result = options["streamed_result"]
    try:
        async with _block(options["starting_agent"], options):
            await original(**options)
    except (RunKilled, KillSignal) as error:
        result._stored_exception = error
        result.is_complete = True
        result._event_queue.put_nowait(sys.modules["agents.run_internal.run_steps"].QueueCompleteSentinel())
        raise


async def _take_turn(original: Any, **options: Any) -> Any:
    await _follow(options["bindings"].public_agent)
    return await original(**options)


async def _take_streamed_turn(original: Any, result: Any, bindings: Any, *args: Any, **options: Any) -> Any:
    await _follow(bindings.public_agent)
    return await original(result, bindings, *args, **options)


async def _follow(agent: Any) -> None:
    frame = context.current()
    if frame.scope.agents and frame.scope.agent != agent.name:
        await adrive(hand_off(frame, agent.name))


async def _execute_tool(original: Any, **options: Any) -> Any:
    outcome = sys.modules["agents.tool"]._FunctionToolInvocationResult
    arguments = options["arguments"]
    with suppress(ValueError):
        arguments = msgspec.json.decode(arguments)
    use = ToolUse(
        options["function_tool"].name,
        arguments,
        options["context"].tool_call_id,
        read=lambda result: (result.output, result.is_sdk_generated_error),
        refuse=partial(outcome, is_sdk_generated_error=True),
        answer=outcome,
    )
    return await arun_tool(use, partial(original, **options))
