from typing import Any

import click

from tailstop.client import run_path
from tailstop.core.format import plural
from tailstop_cli.deciding import ask_ledger, ceiling_options, decision_options, post_if_running
from tailstop_cli.main import config_option
from tailstop_cli.terminal import printable


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--rule", metavar="NAME", help="Resume every run that this rule killed, in place of one run.")
@ceiling_options
@click.option("--max-tool-calls", type=click.IntRange(0, 10**15), metavar="N")
@decision_options
@config_option
def command(run_id: str | None, rule: str | None, by: str, reason: str, **ceilings: Any) -> None:
    """Lift a kill. A ceiling that was spent must be raised."""
    from tailstop.ledger import Ceilings, Resume, ResumeRule

    if run_id and not rule:
        if not post_if_running(run_path(run_id, "resume"), {"by": by, "reason": reason, **ceilings}):
            ask_ledger(Resume(run_id, by=by, reason=reason, ceilings=Ceilings(**ceilings)))
        click.echo(printable(f"Resumed {run_id}."))
    elif rule and not run_id and all(value is None for value in ceilings.values()):
        answer = post_if_running("resume", {"rule": rule, "by": by, "reason": reason})
        resumed = answer["resumed"] if answer else ask_ledger(ResumeRule(rule, by=by, reason=reason))
        click.echo(f"Resumed {plural(len(resumed), 'run')}.")
    else:
        raise click.UsageError("give a run's id, or --rule alone")
