"""Commands that import budgets and show their use."""

from typing import BinaryIO

import click

from tailstop_cli.connect import read_ledger
from tailstop_cli.options import config_option, json_option
from tailstop_cli.terminal import print_json, print_table


@click.group("budgets")
def budgets() -> None:
    """Import a budget sheet, or see how much of each shared budget is used."""


@budgets.command("import")
@click.argument("sheet", type=click.File("rb"))
@click.option("--write", is_flag=True, help="Merge the budgets into the configuration file.")
@config_option
def import_sheet(sheet: BinaryIO, write: bool) -> None:
    """Print the budgets in a CSV sheet as configuration.

    The columns are Deliverable_ID, Expected_LLM_Calls, Max_Tokens_Per_Call, Cost_Ceiling_USD and Hard_Stop_Flag.
    """
    from tailstop.config import budget_sheet
    from tailstop.config.file import ConfigFile, merged
    from tailstop.core.format import plural

    budgets = budget_sheet.parse(sheet.read(budget_sheet.MOST_BYTES + 1), getattr(sheet, "name", "the sheet"))
    if not write:
        click.echo(merged("", "budgets", list(budgets)), nl=False)
        return
    file = ConfigFile()
    text, version = file.read()
    file.save(merged(text, "budgets", list(budgets)), version)
    click.echo(f"Wrote {plural(len(budgets), 'budget')} to {file.path}", err=True)


@budgets.command("use")
@json_option
@config_option
def use(as_json: bool) -> None:
    """Show what has been spent of the budgets that runs share."""
    import msgspec

    from tailstop.core.format import count, money, percent
    from tailstop.ledger import AccountUse, BudgetUse

    uses = read_ledger(BudgetUse(), "budgets", list[AccountUse])
    if as_json:
        print_json({"budgets": msgspec.to_builtins(uses)})
    elif not uses:
        click.echo("Nothing has been spent from a shared budget in its present window.")
    else:
        rows = [
            [
                one.budget,
                f"{one.per} {one.value}".strip(),
                percent(one.used),
                money(one.cost_usd),
                money(one.ceilings.max_usd),
                count(one.tokens),
                count(one.steps),
                one.resets_at and f"{one.resets_at.astimezone():%Y-%m-%d %H:%M}",
            ]
            for one in uses
        ]
        print_table(["budget", "for", ">used", ">cost", ">ceiling", ">tokens", ">steps", "renews"], rows)
