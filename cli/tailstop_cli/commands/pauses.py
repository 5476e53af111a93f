"""Commands that pause runs and let them go on. They work with no collector running."""

import getpass
import re
from datetime import UTC, datetime, time, timedelta
from typing import Any
from urllib.parse import quote

import click
import msgspec

from tailstop.core.pauses import Pause, PauseRequest
from tailstop_cli.connect import ask_collector_or_ledger
from tailstop_cli.options import config_option, decision_options, json_option
from tailstop_cli.terminal import print_json, print_table, printable


def _labels(ctx: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in given:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise click.BadParameter(f'"{printable(text)}" needs the form name=value')
        if labels.setdefault(name, value) != value:
            raise click.BadParameter(f'no run has two values of "{printable(name)}"; make a pause for each')
    return labels


def _until(ctx: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """A time of day is the next one by this machine's clock."""
    if not text or not re.fullmatch(r"\d{1,2}:\d\d", text):
        return text
    try:
        end = datetime.combine(datetime.now().date(), time.fromisoformat(text.zfill(5)))
    except ValueError:
        raise click.BadParameter(f'"{text}" is not a time of day') from None
    return (end if end > datetime.now() else end + timedelta(days=1)).astimezone().isoformat()


@click.command()
@click.option("--task", metavar="PATTERN")
@click.option("--label", "labels", multiple=True, metavar="NAME=VALUE", callback=_labels)
@click.option("--session")
@click.option("--all", is_flag=True, help="Every run.")
@click.option("--for", metavar="LENGTH", help="Such as 30m or 8h.")
@click.option("--until", metavar="TIME", callback=_until, help="A local time of day such as 08:00, or an ISO time.")
@decision_options
@json_option
@config_option
def pause(as_json: bool, **body: Any) -> None:
    """Refuse the calls of the matching runs, and kill none. Prints the pause's id."""
    try:
        asked = msgspec.convert(body, PauseRequest).pause(datetime.now(UTC))
    except ValueError as error:
        raise click.UsageError(printable(error)) from None
    made: Pause = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.post("pauses", body), Pause), lambda ledger: ledger.StartPause(asked)
    )
    click.echo(printable(f"Paused {made.subject} {made.end_in_words}."), err=True)
    return print_json(msgspec.to_builtins(made)) if as_json else click.echo(made.id)


@click.command()
@click.argument("pause_id", metavar="ID")
@click.option("--by", default=getpass.getuser, help="Who decided.  [default: your user name]")
@json_option
@config_option
def unpause(pause_id: str, by: str, as_json: bool) -> None:
    """End a pause."""
    ended: Pause = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.post(f"pauses/{quote(pause_id, safe='')}/end", {"by": by}), Pause),
        lambda ledger: ledger.EndPause(pause_id, by),
    )
    if as_json:
        return print_json(msgspec.to_builtins(ended))
    return click.echo(printable(f"The pause of {ended.subject} has ended."))


@click.command()
@click.option("--all", "ended", is_flag=True, help="Also those that ended in the last 14 days.")
@json_option
@config_option
def pauses(ended: bool, as_json: bool) -> None:
    """List the pauses in force."""
    found: list[Pause] = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.get("pauses", ended=ended)["pauses"], list[Pause]),
        lambda ledger: ledger.Pauses(ended),
    )
    if as_json:
        return print_json({"pauses": msgspec.to_builtins(found)})
    if not found:
        return click.echo("Nothing is paused.")
    rows = ([one.id, one.subject, "ended" if one.ended_at else one.end_in_words, one.by, one.reason] for one in found)
    return print_table(["id", "what", "how long", "by", "reason"], rows)
