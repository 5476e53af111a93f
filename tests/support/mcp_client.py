"""The official MCP client for plain test functions, and the guarded servers that it talks to."""

import os
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult

MODES = {"2025-11-25": "legacy", "2026-07-28": "auto"}


def guarded_stdio(home, *options):
    """`tailstop mcp` around the tests' server, whose notes go to `notes` in the home."""
    server = [sys.executable, "-m", "tests.support.mcp_server", str(home / "notes")]
    return StdioServerParameters(
        command=sys.executable,
        args=["-m", "tailstop_cli", "mcp", *options, "--", *server],
        env={**os.environ, "TAILSTOP_HOME": str(home)},
        cwd=Path(__file__).parents[2],
    )


async def agree(context, params):
    return ElicitResult(action="accept", content={"sure": True})


class Session:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def start(self, tool, arguments, *, run=None, task="", agent="", **options):
        """A future. A run is named as the SDK names it, in baggage."""
        if run:
            options["meta"] = {"baggage": f"tailstop.run.id={run},tailstop.task={task},gen_ai.agent.name={agent}"}
        return self.portal.start_task_soon(partial(self.client.call_tool, tool, arguments, **options))

    def call(self, tool, arguments, **options):
        return self.start(tool, arguments, **options).result(60)


def text_of(result):
    return "\n".join(block.text for block in result.content)


@contextmanager
def connected(server, revision="2026-07-28"):
    client = Client(server, mode=MODES[revision], elicitation_callback=agree)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        assert client.protocol_version == revision
        yield Session(portal, client)
