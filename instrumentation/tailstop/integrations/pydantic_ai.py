"""Pydantic AI: every way to run an agent goes through `Agent.iter`."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ToolFailed
from pydantic_ai.tool_manager import ToolManager

from tailstop.integrations import adapt
from tailstop.sdk.agents import AgentBlock
from tailstop.sdk.tools import PAUSES, ToolUse, arun_tool


def hook(module: Any) -> None:
    PAUSES.extend([ApprovalRequired, CallDeferred])
    adapt(module.Agent, "iter", _iterate)
    adapt(ToolManager, "_raw_execute", _execute_tool)


def _iterate(original: Any, agent: Any, *args: Any, **options: Any) -> Any:
    if agent.name is None and options.get("infer_name", True):
        agent._infer_name(_outermost_own_frame())  # it looks for its variable in the frame before the one it is given
    block = AgentBlock(agent.name or "agent", session=options.get("conversation_id"))
    return _within(block, original(agent, *args, **options))


def _outermost_own_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_back.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


@asynccontextmanager
async def _within(block: AgentBlock, running: Any) -> AsyncIterator[Any]:
    async with block, running as agent_run:
        yield agent_run


async def _execute_tool(original: Any, manager: Any, validated: Any, **options: Any) -> Any:
    call = validated.call

    def refuse(reason: str) -> NoReturn:
        failure = ToolFailed(reason)
        wraps = options.get("wrap_validation_errors", True)
        raise manager._wrap_error_as_failed(call.tool_name, call, failure) if wraps else failure

    use = ToolUse(call.tool_name, call.args_as_dict(), call.tool_call_id, refuse=refuse)
    return await arun_tool(use, partial(original, manager, validated, **options))
