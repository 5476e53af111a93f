"""Takes one MCP tool call through the guard, whatever the transport."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial

from tailstop.driving import Driver, Stopped
from tailstop.guard import Scope, Tool
from tailstop.mcp import gates, messages
from tailstop.mcp.messages import Message, ToolRequest
from tailstop.policies.gate import Answer, Gate

INPUT_SECONDS = 600  # how long a call that needs the client's input stays open

# Sends the request, with this added to its `_meta`, and gives the response. When cancelled, it has the server stop.
AskServer = Callable[[Message], Awaitable[Message]]
Open = tuple[Tool, Gate | None]


class ToolCalls:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._awaiting_input: dict[str, tuple[Open, asyncio.Task[None]]] = {}
        self.gates = gates.Gates(driver.guard)

    async def answer(
        self, request: ToolRequest, scope: Scope, ask: AskServer, seconds: float | None, server: str = ""
    ) -> Message:
        """The response for the client: the very object that `ask` gave, unless the guard has something to say."""
        resumed = self._resume(request) if request.continues else None
        tool, gate = call = resumed or await self._driver.ask(self._open, request, scope, server)
        sent = bool(resumed)
        try:
            if resumed and (refusal := await self._driver.ask(tool.check)):
                raise Stopped(refusal)
            if not resumed and isinstance(answer := await self._driver.admit(gate or tool), Answer):
                response = gates.in_servers_place(request, answer)
            else:
                sent, meta = True, {gates.OPERATION_KEY: gate.operation_id} if gate and gate.operation_id else {}
                response = await self._run(tool, request, partial(ask, meta), seconds)
        except Stopped as stopped:
            response = messages.tool_error(request.id, stopped.refusal.message)
        except BaseException as error:
            await self._driver.ask(_break_off, call, sent, f"The call did not end: {type(error).__name__}")
            raise
        result = messages.result_of(response)
        if result.get("resultType") == "input_required":
            await self._suspend(_key(request, result.get("requestState")), call)
            return response
        await self._driver.ask(_finish, call, response)
        return messages.with_note(response, tool.nudge) if tool.nudge else response

    async def close(self) -> None:
        for key in list(self._awaiting_input):
            await self._give_up(key)

    def _open(self, request: ToolRequest, scope: Scope, server: str) -> Open:
        tool = self._driver.guard.begin_tool(request.name, request.arguments, scope)
        return tool, self.gates.of(server, tool)

    async def _run(
        self, tool: Tool, request: ToolRequest, ask: Callable[[], Awaitable[Message]], seconds: float | None
    ) -> Message:
        try:
            async with asyncio.timeout(seconds) as limit, self._driver.watch(tool):
                return await ask()
        except TimeoutError:
            if not limit.expired():
                raise
            return messages.tool_error(request.id, f"Tailstop cancelled {request.name} after {seconds:g} seconds.")

    async def _suspend(self, key: str, call: Open) -> None:
        """The client will repeat the request with the input, and that is still this call."""
        if key in self._awaiting_input:
            await self._give_up(key)
        self._awaiting_input[key] = call, asyncio.create_task(self._give_up(key, after=INPUT_SECONDS))

    def _resume(self, request: ToolRequest) -> Open | None:
        if not (waiting := self._awaiting_input.pop(_key(request, request.request_state), None)):
            return None
        waiting[1].cancel()
        return waiting[0]

    async def _give_up(self, key: str, after: float = 0) -> None:
        if after:
            await asyncio.sleep(after)
        call, timer = self._awaiting_input.pop(key)
        if not after:
            timer.cancel()
        await self._driver.ask(_break_off, call, True, "The client never gave the input that the tool asked for.")


def _finish(call: Open, response: Message) -> None:
    tool, gate = call
    if gate:
        gates.record(gate, response)
    tool.finish(*messages.outcome(response))


def _break_off(call: Open, sent: bool, why: str) -> None:
    tool, gate = call
    if gate:
        gate.record("unfinished" if sent else "unapplied")
    tool.finish(why, True)


def _key(request: ToolRequest, state: object) -> str:
    return json.dumps([request.name, request.arguments, state], sort_keys=True)
