import os
import secrets

import click

from tailstop.access import TOKEN_VARIABLES
from tailstop.home import private_folder


@click.command()
def command() -> None:
    """Print this home's agent and admin tokens, making them the first time.

    Start a server with them by `export $(tailstop tokens)`. A token that is already in the environment is kept.
    """
    file = private_folder() / "tokens.env"
    if not file.exists() or not file.stat().st_size:  # a full disk leaves it empty
        file.touch(mode=0o600)
        file.write_text("".join(f"{name}={secrets.token_hex(24)}\n" for name in TOKEN_VARIABLES.values()))
    for line in file.read_text().split():
        name, _, token = line.partition("=")
        click.echo(f"{name}={os.environ.get(name) or token}")
