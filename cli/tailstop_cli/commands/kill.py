import click

from tailstop.client import run_path
from tailstop_cli.deciding import ask_ledger, decision_options, post_if_running
from tailstop_cli.main import config_option
from tailstop_cli.terminal import printable


@click.command()
@click.argument("run_id", metavar="ID")
@decision_options
@config_option
def command(run_id: str, by: str, reason: str) -> None:
    """Kill a run: its next call is refused, until someone resumes it."""
    reason = reason or "killed by hand"
    if run := post_if_running(run_path(run_id, "kill"), {"by": by, "reason": reason}):
        enforced = run["kill"]["enforced"]
    else:
        from tailstop.ledger import Kill

        enforced = ask_ledger(Kill(run_id, reason=reason, by=by)).enforced
    unguarded = f"Kill requested for {run_id}. No guard stands in its path, so only the webhook can stop it."
    click.echo(printable(f"Killed {run_id}." if enforced else unguarded))
