import click
import msgspec

from tailstop.client import Client, run_path
from tailstop.core.format import cost_of, count, duration, money, plural, status_of
from tailstop.core.runs import Entry, Run
from tailstop_cli.terminal import json_option, print_json, print_table, printable


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--limit", default=40, show_default=True, help="Spans of the trajectory to show.")
@click.option("--offset", type=int, help="The first span to show. Without it, the last ones are shown.")
@json_option
def command(run_id: str, limit: int, offset: int | None, as_json: bool) -> None:
    """Show one run: its story, its figures and its trajectory."""
    client = Client()
    found = client.get(run_path(run_id))
    offset = max(0, found["spans"] - limit) if offset is None else offset
    trajectory = client.get(run_path(run_id, "steps"), limit=limit, offset=offset)["steps"]
    if as_json:
        return print_json({**found, "trajectory": trajectory})
    run, entries = msgspec.convert(found, Run), msgspec.convert(trajectory, list[Entry])
    click.echo("\n".join(map(printable, _summary(run))) + "\n")
    print_table([">step", "agent", "what", ">in", ">out", ">cost", ">time", "notes"], map(_row, entries))
    if len(entries) < run.spans:
        click.echo(f"Spans {offset + 1:,} to {offset + len(entries):,} of {run.spans:,}; see others with --offset.")
    return None


def _summary(run: Run) -> list[str]:
    figures = [plural(run.steps, "step"), plural(run.tool_calls, "tool call"), cost_of(run), duration(run.seconds)]
    lines = [f"{run.id}  {run.task}  {status_of(run)}  {run.outcome or ''}".rstrip(), run.story, ", ".join(figures)]
    if run.kill:
        lines.append(f"Killed by {run.kill.rule} at step {run.kill.step}: {run.kill.reason}")
    if run.steps_after_kill:
        lines.append(f"It went on for {plural(run.steps_after_kill, 'step')} and {money(run.cost_usd_after_kill)}.")
    for flag in run.flags:
        lines.append(f"{flag.rule} ({'shadow ' * flag.shadow}{flag.action}) at step {flag.step}: {flag.reason}")
    return list(filter(None, lines))


def _row(entry: Entry) -> list[object]:
    is_step = entry.kind == "step" and entry.counted
    tokens = [count(entry.input_tokens), count(entry.output_tokens)] if is_step else ["", ""]
    cost = "~" * entry.cost_estimated + money(entry.cost_usd) if entry.cost_usd and entry.counted else ""
    what = entry.model if entry.kind == "step" else f"  {entry.tool}" if entry.kind == "tool" else entry.name
    notes = ["failed"] * entry.failed + ["copy"] * (not entry.counted and entry.kind in ("step", "tool"))
    step = entry.step if is_step else ""
    return [step, entry.agent, what, *tokens, cost, duration(entry.seconds), "; ".join(notes + entry.actions)]
