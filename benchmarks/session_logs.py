"""Time and peak memory of `tailstop import` on made-up logs of Claude Code, and its totals beside those of ccusage.

ccusage is run offline, with a home of its own: `npm install ccusage`, and give its program as `--ccusage`.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from tailstop_collector.store import open_store
from tests.coding_clis.written_logs import claude_session, claude_step, write

SOURCE = "".join(path.read_text() for path in sorted(Path(json.__file__).parents[1].glob("*.py")))


def write_logs(folder, megabytes):
    """Sessions of 10 to 400 steps, whose tool results are 3,000 characters of source code on average."""
    chance, size, number = random.Random(0), 0, 0
    while size < megabytes * 10**6:
        session, began = f"session-{number}", number * 3600
        lines = claude_session(session, 0, began)
        for step in range(chance.randint(10, 400)):
            start = chance.randrange(len(SOURCE))
            result = SOURCE[start : start + int(chance.expovariate(1 / 3000))]
            lines += claude_step(session, step, began + 1 + 4 * step, f"cat file{start}.py", result)
        size += write(folder / f"project-{number % 20}/{session}.jsonl", lines).stat().st_size
        number += 1


def measured(command, **variables):
    """Its output, its seconds and CPU seconds, and its peak megabytes."""
    began = time.monotonic()
    process = subprocess.Popen(command, env={"PATH": os.environ["PATH"], **variables}, stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, used = os.wait4(process.pid, 0)
    assert status == 0, command
    figures = time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1000
    return output, [f"{figure:,.1f}" for figure in figures]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--ccusage", type=Path)
    options = parser.parse_args()
    table = Table("", "seconds", "CPU seconds", "peak MB", "tokens", "dollars")
    with tempfile.TemporaryDirectory() as folder:
        logs, home = Path(folder, ".claude/projects"), Path(folder, "tailstop")
        write_logs(logs, options.megabytes)
        for name in ("tailstop import", "again"):
            command = [sys.executable, "-m", "tailstop_cli", "import", logs]
            _, figures = measured(command, HOME=folder, TAILSTOP_HOME=str(home))
            store = open_store(home)
            [row] = store.query("SELECT sum(tokens) AS tokens, sum(cost_usd) AS usd FROM runs").to_pylist()
            store.close()
            table.add_row(name, *figures, f"{row['tokens']:,}", f"{row['usd']:,.4f}")
        if options.ccusage:
            output, figures = measured([options.ccusage, "claude", "session", "--offline", "--json"], HOME=folder)
            totals = json.loads(output)["totals"]
            table.add_row("ccusage", *figures, f"{totals['totalTokens']:,}", f"{totals['totalCost']:,.4f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
