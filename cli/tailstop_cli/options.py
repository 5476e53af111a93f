"""Options that several commands take."""

import getpass
import os
from collections.abc import Callable
from typing import Any, get_args

import click

from tailstop.core.budgets import Ceilings
from tailstop.core.runs import Status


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


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON for programs.")

# These choose runs, and are named as the API's parameters are.
_FILTERS = [
    click.option("--task"),
    click.option("--status", type=click.Choice(get_args(Status))),
    click.option("--model"),
    click.option("--session"),
    click.option("--rule", help="Killed or flagged by this rule."),
    click.option("--waste", metavar="KIND", help="With this kind of waste."),
    click.option("--problem", metavar="ID", help="With this problem."),
    click.option("--label", multiple=True, metavar="NAME=VALUE"),
    click.option("--since", metavar="TIME", help="An ISO time, or an age such as 24h."),
    click.option("--until", metavar="TIME"),
    click.option("--where", metavar="CONDITION", help='In the rules\' language, such as "steps > 50".'),
]


def selection_options(command: Any) -> Any:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def decision_options(command: Any) -> Any:
    command = click.option("--by", default=getpass.getuser, help="Who decided.  [default: your user name]")(command)
    return click.option("--reason", default="", help="Why, for the record.")(command)


def _check_ceiling(ctx: click.Context, option: click.Parameter, value: Any) -> Any:
    try:
        Ceilings(**{str(option.name): value})
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    return value


def ceiling_option(name: str, kind: type) -> Callable[[Any], Any]:
    return click.option(name, type=kind, callback=_check_ceiling, metavar="N")


def ceiling_options(command: Any) -> Any:
    for name, kind in {"--max-seconds": float, "--max-steps": int, "--max-tokens": int, "--max-usd": float}.items():
        command = ceiling_option(name, kind)(command)
    return command
