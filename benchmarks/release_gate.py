"""False alarms of `tailstop compare`, and the regressions that it detects, on recorded runs of real agents.

The folder is that of loop_scores.py. Both sides are drawn from one family at random, with no run in both. A run costs
its tokens at gpt-4.1-mini's prices. A regression multiplies the first side's cost, or makes some of its successes fail.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np

from tailstop_collector.analytics.compare import Sample, figures_of

REGRESSIONS = [(1.25, 0), (1.5, 0), (2, 0), (3, 0), (1, 0.25), (1, 0.5)]  # cost's factor, and successes that fail


def read(file):
    """A row for each run: steps, dollars, failed."""
    with gzip.open(file, "rt") as lines:
        runs = [json.loads(line) for line in lines]
    usd = [sum(0.4e-6 * step["input_tokens"] + 1.6e-6 * step["output_tokens"] for step in run["steps"]) for run in runs]
    return np.array([(len(run["steps"]), cost, not run["success"]) for run, cost in zip(runs, usd, strict=True)])


def alarms(pools, size, trials, worse_by, factor=1, failing=0):
    dice, raised = np.random.default_rng(0), 0
    for trial in range(trials):
        pool = dice.permutation(pools[trial % len(pools)])
        half = min(size, len(pool) // 2)
        first, second = pool[:half], pool[half : 2 * half]
        failed = np.maximum(first[:, 2], dice.random(half) < failing)
        sides = (first[:, 0], first[:, 1] * factor, failed), second.T
        samples = [Sample(steps, usd, np.zeros(half), failed) for steps, usd, failed in sides]
        raised += any(figure.worse for figure in figures_of(*samples, worse_by))
    return raised / trials


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    families = [read(file) for file in sorted(options.folder.glob("*.jsonl.gz"))]
    everything = [np.concatenate(families)]
    one_family = [runs for runs in families if len(runs) >= 100]
    for name, pools, size in ("one family", one_family, 50), ("all", everything, 50), ("all", everything, 500):
        false = [alarms(pools, size, 3 * options.trials, worse_by) for worse_by in (0, 0.1)]
        print(f"{size} runs of {name}: false alarms {false[0]:.1%} at --worse-by 0%, {false[1]:.1%} at 10%")
        for factor, failing in REGRESSIONS:
            found = alarms(pools, size, options.trials, 0.1, factor, failing)
            print(f"  cost x{factor}, {failing:.0%} of successes fail: {found:.0%}")


if __name__ == "__main__":
    main()
