import sys
from pathlib import Path
from typing import Any

import click

from tailstop_cli.deciding import ceiling_options
from tailstop_cli.main import config_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--id", "run_id", help="Starting an id again goes on with its budget.  [default: a new one]")
@click.option("--task", help="The kind of job, which budgets and rules select by.  [default: the program's name]")
@click.option("--session")
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE")
@ceiling_options
@config_option
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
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
