import json
import sys
from pathlib import Path

import click

from tailstop.client import Client
from tailstop_cli.downloads import destination_type, format_of, format_option, save
from tailstop_cli.terminal import json_option, print_json, print_table

TABLE_ROWS = 1000


@click.command()
@click.argument("query")
@click.option("-o", "--output", type=destination_type, help="Write the answer to this file.")
@format_option
@json_option
def command(query: str, output: Path | None, format_: str | None, as_json: bool) -> None:
    """Ask a read-only SQL question about runs, run_models, run_tools or spans.

    With - as QUERY it is read from standard input.
    """
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    if output or format_:
        output = output or Path("-")
        body = json.dumps({"sql": query, "format": format_of(output, format_)}).encode()
        return save(Client().request("POST", "sql", body), output)
    answer = Client().post("sql", {"sql": query})
    columns, rows = answer["columns"], answer["rows"]
    if as_json:
        return print_json([dict(zip(columns, row, strict=True)) for row in rows])
    numeric = [bool(rows) and isinstance(rows[0][index], int | float) for index in range(len(columns))]
    print_table([">" * right + name for name, right in zip(columns, numeric, strict=True)], rows[:TABLE_ROWS])
    if len(rows) > TABLE_ROWS:
        click.echo(f"The first {TABLE_ROWS:,} of {len(rows):,} rows; --output or --json gives them all.", err=True)
    return None
