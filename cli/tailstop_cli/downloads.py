"""Saves a file that the collector sends."""

import os
import shutil
import tempfile
from pathlib import Path

import click
import urllib3

from tailstop.errors import TailstopError

FORMATS = ("parquet", "csv", "json")

destination_type = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
format_option = click.option(
    "--format", "format_", type=click.Choice(FORMATS), help="By default the one that the file's name ends in."
)


def format_of(destination: Path, chosen: str | None) -> str:
    ending = "csv" if str(destination) == "-" else destination.suffix.lower().lstrip(".")
    if not chosen and ending not in FORMATS:
        raise click.UsageError(f"{destination} ends in none of .parquet, .csv and .json; name one with --format")
    return chosen or ending


def save(response: urllib3.BaseHTTPResponse, destination: Path) -> None:
    """`-` is standard output. A file that is there already is replaced only by a whole new one."""
    try:
        if str(destination) == "-" or (destination.exists() and not destination.is_file()):  # a pipe or a device
            with click.open_file(str(destination), "wb") as stream:
                shutil.copyfileobj(response, stream)
                stream.flush()
            return
        target = destination.resolve()  # a link stays a link
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tailstop-") as folder:
            part = Path(folder, "part")
            with part.open("wb") as file:
                shutil.copyfileobj(response, file)
                file.flush()
                os.fsync(file.fileno())
            part.chmod(0o600)
            part.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TailstopError(f"cannot write {destination}: {error.strerror}") from error
    except urllib3.exceptions.HTTPError as error:
        raise TailstopError(f"the collector stopped sending, so {destination} was not written") from error
    click.echo(f"Wrote {destination} ({destination.stat().st_size:,} bytes).", err=True)
