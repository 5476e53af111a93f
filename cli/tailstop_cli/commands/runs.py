from typing import Any

import click
import msgspec

from tailstop.client import Client
from tailstop.core.format import cost_of, count, duration, status_of
from tailstop.core.runs import Run
from tailstop_cli.selecting import selection_options
from tailstop_cli.terminal import json_option, print_json, print_table


@click.command()
@selection_options
@click.option("--order", default="-started_at", show_default=True, help="A field; `-` puts the largest first.")
@click.option("--limit", default=20, show_default=True)
@click.option("--offset", default=0)
@json_option
def command(as_json: bool, **query: Any) -> None:
    """List runs, newest first."""
    page = Client().get("runs", **query)
    if as_json:
        return print_json(page)
    runs = msgspec.convert(page["runs"], list[Run])
    if runs:
        print_table(["id", "task", "status", ">steps", ">cost", ">time", "started"], map(_row, runs))
    return click.echo(f"{len(runs):,} of {page['total']:,} runs" if page["total"] else "No run matches.")


def _row(run: Run) -> list[str]:
    status = status_of(run) + (f" ({run.kill.rule})" if run.kill else "")
    started = f"{run.started_at.astimezone():%b %d %H:%M}"
    return [run.id, run.task, status, count(run.steps), cost_of(run), duration(run.seconds), started]
