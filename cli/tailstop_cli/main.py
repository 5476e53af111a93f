"""Finds a command by its file's name, so that one command's start pays for no other's imports."""

import importlib
import os
import pkgutil
from typing import Any

import click

from tailstop.errors import TailstopError
from tailstop_cli import commands


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module in pkgutil.iter_modules(commands.__path__):
            if module.name.rstrip("_") == cmd_name:
                command: click.Command = importlib.import_module(f"{commands.__name__}.{module.name}").command
                return command
        return None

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


def _use_config(ctx: click.Context, option: click.Parameter, path: str | None) -> None:
    if path:
        os.environ["TAILSTOP_CONFIG"] = path  # child processes read the same file


config_option = click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    callback=_use_config,
    expose_value=False,
    is_eager=True,
    help="The configuration file, in place of tailstop.yaml.",
)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tailstop")
@config_option
def main() -> None:
    """Trace every step of an agent, see the tail, and kill a runaway before its next call."""
