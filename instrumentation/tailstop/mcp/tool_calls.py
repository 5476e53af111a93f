"""Takes one MCP tool call through the guard and the tool policies, whatever the transport."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct

from tailstop.core.lru import LruCache
from tailstop.core.refusal import Refusal
from tailstop.guard.driver import Abandoned, Flow, Io
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.guard.tool_call import GuardedTool
from tailstop.guard.tool_policy import Answer, ToolGate
from tailstop.guard.watchdog import Stopped, Watch, next_check_in
from tailstop.mcp import jsonrpc
from tailstop.mcp.jsonrpc import Message, OwnMessage, ToolRequest
from tailstop.policies import schemas

INPUT_SECONDS = 600  # how long a call that needs the client's input stays open
OPERATION_KEY = "tailstop/operation-id"  # in a write's `_meta`, for the server to use as an idempotency key
MOST_SCHEMAS = 20_000

# Sends the request, with this added to its `_meta`, and gives the response. When cancelled, it has the server stop.
AskServer = Callable[[Message], Awaitable[Message]]


class OpenCall(Struct):
    tool: GuardedTool
    gate: ToolGate | None = None
    sent: bool = False

    def finish(self, response: Message) -> Flow[None]:
        """A broken transport or an answer of ours leaves open whether the server applied the call."""
        text, failed = jsonrpc.outcome(response)
        if self.gate and (isinstance(response, OwnMessage) or "id" not in response):
            yield from self.gate.record("unfinished")
        elif self.gate:
            yield from self.gate.record("failed" if failed else "done", text if failed else response.get("result"))
        yield from self.tool.finish(text, failed)

    def break_off(self, why: str) -> Flow[None]:
        if self.gate:
            yield from self.gate.record("unfinished" if self.sent else "unapplied")
        yield from self.tool.finish(why, failed=True)


class ToolCalls:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._awaiting_input: dict[str, tuple[OpenCall, asyncio.Task[None]]] = {}
        self._schemas: LruCache[tuple[str, str], object] = LruCache(MOST_SCHEMAS)  # by server and tool
        self._output_schemas: LruCache[tuple[str, str], object] = LruCache(MOST_SCHEMAS)

    def learn_schemas(self, server: str, data: bytes) -> None:
        """Takes the tools' schemas from a server's message, if it lists any."""
        response = jsonrpc.response_in(data) if b'"inputSchema"' in data else None
        listed = jsonrpc.result_of(response or {}).get("tools")
        for tool in listed if isinstance(listed, list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                self._schemas.put((server, name), tool.get("inputSchema"))
                self._output_schemas.put((server, name), tool.get("outputSchema"))

    async def answer(
        self, request: ToolRequest, scope: Scope, ask: AskServer, seconds: float | None, server: str = ""
    ) -> Message:
        """The response for the client: the very object that `ask` gave, unless the guard has something to say."""
        resumed = self._resume(request) if request.continues else None
        call = resumed or OpenCall(GuardedTool(self._guard, request.name, request.arguments, scope))
        run = partial(self._run, call, request, ask, seconds)
        response = await self._guard.driver.arun(self._flow(call, request, server, run))
        if _needs_input(response):
            await self._suspend(_key(request, jsonrpc.result_of(response).get("requestState")), call)
            return response
        if not call.tool.nudge:
            return response
        schema = self._output_schemas.get((server, request.name))
        return jsonrpc.with_note(response, call.tool.nudge, lambda value: not schemas.fault_by_schema(schema, value))

    async def close(self) -> None:
        for key in list(self._awaiting_input):
            await self._give_up(key)

    def _flow(
        self, call: OpenCall, request: ToolRequest, server: str, run: Callable[[], Awaitable[Message]]
    ) -> Flow[Message]:
        try:
            instead = yield from (call.tool.check() if call.sent else self._admit(call, server))
            response: Message = _in_servers_place(request, instead) if instead else (yield Io(run))
        except GeneratorExit:
            raise
        except BaseException as error:
            kind = asyncio.CancelledError if isinstance(error, Abandoned) else type(error)
            yield from call.break_off(f"The call did not end: {kind.__name__}")
            raise
        if not _needs_input(response):
            yield from call.finish(response)
        return response

    def _admit(self, call: OpenCall, server: str) -> Flow[Refusal | Answer | None]:
        tool = call.tool
        if (policy := (yield from tool.policy())) is None:
            return (yield from tool.admit())
        call.gate = ToolGate(
            tool,
            policy,
            name=tool.name,
            rules=policy.for_tool(tool.name),
            arguments=tool.arguments,
            schema_fault=partial(schemas.fault_by_schema, self._schemas.get((server, tool.name)), tool.arguments),
        )
        return (yield from call.gate.admit())

    async def _run(self, call: OpenCall, request: ToolRequest, ask: AskServer, seconds: float | None) -> Message:
        guard, tool, call.sent = self._guard, call.tool, True
        meta = {OPERATION_KEY: call.gate.operation_id} if call.gate and call.gate.operation_id else {}

        def check() -> tuple[Refusal | None, float]:
            return guard.driver.run(tool.check()), next_check_in(tool.seconds_left())

        try:
            async with asyncio.timeout(seconds) as limit:
                with Watch(guard.watchdog, check, next_check_in(tool.seconds_left())):
                    return await ask(meta)
        except Stopped as stopped:
            return _in_servers_place(request, stopped.refusal)
        except TimeoutError:
            if not limit.expired():
                raise
            return jsonrpc.refusal(request, f"Tailstop cancelled {request.name} after {seconds:g} seconds.")

    async def _suspend(self, key: str, call: OpenCall) -> None:
        """The client will repeat the request with the input, and that is still this call."""
        if key in self._awaiting_input:
            await self._give_up(key)
        self._awaiting_input[key] = call, asyncio.create_task(self._give_up(key, after=INPUT_SECONDS))

    def _resume(self, request: ToolRequest) -> OpenCall | None:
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
        await self._guard.driver.arun(call.break_off("The client never gave the input that the tool asked for."))


def _in_servers_place(request: ToolRequest, instead: Refusal | Answer) -> Message:
    """A sentence of ours is an error, since a client refuses any other result that lacks the tool's output schema."""
    if isinstance(instead, Refusal):
        return jsonrpc.refusal(request, instead.message)
    if instead.recorded:
        return {"jsonrpc": "2.0", "id": request.id, "result": instead.result}
    return jsonrpc.refusal(request, instead.result)


def _needs_input(response: Message) -> bool:
    return jsonrpc.result_of(response).get("resultType") == "input_required"


def _key(request: ToolRequest, state: object) -> str:
    return json.dumps([request.name, request.arguments, state], sort_keys=True)
