import sys

import click

from tailstop.client import Client
from tailstop.core.format import plural


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--run", "runs", multiple=True, metavar="ID", help="The same as giving ID.")
@click.option("--session")
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE")
@click.option("--older-than", metavar="AGE", help="Nothing has happened in it for this long (30d), or since this time.")
@click.option("--dry-run", is_flag=True, help="Only say how much would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Only a terminal is ever asked.")
def command(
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
    erased = client.post("delete", deletion)
    if (ids or runs) and not erased["spans"]:
        raise click.ClickException("no such run is stored")
    return click.echo(f"Deleted {_extent(erased)}.")


def _extent(erased: dict[str, int]) -> str:
    return f"{plural(erased['runs'], 'run')} and {plural(erased['spans'], 'span')}"
