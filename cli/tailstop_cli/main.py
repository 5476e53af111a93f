"""The `tailstop` command. It imports only the module of the command that is asked for."""

import importlib
from typing import Any

import click

from tailstop.errors import TailstopError
from tailstop_cli.help import add_examples, list_by_job
from tailstop_cli.options import config_option

# The commands in each module of `tailstop_cli.commands`.
COMMANDS = {
    "serve": ["up", "collector", "gateway", "demo"],
    "tokens": ["tokens"],
    "run": ["run", "instrument", "mcp", "drill"],
    "runs": ["runs", "report"],
    "show": ["show"],
    "control": ["kill", "resume", "approvals", "approve", "deny"],
    "pauses": ["pause", "unpause", "pauses"],
    "problems": ["problems"],
    "data": ["import", "export", "sql", "backup", "delete", "reprice", "move"],
    "coding_clis": ["connect", "hook"],
    "spend": ["spend", "explain"],
    "compare": ["compare"],
    "rules": ["rules"],
    "doctor": ["doctor"],
    "budgets": ["budgets"],
    "webhooks": ["webhooks"],
}
_MODULES = {command: module for module, commands in COMMANDS.items() for command in commands}


class LazyCommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        members = vars(importlib.import_module(f"tailstop_cli.commands.{_MODULES[cmd_name]}")).values()
        command = next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)
        add_examples(command, cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        list_by_job(self, ctx, formatter)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TailstopError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:  # such as a full disk or a read-only home
            cause = error.strerror or str(error)
            raise click.ClickException(f"{error.filename}: {cause}" if error.filename else cause) from error


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tailstop")
@config_option
def main() -> None:
    """Trace every step of an agent, see the tail, and kill a runaway before its next call."""
