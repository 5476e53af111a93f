from pathlib import Path
from typing import Any

import click

from tailstop.client import Client
from tailstop_cli.downloads import destination_type, format_of, format_option, save
from tailstop_cli.selecting import selection_options


@click.command()
@click.argument("file", type=destination_type, default="-")
@click.option("--steps", is_flag=True, help="A row for each step, tool call and other span, not for each run.")
@format_option
@selection_options
def command(file: Path, steps: bool, format_: str | None, **selection: Any) -> None:
    """Write runs or their steps to FILE as Parquet or CSV.

    Without FILE, CSV goes to standard output.
    """
    query = {"of": "steps" if steps else "runs", "format": format_of(file, format_), **selection}
    save(Client().request("GET", "export", **query), file)
