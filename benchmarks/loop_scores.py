"""False kills and savings of the built-in and the suggested rules, on recorded runs of real agents.

The folder holds FAMILY.jsonl.gz files with a run on each line: id, family, task, success, and steps, each of which has
user, text, input_tokens, output_tokens and calls (tool, args, result, error). The runs go through a real collector.
A false kill stops a successful run before its last step. Saved is the share of the failed runs' tokens after the kill.
"""

import argparse
import gzip
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import mean

import numpy as np
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from benchmarks import span_load as load
from tailstop.config.file import parse
from tailstop_collector.analytics.backtest import backtest
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.suggest import suggest
from tailstop_collector.store import open_store
from tests.support.collector import Collector

LONG_STEPS = 20
HELD_OUT = {"super-react", "tau", "intercode-sql", "repairagent", "react-fever"}  # while the levels were chosen
REDACTED = "__REDACTED__"
NO_KILLS = "rules: [{name: loop, when: steps < 0, then: kill, enabled: false}]"


def attributes_of(run, hide, stand_in):
    def shown(part, text):
        return stand_in if part in hide else text

    def messages(role, parts):
        return json.dumps([{"role": role, "parts": parts}])

    for step in run["steps"]:
        parts = [{"type": "text", "content": step["text"]}] if step["text"] else []
        parts += [
            {"type": "tool_call", "name": c["tool"], "arguments": shown("tools", c["args"])} for c in step["calls"]
        ]
        asked = shown("user", step["user"]) if step["user"] else None
        yield (
            False,
            {
                "gen_ai.operation.name": "chat",
                "gen_ai.request.model": "gpt-4.1-mini",
                "gen_ai.usage.input_tokens": step["input_tokens"],
                "gen_ai.usage.output_tokens": step["output_tokens"],
                "gen_ai.input.messages": asked and messages("user", [{"type": "text", "content": asked}]),
                "gen_ai.output.messages": messages("assistant", parts),
            },
        )
        for call in step["calls"]:
            yield (
                call["error"],
                {
                    "gen_ai.operation.name": "execute_tool",
                    "gen_ai.tool.name": call["tool"],
                    "gen_ai.tool.call.arguments": shown("tools", call["args"]),
                    "gen_ai.tool.call.result": shown("tools", call["result"]),
                },
            )


def spans_of(run, hide, stand_in):
    """A second for each call, and then the root with the outcome."""
    trace, root = random.randbytes(16), random.randbytes(8)
    calls = list(attributes_of(run, hide, stand_in))
    start = time.time_ns() - len(calls) * load.SECOND
    shared = {"tailstop.run.id": run["id"], "tailstop.task": run["task"], **run["labels"]}
    ending = {
        "gen_ai.operation.name": "invoke_agent",
        "tailstop.run.outcome": "success" if run["success"] else "failure",
    }
    for index, (failed, attributes) in enumerate([*calls, (False, ending)]):
        span = Span(trace_id=trace, span_id=root, start_time_unix_nano=start)
        if attributes is not ending:
            span.span_id, span.parent_span_id = random.randbytes(8), root
            span.start_time_unix_nano += index * load.SECOND
        span.end_time_unix_nano = start + min(index + 1, len(calls)) * load.SECOND
        span.status.code = 2 if failed else 0
        for key, value in (shared | attributes).items():
            if value is not None:
                setattr(
                    span.attributes.add(key=key).value, "int_value" if type(value) is int else "string_value", value
                )
        yield span


def stored(runs, home, hide=(), stand_in=None):
    home.mkdir()
    with Collector(home, NO_KILLS) as collector:
        load.send(collector.port, load.requests_of(span for run in runs for span in spans_of(run, hide, stand_in)))
    return open_store(home)


def kill_steps(store, text="", label=None):
    return {hit.id: hit.step for hit in backtest(store, parse(text), Selection(label=label), limit=10**6).hits}


class Scorer:
    def __init__(self, runs):
        self.runs = runs
        self.good = np.array([run["success"] for run in runs])
        self.long = np.array([len(run["steps"]) >= LONG_STEPS for run in runs])
        self.family = np.unique([run["family"] for run in runs], return_inverse=True)[1]
        self.tokens = self.cut_by(dict.fromkeys((run["id"] for run in runs), 0))

    def cut_by(self, kills):
        """Each run's tokens after the step at which it is killed."""
        after = (run["steps"][kills.get(run["id"], len(run["steps"])) :] for run in self.runs)
        return np.array([sum(step["input_tokens"] + step["output_tokens"] for step in steps) for steps in after])

    def score(self, cut, among=True):
        """In percent: false kills, those on long runs, saved over all runs, and saved as a mean over families."""
        good, bad = self.good & among, ~self.good & among
        saved, spent = np.bincount(self.family, cut * bad), np.bincount(self.family, self.tokens * bad)
        long_kills = (cut[good & self.long] > 0).sum() / max(1, (good & self.long).sum())
        by_family = np.mean(saved[spent > 0] / spent[spent > 0])
        return 100 * np.array([np.mean(cut[good] > 0), long_kills, saved.sum() / spent.sum(), by_family])


def suggested_scores(scorer, store, splits):
    for split in range(splits):
        text = suggest(store, "", Selection(label=[f"split{split}=learn"]), 0.01).text
        unseen = np.array([run["labels"][f"tailstop.label.split{split}"] == "score" for run in scorer.runs])
        yield scorer.score(scorer.cut_by(kill_steps(store, text, [f"split{split}=score"])), unseen)


def show(name, figures):
    print(f"{name:52}" + "".join(f"{figure:>13.2f}%" for figure in figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=10, help="random halves to learn from and to score on")
    options = parser.parse_args()
    random.seed(0)
    files = sorted(options.folder.glob("*.jsonl.gz"))
    runs = [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]
    for run in runs:
        run["labels"] = {f"tailstop.label.split{n}": random.choice(["learn", "score"]) for n in range(options.splits)}

    print(" " * 52 + "".join(f"{title:>14}" for title in ["false kills", "on long runs", "saved", "family mean"]))
    with tempfile.TemporaryDirectory() as folder:
        store = stored(runs, Path(folder, "whole"))
        scorer = Scorer(runs)
        show("built-in rules", scorer.score(scorer.cut_by(kill_steps(store))))
        held_out = np.array([run["family"] in HELD_OUT for run in runs])
        show("  on the families that were held out", scorer.score(scorer.cut_by(kill_steps(store)), held_out))
        for name, hide, stand_in in [
            ("arguments and results redacted", ["tools"], REDACTED),
            ("arguments and results removed", ["tools"], None),
            ("user messages redacted as well", ["tools", "user"], REDACTED),
        ]:
            kills = kill_steps(stored(runs, Path(folder, name), hide, stand_in))
            show(f"  {name}", scorer.score(scorer.cut_by(kills)))
        columns = list(zip(*suggested_scores(scorer, store, options.splits), strict=True))
        for name, pick in ("suggested at 1%, on the unseen half: mean", mean), ("  lowest", min), ("  highest", max):
            show(name, map(pick, columns))


if __name__ == "__main__":
    main()
