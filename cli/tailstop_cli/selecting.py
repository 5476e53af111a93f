"""The options that choose runs, named as the API's parameters are."""

from typing import Any, get_args

import click

from tailstop.core.runs import Status

OPTIONS = [
    click.option("--task"),
    click.option("--status", type=click.Choice(get_args(Status))),
    click.option("--model"),
    click.option("--session"),
    click.option("--rule", help="Killed or flagged by this rule."),
    click.option("--label", multiple=True, metavar="NAME=VALUE"),
    click.option("--since", metavar="TIME", help="An ISO time, or an age such as 24h."),
    click.option("--until", metavar="TIME"),
    click.option("--where", metavar="CONDITION", help='In the rules\' language, such as "steps > 50".'),
]


def selection_options(command: Any) -> Any:
    for option in reversed(OPTIONS):
        command = option(command)
    return command
