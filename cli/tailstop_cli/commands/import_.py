from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tailstop.core.format import plural
from tailstop_cli.main import config_option

if TYPE_CHECKING:
    from tailstop_collector.otlp.importing import Take

MAX_FAULTS_SHOWN = 10  # for each file


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@config_option
def command(files: tuple[Path, ...]) -> None:
    """Load OTLP FILES: protobuf, JSON or JSON lines, plain or gzipped.

    Imported runs are judged and flagged, but kill nothing, fire no webhook and count against no budget.
    Spans that are already stored are skipped. This works with or without a running collector.
    """
    from rich.console import Console
    from rich.progress import Progress

    from tailstop_cli.stack import require_server_extra

    require_server_extra()
    from tailstop_collector.otlp.importing import destination

    taken: Counter[str] = Counter()
    console, faulty = Console(stderr=True), 0
    with destination() as take, Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Importing", total=sum(file.stat().st_size for file in files))
        for file in files:
            show = partial(_show, partial(bar.update, task), bar.tasks[0].completed, file.stat().st_size)
            faults = list(_import(file, take, taken, show))
            show(1)
            faulty += bool(faults)
            if (more := len(faults) - MAX_FAULTS_SHOWN) > 0:
                faults[MAX_FAULTS_SHOWN:] = [f"and {plural(more, 'more fault')}"]
            for fault in faults:
                console.print(f"{file}: {fault}", markup=False, highlight=False, emoji=False, soft_wrap=True)
    logs = f" and {plural(taken['logs'], 'log record')}" if taken["logs"] else ""
    click.echo(f"Imported {plural(taken['traces'], 'span')}{logs}.")
    if faulty:
        raise click.ClickException(f"{plural(faulty, 'file')} could not be imported in full")


def _show(update: Callable[..., None], before: float, size: int, share: float) -> None:
    update(completed=before + share * size)


def _import(file: Path, take: "Take", taken: Counter[str], show: Callable[[float], None]) -> Iterator[str]:
    """Gives the faults."""
    from tailstop_collector.otlp.files import Fault, pieces

    empty = True
    for piece in pieces(file):
        empty = False
        if isinstance(piece, Fault):
            yield piece.cause
            continue
        rejected, cause = take(piece)
        taken[piece.signal] += piece.items - rejected
        show(piece.done)
        if rejected:
            yield f"{rejected:,} of {piece.items:,} rejected: {cause}"
    if empty:
        yield "it holds no OTLP spans or log records"
