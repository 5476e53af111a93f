import click

from tailstop.errors import TailstopError
from tailstop_cli.main import config_option


@click.command()
@config_option
def command() -> None:
    """Copy this machine's runs, budgets and kills to the fleet at TAILSTOP_STORE and TAILSTOP_LEDGER.

    Stop this machine's collector first. Nothing is removed here, and it is safe to run again.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    from tailstop_cli.stack import require_server_extra

    require_server_extra()
    try:
        from tailstop_collector.moving import move
    except ImportError as error:
        raise TailstopError("moving needs Tailstop's `fleet` extra: pip install '.[fleet]'") from error

    console, tasks = Console(stderr=True), dict[str, TaskID]()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        for step in move():
            if step.what not in tasks:
                tasks[step.what] = bars.add_task(step.what, total=step.total)
            bars.update(tasks[step.what], completed=step.done)
    for task in bars.tasks:
        click.echo(f"{task.description:18}{task.completed:>13,}")
    click.echo("The fleet has all of these." if tasks else "There was nothing to move.")
