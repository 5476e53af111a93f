"""Commands that list problems, and mute and resolve them. They work with no collector running."""

from collections.abc import Callable
from typing import Any, get_args
from urllib.parse import quote

import click
import msgspec

from tailstop.client import Client, CollectorDown
from tailstop.core.format import marked_money, plural
from tailstop.core.problems import Problem, ProblemChange, ProblemStatus
from tailstop.errors import TailstopError
from tailstop.home import remote_url
from tailstop_cli.options import decision_options, json_option, selection_options
from tailstop_cli.terminal import print_json, printable


@click.group(invoke_without_command=True)
@selection_options
@click.option("--state", type=click.Choice(get_args(ProblemStatus)), help="Only the problems that are so.")
@click.option("--limit", type=click.IntRange(0, 500), default=20, show_default=True)
@json_option
@click.pass_context
def problems(ctx: click.Context, /, as_json: bool, state: ProblemStatus | None, limit: int, **query: Any) -> None:
    """List the kills, loops and failures of the matching runs, grouped by their cause."""
    if ctx.invoked_subcommand:
        return
    found = _ask(
        lambda client: client.get("problems", state=state, limit=limit, **query),
        lambda offline: offline.list_problems(query, state, limit),
    )
    if as_json:
        print_json(found)
        return
    listed = msgspec.convert(found["problems"], list[Problem])
    click.echo("\n\n".join(map(_described, listed)) or "No run that matches has a problem.")
    if found["total"] > len(listed):
        click.echo(f"\n{found['total'] - len(listed):,} more are left out; see --limit.")


def _described(problem: Problem) -> str:
    status = "recurred" if problem.recurred else problem.status
    seen = f"first {problem.first_seen:%Y-%m-%d %H:%M}, last {problem.last_seen:%Y-%m-%d %H:%M} UTC"
    lines = [
        f"{problem.id}  {status}  {problem.task}: {problem.title}",
        f"  {plural(problem.runs, 'run')}, {marked_money(problem.usd, problem.estimated_runs)}; {seen}",
        *(f"  {line}" for line in (problem.error or "").splitlines()[:4]),
    ]
    if problem.labels:
        lines.append("  " + ", ".join(f"{one.name}={one.value} ({one.runs:,})" for one in problem.labels))
    return "\n".join(map(printable, [*lines, f"  latest run: {problem.example_run}"]))


@problems.command()
@click.argument("problem_id", metavar="ID")
@click.option("--for", "length", metavar="LENGTH", help="Such as 8h. Without it, until the problem is reopened.")
@decision_options
@json_option
def mute(problem_id: str, as_json: bool, **change: Any) -> None:
    """Stop Slack messages and alerts about a problem."""
    _change(problem_id, ProblemChange(status="muted", **change), as_json)


@problems.command()
@click.argument("problem_id", metavar="ID")
@decision_options
@json_option
def resolve(problem_id: str, as_json: bool, **change: Any) -> None:
    """Mark a problem as mended. It opens again if it recurs."""
    _change(problem_id, ProblemChange(status="resolved", **change), as_json)


@problems.command()
@click.argument("problem_id", metavar="ID")
@decision_options
@json_option
def reopen(problem_id: str, as_json: bool, **change: Any) -> None:
    """Undo `mute` or `resolve`."""
    _change(problem_id, ProblemChange(status="open", **change), as_json)


def _change(problem_id: str, change: ProblemChange, as_json: bool) -> None:
    changed = _ask(
        lambda client: client.post(f"problems/{quote(problem_id, safe='')}", change),
        lambda offline: offline.change_problem(problem_id, change),
    )
    print_json(changed) if as_json else click.echo(_described(msgspec.convert(changed, Problem)))


def _ask(request: Callable[[Client], Any], in_the_home: Callable[[Any], Any]) -> Any:
    """`in_the_home` is handed `tailstop_collector.offline`."""
    try:
        return request(Client())
    except CollectorDown:
        if remote_url():
            raise
    try:
        from tailstop_collector import offline
    except ImportError as error:
        raise TailstopError("with no collector running, this needs Tailstop's `server` extra") from error
    return msgspec.to_builtins(in_the_home(offline))
