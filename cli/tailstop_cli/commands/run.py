"""Commands that start another program under a guard."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

import click

from tailstop.errors import TailstopError
from tailstop_cli.options import ceiling_options, config_option
from tailstop_cli.terminal import printable


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--id", "run_id", help="Starting an id again goes on with its budget.  [default: a new one]")
@click.option("--task", help="The kind of job, which budgets and rules select by.  [default: the program's name]")
@click.option("--session")
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE")
@ceiling_options
@config_option
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def run_program(
    program: tuple[str, ...],
    run_id: str | None,
    task: str | None,
    session: str | None,
    labels: list[str],
    **limits: Any,
) -> None:
    """Run any program as one run, and end it with status 3 if that is killed.

    It needs a ceiling, from a flag or a budget.
    """
    from tailstop.sdk.context import inherited_scope
    from tailstop.sdk.runs import placed, run
    from tailstop.sdk.runtime import Runtime
    from tailstop_cli.supervisor.supervising import Supervisor

    if not all("=" in label for label in labels):
        raise click.BadParameter("write it as NAME=VALUE", param_hint="--label")
    named = dict(label.split("=", 1) for label in labels)
    asked = run(task or _name_of(program), id=run_id, session=session, labels=named, **limits)
    sys.exit(Supervisor(Runtime(None, None)).run(list(program), placed(asked.info, inherited_scope().run)))


def _name_of(program: tuple[str, ...]) -> str:
    """The script, rather than the interpreter that runs it."""
    if "-m" in program[1:2] and program[2:]:
        return program[2]
    scripts = [word for word in program[1:] if word.endswith((".py", ".js", ".mjs", ".ts", ".sh", ".rb"))]
    return Path([*scripts, program[0]][0]).stem


@click.command("instrument", context_settings={"allow_interspersed_args": False})
@config_option
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def instrument(program: tuple[str, ...]) -> None:
    """Trace and guard an unmodified Python program, such as a server. It is never ended."""
    from tailstop.config.file import ConfigFile
    from tailstop.sdk.children import python_environment

    ConfigFile()  # a bad file stops the start, not the first call
    variables = {**os.environ, **python_environment(), "TAILSTOP_INSTRUMENTED_PID": str(os.getpid())}
    try:
        os.execvpe(program[0], program, variables)
    except OSError as error:
        raise TailstopError(f"Cannot start {program[0]!r}: {error.strerror}") from error


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--id", "run_id", help="The run of calls that name none themselves.")
@click.option("--task", help="The kind of job, which budgets and rules can select.")
@click.option("--agent", help="The agent that makes the calls, for budgets per agent.")
@click.option("--timeout-seconds", type=click.FloatRange(0, min_open=True), help="Cancel a call that takes longer.")
@config_option
@click.argument("server", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- CMD...")
def mcp(
    run_id: str | None, task: str | None, agent: str | None, timeout_seconds: float | None, server: tuple[str, ...]
) -> None:
    """Guard the tool calls of an MCP server that speaks over stdio."""
    import asyncio

    from tailstop.config.file import ConfigFile
    from tailstop.guard.guard import open_proxy
    from tailstop.mcp import stdio
    from tailstop.mcp.naming import StdioNaming
    from tailstop.mcp.tool_calls import ToolCalls
    from tailstop.sdk.context import inherited_scope

    naming = StdioNaming(inherited_scope(), run_id, task, agent)
    with open_proxy(ConfigFile(), "mcp") as guard:
        status = asyncio.run(stdio.serve(server, ToolCalls(guard), naming.scope_of, timeout_seconds))
    sys.exit(status)


@click.command()
@config_option
def drill() -> None:
    """Prove that the breaker works here. It costs nothing, and no run is stored.

    Your webhooks get a `run.killed` event that is marked as a drill.
    """
    from tailstop.config.file import ConfigFile
    from tailstop.home import remote_url
    from tailstop.sdk.runtime import Runtime
    from tailstop_cli.drill.checks import Drill, own_receiver

    config_file, failed = ConfigFile(), False
    with contextlib.ExitStack() as stack:
        if not config_file.current().webhooks and not remote_url():
            stack.enter_context(own_receiver(config_file))
        runtime = Runtime(None, None)
        stack.callback(runtime.close)
        for finding in Drill(runtime).findings():
            mark = click.style("ok    ", fg="green") if finding.passed else click.style("FAILED", fg="red", bold=True)
            click.echo(f"{mark} {finding.check} ({printable(finding.detail)})")
            failed |= not finding.passed
    sys.exit(int(failed))
