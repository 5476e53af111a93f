"""Commands that check, backtest and suggest rules."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from tailstop.client import ApiError, Client, CollectorDown
from tailstop.config.file import ConfigFile
from tailstop.core.config import needed_labels
from tailstop.core.format import count, marked_money, money, percent, plural
from tailstop_cli.options import config_option, json_option, selection_options
from tailstop_cli.terminal import print_json, print_table, printable, working

file_argument = click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))


@click.group()
def rules() -> None:
    """Check rules, try them on stored runs, or learn them from stored runs."""


@rules.command()
@file_argument
@config_option
def check(file: str | None) -> None:
    """Report every fault in the configuration, with its file and line, and labels that runs do not carry."""
    found = ConfigFile(file)
    config = found.current()
    if not found.path.exists():
        click.echo("There is no tailstop.yaml, so only the built-in rules and budget apply.")
        return
    click.echo(f"{found.path} is valid: {plural(len(config.rules), 'rule')}, {plural(len(config.budgets), 'budget')}.")
    draft = {"text": found.read()[0]}
    with suppress(CollectorDown, ApiError):  # the file is valid whether or not a collector knows its history
        if any(rule.statistics and not rule.over for rule in config.rules):
            for name, why in Client().post("rules/status", draft)["silent"].items():
                click.echo(printable(f"{name} is {why}."))
    if any(map(needed_labels, config.rules)) or any(map(needed_labels, config.budgets)):
        try:
            for missing in Client().post("rules/missing-labels", draft)["missing"]:
                click.echo(printable(f"Warning: {missing['message']}"))
        except (CollectorDown, ApiError) as error:
            click.echo(printable(f"Its labels were not compared with those of real runs: {error}"), err=True)


@rules.command()
@file_argument
@config_option
@click.option("--name", metavar="NAME", help="List the runs that this rule or budget trips on.")
@click.option("--limit", default=20, type=click.IntRange(0, 100_000), show_default=True, help="Runs to list.")
@selection_options
@json_option
def backtest(file: str | None, name: str | None, limit: int, as_json: bool, **query: Any) -> None:
    """Show what the rules and budgets would have done to the stored runs."""
    with working("Replaying the stored runs"):
        report = Client().post("rules/backtest", {"text": _text(file), "name": name, "limit": limit}, **query)
    if as_json:
        return print_json(report)
    if not report["runs"]:
        return click.echo("No run matches.")
    click.echo("\n".join(_summary(report)) + "\n")
    print_table(
        ["name", "action", ">runs", ">successful", ">saved", ">only by this"], map(_entry_row, report["entries"])
    )
    for entry in report["entries"]:
        if entry["note"]:
            click.echo(printable(f"{entry['name']} is {entry['note']}."))
    if report["what_ifs"]:
        click.echo()
        print_table(["what if", ">runs", ">they cost", ">would cost", ">saved"], map(_what_if_row, report["what_ifs"]))
        click.echo(report["what_if_note"])
    if report["hits"]:
        click.echo()
        print_table(["run", "task", "rule", ">at step", "outcome", ">spent after"], map(_hit_row, report["hits"]))
    if unlisted := report["hits_total"] - len(report["hits"]):
        click.echo(f"{plural(unlisted, 'more run')}; raise --limit to see them.")
    return None


def _share(context: click.Context, option: click.Parameter, text: str) -> float:
    with suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share <= 0.5:
            return share
    raise click.BadParameter("give a share from 0% to 50%, such as 1% or 0.01")


@rules.command()
@file_argument
@config_option
@click.option(
    "--false-kills", default="1%", callback=_share, show_default=True, help="Successful runs that may be killed."
)
@selection_options
@json_option
def suggest(file: str | None, false_kills: float, as_json: bool, **query: Any) -> None:
    """Print the configuration with ceilings and thresholds learnt for each task.

    How they did on held-out runs goes to stderr. Redirect the output to a new file, not to the one being read.
    """
    with working("Learning from the stored runs"):
        suggestion = Client().post("rules/suggest", {"text": _text(file), "false_kills": false_kills}, **query)
    if as_json:
        return print_json(suggestion)
    click.echo(suggestion["text"], nl=False)
    for advice in suggestion["tasks"]:
        click.echo(printable(f"{advice['task']}: {_in_words(advice['score'])}"), err=True)
    click.echo(f"\nCross-validated on {_in_words(suggestion['overall'])}", err=True)
    for note in suggestion["notes"]:
        click.echo(printable(note), err=True)
    return None


def _text(file: str | None) -> str | None:
    """None leaves it to the collector's own file."""
    found = ConfigFile(file)
    return found.read()[0] if found.path.exists() else None


def _summary(report: dict[str, Any]) -> Iterator[str]:
    killed, successes = report["killed"], report["successes"]
    replayed = f"{plural(report['runs'], 'run')} of {plural(report['steps'], 'step')}"
    yield f"Replayed {replayed}, which cost {marked_money(report['cost_usd'], report['estimated_runs'])}."
    yield f"Runs killed: {count(killed['runs'])}"
    share = percent(killed["successes"] / max(1, successes))
    yield f"Successful runs killed: {count(killed['successes'])} of {count(successes)} ({share})"
    saved = marked_money(killed["saved_usd"], report["estimated_runs"])
    yield f"Saved on the other runs: {saved} and {plural(killed['saved_tokens'], 'token')}"
    yield f"Finished runs with no outcome, counted as successful: {count(report['assumed_successes'])}"


def _entry_row(entry: dict[str, Any]) -> list[str | None]:
    alone, kills = entry["alone"], entry["action"] == "kill"
    figures = [
        count(alone["runs"]),
        count(alone["successes"]),
        money(alone["saved_usd"]) if kills else None,
        count(entry["added"]["runs"]) if kills else None,
    ]
    action = entry["action"] + (" (shadow)" if entry["shadow"] else "")
    return [entry["name"], action, *(figures if entry["replayed"] else [None] * len(figures))]


def _what_if_row(what_if: dict[str, Any]) -> list[str]:
    cost, saved = what_if["cost_usd"], what_if["saved_usd"]
    new_cost = marked_money(max(cost - saved, 0), what_if["estimated"])
    return [what_if["setting"], count(what_if["runs"]), money(cost), new_cost, "-" * (saved < 0) + money(abs(saved))]


def _hit_row(hit: dict[str, Any]) -> list[str | None]:
    outcome = hit["outcome"] or ("finished" if hit["success"] else None)
    return [hit["id"], hit["task"], hit["rule"], f"{hit['step']} of {hit['steps']}", outcome, money(hit["after_usd"])]


def _in_words(score: dict[str, Any]) -> str:
    killed = f"{count(score['false_kills'])} of {count(score['successes'])} successful runs killed"
    saved = f"{percent(score['saved_share'])} of failed runs' spend saved ({money(score['saved_usd'])})"
    now = f"now {count(score['false_kills_now'])} and {percent(score['saved_share_now'])}"
    return f"{plural(score['runs'], 'run')}: {killed} ({percent(score['false_kill_rate'])}), {saved}; {now}."
