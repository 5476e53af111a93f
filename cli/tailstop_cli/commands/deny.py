import click

from tailstop_cli.approving import decide
from tailstop_cli.deciding import decision_options
from tailstop_cli.main import config_option


@click.command()
@click.argument("approval_or_run", metavar="ID")
@decision_options
@config_option
def command(approval_or_run: str, by: str, reason: str) -> None:
    """Refuse a waiting tool call. The model is told the reason. ID is the approval's, or its run's."""
    decide(approval_or_run, False, by, reason)
