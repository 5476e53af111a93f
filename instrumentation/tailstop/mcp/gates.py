"""The tool policies in MCP's terms."""

from tailstop.guard import Guard, Tool
from tailstop.mcp import messages
from tailstop.mcp.messages import Message, OwnMessage, ToolRequest
from tailstop.policies import schemas
from tailstop.policies.gate import Answer, Gate

OPERATION_KEY = "tailstop/operation-id"  # in a write's `_meta`, for the server to use as an idempotency key
MOST_SCHEMAS = 10_000


class Gates:
    def __init__(self, guard: Guard) -> None:
        self._desk = guard.desk
        self._schemas: dict[tuple[str, str], object] = {}  # by server and tool

    def learn(self, server: str, data: bytes) -> None:
        """Takes the tools' schemas from a server's message, if it lists any."""
        response = messages.response_in(data) if b'"inputSchema"' in data else None
        listed = messages.result_of(response or {}).get("tools")
        for tool in listed if isinstance(listed, list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                self._schemas[server, name] = tool.get("inputSchema")
        while len(self._schemas) > MOST_SCHEMAS:
            del self._schemas[next(iter(self._schemas))]

    def of(self, server: str, tool: Tool) -> Gate | None:
        """It may touch the ledger."""
        if (policy := tool.policy()) is None:
            return None

        def schema_fault() -> str:
            return schemas.fault_by_schema(self._schemas.get((server, tool.name)), tool.arguments)

        return Gate(self._desk, tool, policy, tool.name, policy.for_tool(tool.name), tool.arguments, schema_fault)


def in_servers_place(request: ToolRequest, answer: Answer) -> Message:
    """A sentence of ours is an error, since a client refuses any other result that lacks the tool's output schema."""
    if answer.recorded:
        return {"jsonrpc": "2.0", "id": request.id, "result": answer.result}
    return messages.tool_error(request.id, answer.result)


def record(gate: Gate, response: Message) -> None:
    """A broken transport or an answer of ours leaves open whether the server applied the call."""
    text, failed = messages.outcome(response)
    if isinstance(response, OwnMessage) or "id" not in response:
        gate.record("unfinished")
    else:
        gate.record("failed" if failed else "done", text if failed else response.get("result"))
