"""The commands that say where the money went, and why that changed."""

from typing import Any

import click

from tailstop.client import Client, run_path
from tailstop.core.format import marked_money, money, percent, plural, short, signed_money
from tailstop_cli.options import json_option, selection_options
from tailstop_cli.terminal import print_json, print_table, printable


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@selection_options
@json_option
def spend(run_id: str | None, as_json: bool, **query: Any) -> None:
    """Show where the money went and what was wasted, in the matching runs or in one."""
    if run_id and any(query.values()):
        raise click.UsageError("give a run's id or filters, not both")
    found = Client().get(run_path(run_id, "spend")) if run_id else Client().get("spend", **query)
    if as_json:
        return print_json(found)
    if not found["runs"]:
        return click.echo("No run matches.")
    total, rate = found["cost_usd"], found["cache_rate"]
    cached = "not known" if rate is None else percent(rate)
    cost = marked_money(total, found["estimated_runs"])
    click.echo(f"{cost} in {plural(found['runs'], 'run')}. Input read from the cache: {cached}.\n")
    print_table(["part", "tool", ">cost", ">share", ">tokens"], (_part_row(part, total) for part in found["parts"]))
    if found["waste"]:
        click.echo("\nWasted (the kinds can overlap):")
    for waste in found["waste"]:
        where = f"{plural(waste['runs'], 'run')}, most in {waste['task']}"
        lines = [f"{money(waste['usd'])}  {waste['kind']}  ({where})", f"  {waste['advice']}"]
        lines += [f"    {line}" for line in (waste["yaml"] or "").splitlines()]
        click.echo("\n".join(map(printable, lines)))
    return click.echo("\n" + "\n".join(found["not_known"])) if found["not_known"] else None


def _part_row(part: dict[str, Any], total: float) -> list[str]:
    tool = part["tool"] or ("(not known)" if part["kind"] == "tool_results" else "")
    share = percent(part["usd"] / total if total else None)
    return [part["kind"], tool, money(part["usd"]), share, short(part["tokens"] or None)]


@click.command()
@selection_options
@click.option("--versus", metavar="NAME=VALUE", help="Compare with the runs that have this label.")
@json_option
def explain(as_json: bool, **query: Any) -> None:
    """Show why the spend changed since the equally long period before.

    Without --since or --versus, the period is the last 7 days.
    """
    found = Client().get("explain", **query)
    if as_json:
        return print_json(found)
    if not found["before_runs"] + found["after_runs"]:
        return click.echo("No run matches.")
    before, after = (
        f"{marked_money(found[f'{side}_usd'], found['estimated_runs'])} in {plural(found[f'{side}_runs'], 'run')}"
        for side in ("before", "after")
    )
    change = signed_money(found["after_usd"] - found["before_usd"])
    click.echo(printable(f"{change}: {after}, against {before} in {query['versus'] or 'the period before'}.") + "\n")
    for cause in found["causes"]:
        click.echo(printable(f"{signed_money(cause['usd']):>11}  {cause['kind']:<12}  {cause['story']}"))
    rest = "Chance, and changes too slight to name." if found["causes"] else "No cause stands out from chance."
    click.echo(f"{signed_money(found['other_usd']):>11}  {'other':<12}  {rest}")
    return click.echo("\n" + "\n".join(found["not_known"])) if found["not_known"] else None
