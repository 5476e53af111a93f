"""What the provider bills when 64 workers in 4 processes share one $1 run: `python -m benchmarks.ceiling`."""

import argparse
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from tests.sdk.crowd import spend
from tests.support.collector import Collector
from tests.support.provider import Provider

KILLS = [0, 1, "collector"]
CASES = {
    "shared file": {},
    "fork": {"fork": True},
    "remote ledger": {"remote": True},
    "shared file, random kills": {"victims": KILLS},
    "remote ledger, random kills": {"remote": True, "victims": KILLS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    table = Table("case", "lowest bill", "highest bill", "most calls at once")
    for name, how in CASES.items():
        bills, at_once = [], 0
        for seed in range(options.repeats):
            with tempfile.TemporaryDirectory() as home, Provider() as provider, Collector(Path(home)) as collector:
                spend(provider, collector, seed=seed, **how)
                bills.append(provider.bill_usd)
                at_once = max(at_once, provider.most_in_flight)
        table.add_row(name, f"${min(bills):.4f}", f"${max(bills):.4f}", str(at_once))
    Console().print(table)


if __name__ == "__main__":
    main()
