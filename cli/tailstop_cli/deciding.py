"""What the commands share that record a person's decision."""

import getpass
from collections.abc import Callable
from typing import Any

import click

from tailstop.client import Client, CollectorDown
from tailstop.home import remote_url


def decision_options(command: Any) -> Any:
    command = click.option("--by", default=getpass.getuser, help="Who decided.  [default: your user name]")(command)
    return click.option("--reason", default="", help="Why, for the record.")(command)


def ceiling_options(command: Any) -> Any:
    number, whole = click.FloatRange(0, 10**9), click.IntRange(0, 10**15)
    for name, kind in {"seconds": number, "steps": whole, "tokens": whole, "usd": number}.items():
        command = click.option(f"--max-{name}", type=kind, metavar="N")(command)
    return command


def post_if_running(path: str, body: object) -> Any:
    return if_running(lambda client: client.post(path, body))


def if_running(ask: Callable[[Client], Any]) -> Any:
    """The collector's answer, or None when none runs on this home and the ledger can be asked directly."""
    try:
        return ask(Client())
    except CollectorDown:
        if remote_url():
            raise
        return None


def ask_ledger(operation: Any) -> Any:
    from tailstop.config.file import ConfigFile
    from tailstop.ledger import open_ledger

    return open_ledger(ConfigFile()).do(operation)
