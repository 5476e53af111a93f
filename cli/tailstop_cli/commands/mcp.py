import sys

import click

from tailstop_cli.main import config_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--id", "run_id", help="The run of calls that name none themselves.")
@click.option("--task", help="The kind of job, which budgets and rules can select.")
@click.option("--agent", help="The agent that makes the calls, for budgets per agent.")
@click.option("--timeout-seconds", type=click.FloatRange(0, min_open=True), help="Cancel a call that takes longer.")
@config_option
@click.argument("server", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
def command(
    run_id: str | None, task: str | None, agent: str | None, timeout_seconds: float | None, server: tuple[str, ...]
) -> None:
    """Guard the tool calls of an MCP server that speaks over stdio."""
    import asyncio

    from tailstop.config.file import ConfigFile
    from tailstop.driving import open_driver
    from tailstop.mcp import stdio
    from tailstop.mcp.calls import ToolCalls
    from tailstop.mcp.naming import Naming
    from tailstop.startup import inherited_scope

    naming = Naming(inherited_scope(), run_id, task, agent)
    with open_driver(ConfigFile(), "mcp") as driver:
        status = asyncio.run(stdio.serve(server, ToolCalls(driver), naming.scope_of, timeout_seconds))
    sys.exit(status)
