"""Commands that move stored data in and out, or erase it."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import urllib3

from tailstop.client import Client
from tailstop.core.format import exact_money, plural
from tailstop.errors import TailstopError
from tailstop_cli.options import config_option, json_option, selection_options
from tailstop_cli.stack import require_server_extra
from tailstop_cli.terminal import print_json, print_table, working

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


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--content", is_flag=True, help="Also store the prompts, replies and tool texts of session logs.")
@json_option
@config_option
def import_files(paths: tuple[Path, ...], content: bool, as_json: bool) -> None:
    """Load session logs of Claude Code, Codex and Gemini CLI, and OTLP files. PATHS may be folders.

    Imported runs are judged and flagged, but kill nothing, fire no webhook and count against no budget.
    What is already stored is skipped. This works with or without a running collector.
    """
    import msgspec
    from rich.console import Console
    from rich.progress import Progress

    require_server_extra()
    from tailstop_collector.importing import import_paths

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Importing", total=1)
        outcome = import_paths(paths, with_content=content, progress=lambda share: bar.update(task, completed=share))
    for file, faults in outcome.faults.items():
        for fault in faults:
            console.print(f"{file}: {fault}", markup=False, highlight=False, emoji=False, soft_wrap=True)
    counts = {"session log": outcome.session_logs, "span": outcome.spans, "log record": outcome.log_records}
    if as_json:
        print_json(msgspec.to_builtins(outcome))
    else:
        taken = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
        click.echo(f"Imported {taken or 'nothing'}.")
    if outcome.faults:
        raise click.ClickException(f"{plural(len(outcome.faults), 'file')} could not be imported in full")


@click.command()
@click.argument("file", type=destination_type, default="-")
@click.option("--steps", is_flag=True, help="A row for each step, tool call and other span, not for each run.")
@format_option
@selection_options
def export(file: Path, steps: bool, format_: str | None, **selection: Any) -> None:
    """Write runs or their steps to FILE as Parquet or CSV.

    Without FILE, CSV goes to standard output.
    """
    query = {"of": "steps" if steps else "runs", "format": format_of(file, format_), **selection}
    with working("Exporting"):
        rows = Client().request("GET", "export", **query)
    save(rows, file)


TABLE_ROWS = 1000


@click.command()
@click.argument("query")
@click.option("-o", "--output", type=destination_type, help="Write the answer to this file.")
@format_option
@json_option
def sql(query: str, output: Path | None, format_: str | None, as_json: bool) -> None:
    """Ask a read-only SQL question about runs, run_models, run_tools or spans.

    With - as QUERY it is read from standard input.
    """
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if output or format_:
        output = output or Path("-")
        body = json.dumps({"sql": query, "format": format_of(output, format_)}).encode()
        return save(Client().request("POST", "sql", body), output)
    with working("Asking"):
        answer = Client().post("sql", {"sql": query})
    columns, rows = answer["columns"], answer["rows"]
    if as_json:
        return print_json([dict(zip(columns, row, strict=True)) for row in rows])
    numeric = [bool(rows) and isinstance(rows[0][index], int | float) for index in range(len(columns))]
    print_table([">" * right + name for name, right in zip(columns, numeric, strict=True)], rows[:TABLE_ROWS])
    if len(rows) > TABLE_ROWS:
        click.echo(f"The first {TABLE_ROWS:,} of {len(rows):,} rows; --output or --json gives them all.", err=True)
    return None


@click.command()
@click.argument("file", type=destination_type)
def backup(file: Path) -> None:
    """Save the store, the ledger and the configuration to FILE, a tar archive, while the collector runs.

    To restore it, unpack it into an empty folder and start a collector with TAILSTOP_HOME set to that.
    """
    with working("Copying the store"):
        archive = Client().request("POST", "backup")
    save(archive, file)


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--run", "runs", multiple=True, metavar="ID", help="The same as giving ID.")
@click.option("--session")
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE")
@click.option("--older-than", metavar="AGE", help="Nothing has happened in it for this long (30d), or since this time.")
@click.option("--dry-run", is_flag=True, help="Only say how much would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Only a terminal is ever asked.")
def delete(
    ids: tuple[str, ...],
    runs: tuple[str, ...],
    session: str | None,
    labels: tuple[str, ...],
    older_than: str | None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Erase runs for good, text included. A run goes if it meets all of the conditions given."""
    if not (ids or runs or session or labels or older_than):
        raise click.UsageError("say what to delete: an ID, --session, --label or --older-than")
    if bare := [label for label in labels if "=" not in label]:
        raise click.UsageError(f'label "{bare[0]}" needs the form name=value')
    wanted = dict(label.split("=", 1) for label in labels)
    if len(wanted) < len(set(labels)):
        raise click.UsageError("a run has one value for a label; delete each value in turn")
    client, deletion = Client(), {"runs": ids + runs, "session": session, "labels": wanted, "before": older_than}
    if dry_run or (not yes and sys.stdin.isatty()):
        extent = _extent(client.post("delete", {**deletion, "dry_run": True}))
        if dry_run:
            return click.echo(f"Would delete {extent}.")
        click.confirm(f"Delete {extent} for good?", abort=True)
    with working("Deleting"):
        erased = client.post("delete", deletion)
    if (ids or runs) and not erased["spans"]:
        raise click.ClickException("no such run is stored")
    return click.echo(f"Deleted {_extent(erased)}.")


def _extent(erased: dict[str, int]) -> str:
    return f"{plural(erased['runs'], 'run')} and {plural(erased['spans'], 'span')}"


@click.command()
@selection_options
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@json_option
def reprice(as_json: bool, **query: Any) -> None:
    """Price stored runs again, after a price has changed."""
    with working("Pricing"):
        done = Client().post("reprice", **query)
    if as_json:
        return print_json(done)
    if not done["runs"]:
        return click.echo("No cost changes.")
    verb = "Would reprice" if query["dry_run"] else "Repriced"
    extent = f"{plural(done['steps'], 'step')} in {plural(done['runs'], 'run')}"
    return click.echo(f"{verb} {extent}, from {exact_money(done['before_usd'])} to {exact_money(done['after_usd'])}.")


@click.command("move")
@config_option
def move_to_fleet() -> None:
    """Copy this machine's runs, budgets and kills to the fleet at TAILSTOP_STORE and TAILSTOP_LEDGER.

    Stop this machine's collector first. Nothing is removed here, and it is safe to run again.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    require_server_extra()
    try:
        from tailstop_collector.moving import move
    except ImportError as error:
        raise TailstopError("moving needs Tailstop's `fleet` extra: pip install '.[fleet]'") from error

    console, tasks = Console(stderr=True), dict[str, TaskID]()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        for step in move():
            if step.what not in tasks:
                tasks[step.what] = bars.add_task(step.what, total=step.total)
            bars.update(tasks[step.what], completed=step.done)
    for task in bars.tasks:
        click.echo(f"{task.description:18}{task.completed:>13,}")
    click.echo("The fleet has all of these." if tasks else "There was nothing to move.")
