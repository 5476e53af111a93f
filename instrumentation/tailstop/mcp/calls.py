"""Takes one MCP tool call through the guard, whatever the transport."""

import asyncio
import json
from collections.abc import Awaitable, Callable

from tailstop.driving import Driver, Stopped
from tailstop.guard import Scope, Tool
from tailstop.mcp import messages
from tailstop.mcp.messages import Message, ToolRequest

INPUT_SECONDS = 600  # how long a call that needs the client's input stays open

# Sends the request and gives the server's response. When it is cancelled, it has the server stop.
AskServer = Callable[[], Awaitable[Message]]


class ToolCalls:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._awaiting_input: dict[str, tuple[Tool, asyncio.Task[None]]] = {}

    async def answer(self, request: ToolRequest, scope: Scope, ask: AskServer, seconds: float | None) -> Message:
        """The response for the client: the very object that `ask` gave, unless the guard has something to say."""
        resumed = self._resume(request) if request.continues else None
        tool = resumed or self._driver.guard.begin_tool(request.name, request.arguments, scope)
        try:
            if not resumed:
                await self._driver.admit(tool)
            elif refusal := await self._driver.ask(tool.check):
                raise Stopped(refusal)
            response = await self._run(tool, request, ask, seconds)
        except Stopped as stopped:
            response = messages.tool_error(request.id, stopped.refusal.message)
        except BaseException as error:
            await self._driver.ask(tool.finish, f"The call did not end: {type(error).__name__}", True)
            raise
        result = messages.result_of(response)
        if result.get("resultType") == "input_required":
            await self._suspend(_key(request, result.get("requestState")), tool)
            return response
        await self._driver.ask(tool.finish, *messages.outcome(response))
        return messages.with_note(response, tool.nudge) if tool.nudge else response

    async def close(self) -> None:
        for key in list(self._awaiting_input):
            await self._give_up(key)

    async def _run(self, tool: Tool, request: ToolRequest, ask: AskServer, seconds: float | None) -> Message:
        """An admitted call. Whatever may answer in the server's place, or hold the call back, belongs here."""
        try:
            async with asyncio.timeout(seconds) as limit, self._driver.watch(tool):
                return await ask()
        except TimeoutError:
            if not limit.expired():
                raise
            return messages.tool_error(request.id, f"Tailstop cancelled {request.name} after {seconds:g} seconds.")

    async def _suspend(self, key: str, tool: Tool) -> None:
        """The client will repeat the request with the input, and that is still this call."""
        if key in self._awaiting_input:
            await self._give_up(key)
        self._awaiting_input[key] = tool, asyncio.create_task(self._give_up(key, after=INPUT_SECONDS))

    def _resume(self, request: ToolRequest) -> Tool | None:
        if not (waiting := self._awaiting_input.pop(_key(request, request.request_state), None)):
            return None
        waiting[1].cancel()
        return waiting[0]

    async def _give_up(self, key: str, after: float = 0) -> None:
        if after:
            await asyncio.sleep(after)
        tool, timer = self._awaiting_input.pop(key)
        if not after:
            timer.cancel()
        await self._driver.ask(tool.finish, "The client never gave the input that the tool asked for.", True)


def _key(request: ToolRequest, state: object) -> str:
    return json.dumps([request.name, request.arguments, state], sort_keys=True)
