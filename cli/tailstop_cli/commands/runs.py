"""Commands that show stored runs."""

from typing import Any

import click
import msgspec

from tailstop.client import Client, run_path
from tailstop.core.format import cost_of, count, duration, marked_money, percent, plural, status_of
from tailstop.core.runs import RunSummary, TrajectoryEntry
from tailstop_cli.options import json_option, selection_options
from tailstop_cli.terminal import print_json, print_table, printable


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


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--limit", default=40, show_default=True, help="Spans of the trajectory to show.")
@click.option("--offset", type=int, help="The first span to show. Without it, the last ones are shown.")
@json_option
def show(run_id: str, limit: int, offset: int | None, as_json: bool) -> None:
    """Show one run: its story, its figures and its trajectory."""
    client = Client()
    found = client.get(run_path(run_id))
    offset = max(0, found["spans"] - limit) if offset is None else offset
    trajectory = client.get(run_path(run_id, "steps"), limit=limit, offset=offset)["steps"]
    if as_json:
        return print_json({**found, "trajectory": trajectory})
    run, entries = msgspec.convert(found, RunSummary), msgspec.convert(trajectory, list[TrajectoryEntry])
    click.echo("\n".join(map(printable, _summary(run))) + "\n")
    print_table([">step", "agent", "what", ">in", ">out", ">cost", ">time", "notes"], map(_span_row, entries))
    if len(entries) < run.spans:
        click.echo(f"Spans {offset + 1:,} to {offset + len(entries):,} of {run.spans:,}; see others with --offset.")
    return None


def _summary(run: RunSummary) -> list[str]:
    figures = [plural(run.steps, "step"), plural(run.tool_calls, "tool call"), cost_of(run), duration(run.seconds)]
    lines = [f"{run.id}  {run.task}  {status_of(run)}  {run.outcome or ''}".rstrip(), run.story, ", ".join(figures)]
    if run.kill:
        lines.append(f"Killed by {run.kill.rule} at step {run.kill.step}: {run.kill.reason}")
    if run.steps_after_kill:
        after = marked_money(run.cost_usd_after_kill, run.cost_estimated)
        lines.append(f"It went on for {plural(run.steps_after_kill, 'step')} and {after}.")
    for flag in run.flags:
        lines.append(f"{flag.rule} ({'shadow ' * flag.shadow}{flag.action}) at step {flag.step}: {flag.reason}")
    return list(filter(None, lines))


def _span_row(entry: TrajectoryEntry) -> list[object]:
    is_step = entry.kind == "step" and entry.counted
    tokens = [count(entry.input_tokens), count(entry.output_tokens)] if is_step else ["", ""]
    cost = marked_money(entry.cost_usd, entry.cost_estimated) if entry.cost_usd and entry.counted else ""
    what = entry.model if entry.kind == "step" else f"  {entry.tool}" if entry.kind == "tool" else entry.name
    notes = ["failed"] if entry.failed else []
    if entry.kind in ("step", "tool") and not entry.counted:
        notes.append("copy")
    step = entry.step if is_step else ""
    return [step, entry.agent, what, *tokens, cost, duration(entry.seconds), "; ".join(notes + entry.actions)]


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
