"""Connecting a coding CLI, and its hook."""

import os
from urllib.parse import urlsplit

import click
from msgspec import structs

from tailstop.coding_clis import BY_NAME
from tailstop.coding_clis.types import CodingCli, Connection
from tailstop.errors import TailstopError
from tailstop.home import collector_address
from tailstop_cli import cli_setup
from tailstop_cli import hook as fast_hook
from tailstop_cli.options import json_option
from tailstop_cli.settings_files import SettingsFile
from tailstop_cli.terminal import print_json

DEFAULT_URL = "http://127.0.0.1:4318"


@click.command()
@click.argument("name", type=click.Choice(list(BY_NAME)))
@click.option("--write", is_flag=True, help="Merge the settings into the CLI's files.")
@click.option("--undo", is_flag=True, help="Take them out again, and put back what they replaced.")
@click.option("--subscription", is_flag=True, help="Claude Code is on a subscription, so mark its dollars as notional.")
@json_option
def connect(name: str, write: bool, undo: bool, subscription: bool, as_json: bool) -> None:
    """Print the settings that send a coding CLI's telemetry here and install the hook."""
    cli = BY_NAME[name]
    if undo:
        undone = cli_setup.disconnect(cli)
        said = f"{cli.title} is disconnected." if undone else f"{cli.title} was not connected."
        return print_json({"undone": undone}) if as_json else click.echo(said)
    to = _connection(subscription)
    if write:
        _write(cli, to, as_json)
    else:
        _show(cli, to, as_json)
    if left := cli.left_to_do(to):
        click.echo(left, err=True)
    return None


def _connection(subscription: bool) -> Connection:
    address = collector_address()
    url = address.url if address else DEFAULT_URL
    if "@" in urlsplit(url).netloc:
        raise TailstopError("a coding CLI cannot use an address with a password; give a token in TAILSTOP_TOKEN")
    return Connection(url=url, token=os.environ.get("TAILSTOP_TOKEN", "").strip(), subscription=subscription)


def _show(cli: CodingCli, to: Connection, as_json: bool) -> None:
    files = {name: SettingsFile(cli.settings_path() / name, "") for name in cli_setup.file_names(cli)}
    cli_setup.planned(cli, structs.replace(to, token=to.token and "YOUR_TOKEN"), files)
    if as_json:
        return print_json({"files": {str(file.path): file.values() for file in files.values()}})
    for file in files.values():
        click.echo(f"In {file.path}:", err=True)
        click.echo(file.text)
    if to.token:
        click.echo(f"In {cli.settings_path() / cli_setup.TOKEN_FILE}: your token.", err=True)
    return click.echo("Give --write to merge these into your settings.", err=True)


def _write(cli: CodingCli, to: Connection, as_json: bool) -> None:
    replaced = cli_setup.connect(cli, to)
    paths = [str(cli.settings_path() / name) for name in cli_setup.file_names(cli)]
    if as_json:
        return print_json({"url": to.url, "written": paths, "replaced": replaced})
    click.echo(f"{cli.title} reports to {to.url} from its next start. Changed {' and '.join(paths)}.")
    if replaced:
        click.echo(f"These had other values: {', '.join(replaced)}.")
    return click.echo(f"`tailstop connect {cli.name} --undo` takes this back.")


@click.command(context_settings={"ignore_unknown_options": True}, options_metavar="")
@click.argument("arguments", nargs=-1, metavar="[CLI] [--url URL] [--token-file PATH]")
def hook(arguments: tuple[str, ...]) -> None:
    """Report a coding CLI's prompt or tool call, and stop it if need be. `connect` installs this."""
    fast_hook.run(list(arguments))
