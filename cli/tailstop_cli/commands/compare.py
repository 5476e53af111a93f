"""The release gate."""

import re
import sys
from typing import Any

import click
import msgspec

from tailstop.client import Client, CollectorDown
from tailstop.core.format import money, percent, plural, short
from tailstop.errors import TailstopError
from tailstop.home import remote_url
from tailstop_cli.options import json_option, selection_options
from tailstop_cli.terminal import print_json, print_table, printable

WORSE_EXIT_STATUS = 3


def _share(ctx: click.Context, option: click.Parameter, text: str) -> float:
    if not (found := re.fullmatch(r"\s*(\d{1,4}(?:\.\d+)?|\.\d+)\s*(%?)\s*", text)):
        raise click.BadParameter(f'"{text}" is not a share such as 10%')
    if not found[2] and float(found[1]) >= 1:
        raise click.BadParameter(f'"{text}" could be read two ways; write it with a percent sign, as in {text}%')
    return float(found[1]) / (100 if found[2] else 1)


@click.command()
@click.argument("first", metavar="NAME=NEW")
@click.argument("second", metavar="NAME=OLD")
@click.option("--worse-by", default="10%", callback=_share, show_default=True, help="Less than this is no regression.")
@selection_options
@json_option
def compare(first: str, second: str, worse_by: float, as_json: bool, **query: Any) -> None:
    """Compare two sets of runs, and exit with 3 if the first is surely worse."""
    try:
        found = Client().get("compare", first=first, second=second, worse_by=worse_by, **query)
    except CollectorDown:
        if remote_url():
            raise
        found = _compare_in_the_home(first, second, worse_by, query)
    print_json(found) if as_json else _print(found)
    sys.exit(WORSE_EXIT_STATUS if found["worse"] else 0)


def _compare_in_the_home(first: str, second: str, worse_by: float, query: dict[str, Any]) -> Any:
    try:
        from tailstop_collector.analytics import compare
        from tailstop_collector.analytics.selection import Selection
        from tailstop_collector.offline import current_store
    except ImportError as error:
        raise TailstopError("with no collector running, this needs Tailstop's `server` extra") from error
    condition, labels = query.pop("where"), list(query.pop("label"))
    selection = Selection(condition=condition, label=labels or None, **query)
    with current_store() as store:
        return msgspec.to_builtins(compare.compare(store, selection, first, second, worse_by))


def _print(found: dict[str, Any]) -> None:
    sides = found["first"], found["second"]
    headings = [text for side in sides for text in (f">{printable(side['label'])}", "95% interval")]
    rows = [["runs", *(cell for side in sides for cell in (f"{side['runs']:,}", "")), ""]]
    for figure in found["figures"]:
        show = percent if figure["name"].endswith("rate") else money if "cost" in figure["name"] else short
        cells = [
            (show(one["value"]), f"{show(one['low'])} to {show(one['high'])}".replace("-", "?"))
            for one in (figure["first"], figure["second"])
        ]
        rows.append([figure["name"], *cells[0], *cells[1], "worse" * figure["worse"]])
    print_table(["", *headings, ""], rows)
    click.echo("\n" + printable(_verdict(found)))
    for side in sides:
        if side["running"]:
            click.echo(printable(f"{plural(side['running'], 'run')} of {side['label']} had not ended, and may grow."))
        if side["estimated_runs"]:
            runs = plural(side["estimated_runs"], "run")
            click.echo(printable(f"The cost of {runs} of {side['label']} is partly an estimate."))
    if found["different_tasks"]:
        click.echo("The two sides ran different mixes of tasks. Compare one at a time with --task.")


def _verdict(found: dict[str, Any]) -> str:
    first, second, share = found["first"]["label"], found["second"]["label"], percent(found["worse_by"])
    if found["too_few"]:
        return "Too few runs to tell: each side needs at least 10."
    if found["worse"]:
        names = ", ".join(figure["name"] for figure in found["figures"] if figure["worse"])
        return f"{first} is surely more than {share} worse than {second}, in {names}."
    return f"Nothing shows that {first} is more than {share} worse than {second}."
