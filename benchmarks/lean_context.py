"""The input cost that lean context saves on real long runs, with prompt caching priced in.

    python benchmarks/lean_context.py ../shared/trajectories

Each run is rebuilt as a Chat transcript, and every request of it goes through the guard's own lean context. The files
cut long text, so a cut result gets back the tokens by which the next prompt grew, less the reply's. Growth that is
unexplained counts as the model's own text, which is never removed. This does not measure the effect on answers.
"""

import argparse
import gzip
import json
import statistics
import time
from itertools import pairwise
from pathlib import Path

from msgspec import Raw
from rich.console import Console
from rich.table import Table

from tailstop.core.policies import LeanContext
from tailstop.core.prices import Prices, Served
from tailstop.policies.lean_context import Caching, ContextTrimmer
from tailstop.providers.openai_chat import OpenAIChat

PRICES = Prices()
CHARS_PER_TOKEN = 4
SMALLEST_CACHED_TOKENS = 1024
# Whether a cache hit can end at any message, or only where an earlier request ended. None is no cache.
MODELS = {"no cache": None, "gpt-4.1": True, "gpt-5": True, "claude-sonnet-4-5": False}
POLICIES = [
    LeanContext(max_result_chars=4000),
    LeanContext(keep_steps=3),
    LeanContext(keep_steps=3, max_result_chars=4000),
    LeanContext(keep_steps=2, max_result_chars=2000),
    LeanContext(keep_steps=2, max_result_chars=1000),
    LeanContext(keep_steps=1, max_result_chars=500),
]


def rebuilt(run):
    """The run's messages, and how many of them each request had."""
    steps = run["steps"]
    messages, lengths = [message("user", "x" * steps[0]["input_tokens"] * CHARS_PER_TOKEN)], [1]
    for number, (step, following) in enumerate(pairwise(steps)):
        growth = max(following["input_tokens"] - step["input_tokens"], 0) * CHARS_PER_TOKEN
        results = [call["result"] or "" for call in step["calls"]]
        cut = [text[-10:-8] == "…#" for text in results]
        lost = max(growth - step["output_tokens"] * CHARS_PER_TOKEN - sum(map(len, results)), 0)
        sizes = [len(text) + was_cut * lost // max(sum(cut), 1) for text, was_cut in zip(results, cut, strict=True)]
        calls = [{"id": f"{number}.{i}", "function": {"name": call["tool"]}} for i, call in enumerate(step["calls"])]
        messages.append(message("assistant", "x" * max(growth - sum(sizes), 0), tool_calls=calls))
        messages += [message("tool", "x" * n, tool_call_id=call["id"]) for call, n in zip(calls, sizes, strict=True)]
        messages += [message("user", "")] if following["user"] or not calls else []
        lengths.append(len(messages))
    return messages, lengths


def message(role, content, **more):
    return Raw(json.dumps({"role": role, "content": content, **more}, separators=(",", ":")).encode())


def input_cost(messages, lengths, policy, model):
    rates, partial = PRICES.tariff(Served(model), time.time_ns()).base, MODELS[model]
    caching = Caching() if partial is None else Caching(rates.cache_write / rates.cache_read - 1, partial)
    lean, wire, before, total = ContextTrimmer(), OpenAIChat(), [], 0
    for length in lengths:
        sent = lean.apply(wire, messages[:length], policy, caching)[0] if policy else messages[:length]
        same = next((i for i, (a, b) in enumerate(zip(before, sent, strict=False)) if a != b), len(before))
        cached = tokens(sent[: same if partial or same == len(before) else 1])
        if partial is None or cached < SMALLEST_CACHED_TOKENS:
            cached = 0
        total += cached * rates.cache_read + (tokens(sent) - cached) * rates.cache_write
        before = sent
    return total


def tokens(messages):
    return sum(map(len, messages)) // CHARS_PER_TOKEN


def costs(transcripts, policy):
    return [[input_cost(*transcript, policy, model) for transcript in transcripts] for model in MODELS]


def saving(plain, lean):
    median = statistics.median(1 - after / before for before, after in zip(plain, lean, strict=True))
    return f"{1 - sum(lean) / sum(plain):.0%} ({median:.0%})"


def long_runs(folder, least_steps):
    for path in sorted(folder.glob("*.jsonl.gz")):
        with gzip.open(path, "rt") as lines:
            yield from (run for run in map(json.loads, lines) if len(run["steps"]) >= least_steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=30, help="the fewest steps of a run that is replayed")
    parser.add_argument("--every", type=int, default=1, help="replay only one run in so many")
    arguments = parser.parse_args()
    transcripts = [rebuilt(run) for run in list(long_runs(arguments.folder, arguments.steps))[:: arguments.every]]
    title = f"Input saved on {len(transcripts)} runs of {arguments.steps} steps or more: in all (median run)"
    table = Table("keep_steps", "max_result_chars", *MODELS, title=title)
    table.caption = "The effect on answers is not measured."
    plain = costs(transcripts, None)
    for policy in POLICIES:
        lean = costs(transcripts, policy)
        table.add_row(str(policy.keep_steps or "-"), str(policy.max_result_chars or "-"), *map(saving, plain, lean))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
