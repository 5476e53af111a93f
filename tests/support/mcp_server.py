"""An MCP server on the official library, which notes what its tools do.

`python -m tests.support.mcp_server NOTES` speaks stdio and writes its notes to that file.
"""

import asyncio
import socket
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

from tests.support.waiting import eventually


class Confirmation(BaseModel):
    sure: bool


def confirm() -> Elicit[Confirmation]:
    return Elicit("Are you sure?", Confirmation)


def shop(note):
    server = MCPServer("shop", log_level="CRITICAL")
    pages = Counter()

    @server.tool()
    def lookup(order: str) -> str:
        note(f"lookup {order}")
        return f"Order {order} has shipped."

    @server.tool()
    def search(query: str, words: int = 3) -> str:
        note(f"search {query}")
        return f"{query} " * words

    @server.tool()
    def next_page(book: str) -> str:
        pages[book] += 1
        return "and so on " * pages[book]

    @server.tool()
    def broken(order: str) -> str:
        raise ToolError("The warehouse is closed.")

    @server.tool()
    async def hang(order: str) -> str:
        note(f"hang {order}")
        try:
            return await asyncio.Future()
        finally:
            note(f"cancelled {order}")

    @server.tool()
    async def pack(order: str, ctx: Context) -> str:
        await ctx.report_progress(1, 2)
        await ctx.close_sse_stream()  # does nothing unless the server keeps its events
        await ctx.report_progress(2, 2)
        return f"Order {order} is packed."

    @server.tool()
    def refund(order: str, answer: Annotated[Confirmation, Resolve(confirm)]) -> str:
        note(f"refund {order}")
        return f"Refunded {order}: {answer.sure}"

    @server.tool()
    def charge(order: str, ctx: Context) -> str:
        return f"Charged under {ctx.request_context.meta.get('tailstop/operation-id')}"

    @server.resource("shop://hours")
    def hours() -> str:
        return "9 to 5"

    return server


@contextmanager
def over_http(note, **options):
    """Gives the endpoint's URL."""
    app = shop(note).streamable_http_app(**options)
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    with Path(sys.argv[1]).open("a", buffering=1) as notes:
        shop(lambda text: notes.write(text + "\n")).run()
