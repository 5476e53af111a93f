"""`tailstop show`: one run as a transcript, or beside another."""

import shutil
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from tailstop.client import Client, run_path
from tailstop.core.format import cost_of, duration, marked_money, plural, status_of
from tailstop.core.runs import RunSummary
from tailstop.core.transcript import CAPTURE_ADVICE, Comparison, Row, Text, Transcript
from tailstop.errors import TailstopError
from tailstop_cli.options import json_option
from tailstop_cli.terminal import print_json, print_table, printable

LAST_PAGE = 10**9
LINE_CHARS = 160  # when the output is no terminal
INDENT = " " * 7


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--step", type=click.IntRange(1), help="Show this step with its text whole.")
@click.option("--search", default="", help="Show the steps that hold this text.")
@click.option("--versus", metavar="ID|usual", help="Show it beside another run, or a usual run of its task.")
@click.option("--limit", default=40, type=click.IntRange(1, 1000), show_default=True, help="Rows to show.")
@click.option("--page", type=click.IntRange(1), help="Without it, the end of the run is shown.")
@click.option("--offset", type=click.IntRange(0), help="Start near the step of this span, counted from 0.")
@json_option
def show(
    *, run_id: str, step: int | None, search: str, versus: str | None, limit: int, page: int | None, offset: int | None,
    as_json: bool,
) -> None:  # fmt: skip
    """Show one run: its story, its figures and its transcript."""
    client = Client()
    found = client.get(run_path(run_id))
    run = msgspec.convert(found, RunSummary)
    if versus:
        return _compare(client, run, "" if versus == "usual" else versus, limit=limit, page=page, as_json=as_json)
    first_span = max(0, run.spans - limit) if offset is None else offset
    spans = client.get(run_path(run_id, "steps"), limit=limit, offset=first_span)["steps"] if as_json or offset else []
    if step:
        read = client.get(run_path(run_id, "transcript"), step=step, limit=1, fold=False)
        if step > read["steps"]:
            raise TailstopError(f'the run "{run_id}" has {plural(read["steps"], "step")}')
    elif offset is not None and not (page or search):
        at = max(spans[0]["step"], 1) if spans else LAST_PAGE if offset else 1
        read = client.get(run_path(run_id, "transcript"), limit=limit, near=at)
    else:
        read = client.get(
            run_path(run_id, "transcript"), limit=limit, page=page or (1 if search else LAST_PAGE), search=search
        )
    if as_json:
        return print_json({**found, "trajectory": spans, "transcript": read})
    lines = [*_summary(run), *_transcript(msgspec.convert(read, Transcript), whole=bool(step), searched=bool(search))]
    return click.echo("\n".join(map(printable, lines)))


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


def _transcript(read: Transcript, *, whole: bool, searched: bool) -> Iterator[str]:
    several = len(read.agents) > 1
    yield ""
    if several and not whole:
        for agent in read.agents:
            yield f"{'  ' * agent.level}{'→ ' * agent.handoff}{agent.name}  ({', '.join(agent.figures)})"
        yield ""
    turns = {turn.number: turn for turn in read.turns} if read.turn_count > 1 else {}
    for row in read.rows:
        if turn := turns.pop(row.turn, None):
            yield f"── Turn {turn.number} of {read.turn_count}: {', '.join(turn.figures)}"
        yield from _row(row, read.agents[row.agent].name if several else "", whole)
    if searched and not read.rows:
        yield "No step matches."
    if read.pages > 1 and not whole:
        yield f"Page {read.page:,}{'' if searched else f' of {read.pages:,}'}; see others with --page."
    if read.rows and not read.has_text:
        yield CAPTURE_ADVICE


def _row(row: Row, agent: str, whole: bool) -> Iterator[str]:
    def said(label: str, content: Text) -> list[str]:
        if not content.text.strip():
            return []
        if whole:
            return [INDENT + label, *(f"{INDENT}    {line.expandtabs(4)}" for line in content.text.splitlines())]
        return [_fitted(f"{INDENT}{label} {' '.join(content.text.split())}")]

    folded = f"{row.steps:,} steps that only repeat" if row.steps > 1 else ""
    yield f"{row.label:>5}  " + " · ".join(filter(None, [agent, row.model, *row.figures, row.cost, folded]))
    for message in row.messages:
        yield from said(f"{message.role}:", message.content)
    yield from said("failed:", Text(row.error))
    yield from said("assistant:", row.reply)
    for call in row.calls:
        figures = f"  ({', '.join(call.figures)})" if call.figures else ""
        start = f"{INDENT}{'∥ ' * row.parallel}{call.tool} {'' if whole else call.subject}".rstrip()
        yield _fitted(start, len(figures)) + figures
        if whole:
            yield from said("  arguments:", call.arguments)
        yield from said("  result:" if whole else "  →", call.result)
    if row.more_calls:
        yield f"{INDENT}and {row.more_calls:,} more calls"
    if row.notes:
        yield f"{INDENT}[{'; '.join(note.text for note in row.notes)}]"


def _fitted(line: str, reserved: int = 0) -> str:
    width = max(shutil.get_terminal_size((LINE_CHARS, 0)).columns - reserved, 40)
    return line if len(line) <= width else line[: width - 1] + "…"


def _compare(client: Client, run: RunSummary, versus: str, *, as_json: bool, **query: Any) -> None:
    if not (found := client.get(run_path(run.id, "comparison"), versus=versus, **query)):
        raise TailstopError(f'no other run of the task "{run.task}" has finished well; give --versus an id')
    if as_json:
        return print_json(found)
    compared = msgspec.convert(found, Comparison)
    click.echo(printable(compared.summary) + "\n")
    rows = ([*_side(pair.left), pair.sign, *_side(pair.right)] for pair in compared.pairs)
    print_table([">step", "this run", ">cost", "", ">step", "other run", ">cost"], rows)
    other = compared.other
    click.echo(printable(f"The other run is {other.id}: {plural(other.steps, 'step')}, {cost_of(other)}."))
    if compared.pages > 1:
        click.echo(f"Page {compared.page:,} of {compared.pages:,}; see others with --page.")
    return None


def _side(row: Row | None) -> list[str]:
    if row is None:
        return ["", "", ""]
    calls = [f"{call.tool} {call.subject[:40]}".rstrip() + " (failed)" * call.failed for call in row.calls]
    return [row.label, "; ".join(calls) or "(no tool)", row.cost]
