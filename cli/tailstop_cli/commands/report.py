from typing import Any

import click

from tailstop.client import Client
from tailstop.core.format import count, money, percent
from tailstop_cli.selecting import selection_options
from tailstop_cli.terminal import json_option, print_json, print_table

POINTS = ["p50", "p95", "p99", "max"]


@click.command()
@selection_options
@json_option
def command(as_json: bool, **query: Any) -> None:
    """Show the tail figures, overall and for each task."""
    client = Client()
    overall, tasks = client.get("tail", **query), client.get("tasks", limit=1000, **query)["tasks"]
    if as_json:
        return print_json({**overall, "tasks": tasks})
    if not overall["runs"]:
        return click.echo("No run matches.")
    tails = [{"task": "(all)", **overall}, *tasks]
    headings = [f">{point}" for point in POINTS]
    print_table(["steps", ">runs", *headings, ">loops", ">ceilings", ">escalated"], map(_steps_row, tails))
    click.echo()
    return print_table(["cost", ">total", ">mean", *headings, ">variance"], map(_cost_row, tails))


def _steps_row(tail: dict[str, Any]) -> list[str]:
    rates = [percent(tail[rate]) for rate in ("loop_rate", "ceiling_rate", "escalation_rate")]
    return [tail["task"], count(tail["runs"]), *(count(tail["steps"][point]) for point in POINTS), *rates]


def _cost_row(tail: dict[str, Any]) -> list[str]:
    cost = tail["cost_usd"]
    variance = "-" if cost["variance"] is None else f"{cost['variance']:.3g}"
    return [tail["task"], *(money(cost[figure]) for figure in ["total", "mean", *POINTS]), variance]
