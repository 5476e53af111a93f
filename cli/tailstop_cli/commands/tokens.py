"""The two shared tokens, and personal ones. The commands work with no collector running."""

import os
import re
import secrets
from datetime import UTC, datetime, timedelta
from typing import get_args
from urllib.parse import quote

import click
import msgspec

from tailstop.access import TOKEN_VARIABLES
from tailstop.core.tokens import Role, Token, digest_of, new_secret
from tailstop.home import private_folder
from tailstop_cli.connect import ask_collector_or_ledger
from tailstop_cli.options import json_option
from tailstop_cli.terminal import print_json, print_table, printable

UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@click.group(invoke_without_command=True)
@click.pass_context
def tokens(ctx: click.Context) -> None:
    """Print this home's shared agent and admin tokens, making them the first time, or manage personal tokens.

    Start a server with them by `export $(tailstop tokens)`. A token that is already in the environment is kept.
    """
    if ctx.invoked_subcommand:
        return
    file = private_folder() / "tokens.env"
    if not file.exists() or not file.stat().st_size:  # a full disk leaves it empty
        file.touch(mode=0o600)
        file.write_text("".join(f"{name}={secrets.token_hex(24)}\n" for name in TOKEN_VARIABLES.values()))
    for line in file.read_text().split():
        name, _, token = line.partition("=")
        click.echo(f"{name}={os.environ.get(name) or token}")


def _labels(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for label in given:
        name, equals, value = label.partition("=")
        if not equals or labels.setdefault(name, value) != value:
            raise click.BadParameter(f"{label!r} needs the form name=value, with one value for each name")
    return labels


def _expiry(ctx: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    now = datetime.now(UTC)
    try:
        if length := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
            moment = now + timedelta(**{UNITS[length[2]]: float(length[1])})
        else:
            moment = datetime.fromisoformat(text)
            moment = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(f"{text!r} is neither a length such as 90d or 12h, nor an ISO time") from None
    if moment <= now:
        raise click.BadParameter(f"{text!r} is not in the future")
    return moment


@tokens.command()
@click.argument("name")
@click.option("--role", type=click.Choice(get_args(Role)), required=True)
@click.option("--label", "labels", multiple=True, callback=_labels, metavar="NAME=VALUE", help="On each of its runs.")
@click.option("--task", "tasks", multiple=True, metavar="PATTERN", help="The only tasks that it may run.")
@click.option("--expires", callback=_expiry, metavar="TIME", help="Such as 90d, or an ISO time.  [default: never]")
@json_option
def add(
    name: str, role: Role, labels: dict[str, str], tasks: tuple[str, ...], expires: datetime | None, as_json: bool
) -> None:
    """Make a personal token, and print its secret, which is never shown again."""
    wanted = {"name": name, "role": role, "labels": labels, "tasks": list(tasks), "expires_at": expires}
    token, secret = Token(name, role, labels, list(tasks), expires_at=expires), new_secret()
    token.check()
    made = ask_collector_or_ledger(
        lambda client: client.post("tokens", wanted), lambda ledger: ledger.AddToken(digest_of(secret), token)
    )
    if isinstance(made, Token):
        made = {"secret": secret, "token": msgspec.to_builtins(made)}
    if as_json:
        print_json(made)
    else:
        click.echo(made["secret"])


@tokens.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the personal tokens, without their secrets."""
    found = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.get("tokens")["tokens"], list[Token]), lambda ledger: ledger.Tokens()
    )
    if as_json:
        print_json({"tokens": msgspec.to_builtins(found)})
    elif found:
        print_table(["name", "role", "state", "labels", "tasks"], map(_row, found))
    else:
        click.echo("There are no personal tokens. `tailstop tokens add` makes one.")


def _row(token: Token) -> list[str]:
    state = f"until {token.expires_at:%Y-%m-%d %H:%M} UTC" if token.expires_at else "valid"
    if token.lapse(datetime.now(UTC)):
        state = "revoked" if token.revoked_at else "expired"
    labels = ",".join(f"{name}={value}" for name, value in token.labels.items())
    return [token.name, token.role, state, labels, ",".join(token.tasks)]


@tokens.command()
@click.argument("name")
@json_option
def revoke(name: str, as_json: bool) -> None:
    """End a personal token. Every server refuses it within two seconds."""
    ask_collector_or_ledger(
        lambda client: client.post(f"tokens/{quote(name, safe='')}/revoke"), lambda ledger: ledger.RevokeToken(name)
    )
    if as_json:
        print_json({"name": name})
    else:
        click.echo(printable(f"Revoked {name}."))
