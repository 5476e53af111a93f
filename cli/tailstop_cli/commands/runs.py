"""Commands that show stored runs."""

from typing import Any

import click
import msgspec

from tailstop.client import Client
from tailstop.core.format import cost_of, count, duration, marked_money, money, percent, plural, status_of
from tailstop.core.runs import RunSummary
from tailstop_cli.options import json_option, selection_options
from tailstop_cli.terminal import print_json, print_table


@click.command("runs")
@selection_options
@click.option("--order", default="-started_at", show_default=True, help="A field; `-` puts the largest first.")
@click.option("--limit", default=20, show_default=True)
@click.option("--offset", default=0)
@json_option
def list_runs(as_json: bool, **query: Any) -> None:
    """List runs, newest first."""
    page = Client().get("runs", **query)
    if as_json:
        return print_json(page)
    runs = msgspec.convert(page["runs"], list[RunSummary])
    if runs:
        print_table(["id", "task", "status", ">steps", ">cost", ">time", "started"], map(_run_row, runs))
    return click.echo(f"{len(runs):,} of {page['total']:,} runs" if page["total"] else "No run matches.")


def _run_row(run: RunSummary) -> list[str]:
    status = status_of(run) + (f" ({run.kill.rule})" if run.kill else "")
    started = f"{run.started_at.astimezone():%b %d %H:%M}"
    return [run.id, run.task, status, count(run.steps), cost_of(run), duration(run.seconds), started]


POINTS = ["p50", "p95", "p99", "max"]


@click.command()
@selection_options
@json_option
def report(as_json: bool, **query: Any) -> None:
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
    print_table(["cost", ">total", ">mean", *headings, ">variance"], map(_cost_row, tails))
    if overall["notional_usd"]:
        billed, notional = money(overall["billed_usd"]), money(overall["notional_usd"])
        click.echo(f"\n{billed} is billed. The other {notional} is notional, since subscriptions cover it.")
    if overall["estimated_runs"]:
        click.echo(f"\n~ The cost of {plural(overall['estimated_runs'], 'run')} is partly an estimate.")
    return None


def _steps_row(tail: dict[str, Any]) -> list[str]:
    rates = [percent(tail[rate]) for rate in ("loop_rate", "ceiling_rate", "escalation_rate")]
    return [tail["task"], count(tail["runs"]), *(count(tail["steps"][point]) for point in POINTS), *rates]


def _cost_row(tail: dict[str, Any]) -> list[str]:
    cost = tail["cost_usd"]
    variance = "-" if cost["variance"] is None else f"{cost['variance']:.3g}"
    amounts = (marked_money(cost[figure], tail["estimated_runs"]) for figure in ["total", "mean", *POINTS])
    return [tail["task"], *amounts, variance]
