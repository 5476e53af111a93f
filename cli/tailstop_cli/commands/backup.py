from pathlib import Path

import click

from tailstop.client import Client
from tailstop_cli.downloads import destination_type, save


@click.command()
@click.argument("file", type=destination_type)
def command(file: Path) -> None:
    """Save the store, the ledger and the configuration to FILE, a tar archive, while the collector runs.

    To restore it, unpack it into an empty folder and start a collector with TAILSTOP_HOME set to that.
    """
    save(Client().request("POST", "backup"), file)
