"""Finds the rules and budgets that select by a label which runs, or their guarded calls, do not carry.

A stored run has the labels of all its spans. A guard enforces by the labels that its calls carried, which the ledger
keeps. So a run can show a label, and match in a backtest, although no budget on that label ever covered it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from tailstop.core.budgets import Budget
from tailstop.core.config import Config, needed_labels
from tailstop.core.format import plural
from tailstop.core.rules import Rule
from tailstop.core.selectors import has_labels
from tailstop.ledger import GetRuns, Ledger
from tailstop_collector.store import Store

# Few enough of each task that a mended application soon stops the warning, and a busy task hides no other.
RUNS_A_TASK = 100
MAX_RUNS = 2000
_RECENT_RUNS = f"""
    SELECT id, task, labels, guarded FROM (
        SELECT id, task, labels, guarded, started_at FROM runs WHERE steps + tool_calls > 0
        ORDER BY started_at DESC LIMIT 50000
    ) QUALIFY row_number() OVER (PARTITION BY task, guarded ORDER BY started_at DESC, id) <= {RUNS_A_TASK}
    ORDER BY started_at DESC LIMIT {MAX_RUNS}
"""


class MissingLabel(Struct):
    kind: Literal["rule", "budget"]
    name: str
    label: str
    missing_from: Literal["all runs", "all guarded calls", "some guarded calls"]
    message: str


@dataclass
class _RunLabels:
    task: str
    stored: dict[str, str]
    enforced: dict[str, str] | None  # those of its guarded calls; None when it has no guard


def missing_labels(store: Store, ledger: Ledger, config: Config) -> list[MissingLabel]:
    entries: list[Rule | Budget] = [*config.budgets, *config.rules]
    entries = [entry for entry in entries if entry.enabled]
    wanted = {label for entry in entries for label in needed_labels(entry)}
    runs = _recent_runs(store, ledger, wanted) if wanted else []
    return [missing for entry in entries for missing in _check(entry, runs)] if runs else []


def _recent_runs(store: Store, ledger: Ledger, wanted: set[str]) -> list[_RunLabels]:
    rows = store.query(_RECENT_RUNS).to_pylist()
    runs = {row["id"]: _RunLabels(row["task"], dict(row["labels"]), None) for row in rows}
    guarded = [row["id"] for row in rows if row["guarded"]]
    in_ledger = ledger.do(GetRuns([run_id for run_id in guarded if not wanted.isdisjoint(runs[run_id].stored)]))
    for run_id in guarded:
        # The ledger forgets old runs, and those are given the benefit of the doubt.
        runs[run_id].enforced = in_ledger[run_id].labels if run_id in in_ledger else runs[run_id].stored
    return list(runs.values())


def _otherwise_covers(entry: Rule | Budget, label: str, run: _RunLabels) -> bool:
    others = {name: pattern for name, pattern in entry.labels.items() if name != label}
    if isinstance(entry, Budget) and entry.deliverable not in (None, run.stored.get("deliverable", run.task)):
        return False
    return fnmatchcase(run.task, entry.task) and has_labels(run.stored, others)


def _check(entry: Rule | Budget, runs: list[_RunLabels]) -> Iterator[MissingLabel]:
    kind: Literal["rule", "budget"] = "rule" if isinstance(entry, Rule) else "budget"
    judged_from_store = isinstance(entry, Rule) and entry.over is not None
    only_guards_enforce = isinstance(entry, Budget) and entry.shared and entry.then == "stop"
    for label in needed_labels(entry):
        needs = f'The {kind} "{entry.name}" needs the label "{label}"'
        covered = [run for run in runs if _otherwise_covers(entry, label, run)]
        guarded = [run.enforced for run in covered if run.enforced is not None]
        lacking = sum(label not in labels for labels in guarded)
        if not any(label in run.stored or label in (run.enforced or ()) for run in covered or runs):
            message = f"{needs}, but no recent run that it could cover has it. It applies to none of them."
            yield MissingLabel(kind, entry.name, label, "all runs", message)
        elif judged_from_store or not covered:
            continue
        elif lacking == len(guarded) and (guarded or only_guards_enforce):
            message = f"{needs}, which is on stored runs but on no guarded call. No guard applies it."
            yield MissingLabel(kind, entry.name, label, "all guarded calls", message)
        elif lacking:
            share = f"{lacking:,} of the latest {plural(len(guarded), 'guarded run')}"
            message = f"{needs}, which was not on the calls of {share}. It does not apply to those."
            yield MissingLabel(kind, entry.name, label, "some guarded calls", message)
