"""The stored runs' problems, with what people have decided on them."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from tailstop.core.pauses import end_of
from tailstop.core.problems import LabelCount, Problem, ProblemChange, ProblemStatus, title
from tailstop.core.runs import SpanDetail
from tailstop.errors import TailstopError
from tailstop.ledger import Ledger, ProblemState, ProblemStates, SetProblem
from tailstop_collector.store import Store

LABELS_SHOWN = 5
LONGEST_ERROR = 500
SPANS_SEARCHED = 5000  # of the latest run, for its error
MOST_PROBLEMS = 10_000  # the largest, among which a state is looked for

_GROUPS = """
    SELECT problem AS problem_id, min(task) AS of_task, min(problem_kind) AS kind, min(problem_tool) AS tool,
        min(problem_rule) AS rule, count(*) AS runs, sum(cost_usd) AS usd,
        count(*) FILTER (cost_estimated) AS estimated_runs, min(end_ns) AS first_ns, max(end_ns) AS last_ns
    FROM runs WHERE problem IS NOT NULL AND {where} GROUP BY problem
"""
_LABELS = """
    SELECT * FROM (
        SELECT *, row_number() OVER (PARTITION BY problem ORDER BY hit DESC, label, seen) AS place FROM (
            SELECT problem, label, labels[label] AS seen, count(*) AS hit
            FROM (SELECT problem, labels, unnest(map_keys(labels)) AS label {chosen}) AS named
            GROUP BY problem, label, seen
        ) AS counts
    ) AS ranked WHERE place <= {shown} ORDER BY place
"""


class Problems(Struct):
    problems: list[Problem]
    total: int


def problems(
    store: Store,
    ledger: Ledger,
    where: str,
    parameters: dict[str, Any],
    *,
    state: ProblemStatus | None = None,
    limit: int = 50,
) -> Problems:
    """Open ones first, and then those with the most runs."""
    groups = _GROUPS.format(where=where)
    rows = store.query(f"{groups} ORDER BY count(*) DESC, problem LIMIT {MOST_PROBLEMS}", parameters).to_pylist()
    states = ledger.do(ProblemStates([row["problem_id"] for row in rows]))
    found = [_problem(row, states.get(row["problem_id"])) for row in rows]
    found = sorted((one for one in found if state in (None, one.status)), key=lambda one: one.status != "open")
    if shown := found[:limit]:
        _add_runs(store, shown, where, parameters)
    return Problems(shown, len(found))


class UnknownProblem(TailstopError):
    pass


def change(store: Store, ledger: Ledger, problem_id: str, asked: ProblemChange) -> Problem:
    where, parameters = "problem = $problem", {"problem": problem_id}
    if not store.count(where, parameters):
        raise UnknownProblem(f'there is no problem "{problem_id}"')
    if asked.length and asked.status != "muted":
        raise TailstopError("`for` is the length of a mute")
    try:
        until = end_of(asked.length, None, datetime.now(UTC))
    except ValueError as error:
        raise TailstopError(str(error)) from None
    ledger.do(SetProblem(problem_id, asked.status, asked.by, asked.reason, until))
    return problems(store, ledger, where, parameters).problems[0]


def _problem(row: dict[str, Any], state: ProblemState | None) -> Problem:
    problem = Problem(
        id=row["problem_id"],
        task=row["of_task"],
        kind=row["kind"],
        tool=row["tool"] or None,
        rule=row["rule"] or None,
        title=title(row["kind"], row["tool"], row["rule"]),
        runs=row["runs"],
        usd=row["usd"],
        estimated_runs=row["estimated_runs"],
        first_seen=_moment(row["first_ns"]),
        last_seen=_moment(row["last_ns"]),
        example_run="",
    )
    if state and state.decided_at:
        problem.by, problem.reason = state.by, state.reason
        if state.is_muted(datetime.now(UTC)):
            problem.status, problem.muted_until = "muted", state.muted_until
        elif state.status == "resolved":
            # The ledger counts a kill or a failure as it happens. A loop that was not killed is only in the store.
            counted = _moment(state.last_ns) > state.decided_at
            problem.recurred = counted or (problem.kind == "loop" and problem.last_seen > state.decided_at)
            problem.status = "open" if problem.recurred else "resolved"
    return problem


def _add_runs(store: Store, shown: list[Problem], where: str, parameters: dict[str, Any]) -> None:
    """The labels that each has most, and its latest run."""
    parameters = parameters | {"problems": [problem.id for problem in shown]}
    chosen = f"FROM runs WHERE list_contains($problems, problem) AND {where}"
    latest = store.query(f"SELECT problem, arg_max(id, end_ns) AS latest {chosen} GROUP BY problem", parameters)
    examples = {row["problem"]: row["latest"] for row in latest.to_pylist()}
    labels = defaultdict(list)
    for row in store.query(_LABELS.format(chosen=chosen, shown=LABELS_SHOWN), parameters).to_pylist():
        labels[row["problem"]].append(LabelCount(row["label"], row["seen"], row["hit"]))
    for problem in shown:
        problem.labels, problem.example_run = labels[problem.id], examples.get(problem.id, "")
        problem.error = _error_of(store, problem)


def _error_of(store: Store, problem: Problem) -> str | None:
    """What the tool said last, if that is stored, and what the run ended with."""
    entries = store.trajectory(problem.example_run, SPANS_SEARCHED)
    calls = [entry for entry in entries if entry.kind == "tool" and entry.tool == problem.tool]
    wanted = ([call for call in calls if call.failed] or calls)[-1:]
    if problem.kind == "failure":
        failed = (entry for entry in entries if entry.failed and entry.kind != "tool")
        wanted += sorted(failed, key=lambda entry: entry.seconds)[-1:]  # the longest is the one around the rest
    texts = [
        _error_in(span, of_tool=entry.kind == "tool")[:LONGEST_ERROR]
        for entry in wanted
        if (span := store.span(problem.example_run, entry.span_id))
    ]
    return "\n".join(filter(None, texts)) or None


def _error_in(span: SpanDetail, *, of_tool: bool) -> str:
    thrown: dict[str, Any] = next(
        (event.get("attributes", {}) for event in span.events if event.get("name") == "exception"), {}
    )
    said = span.status_message if span.status_message != "tool_error" else ""  # a guard's word for any tool's error
    return str(
        said or thrown.get("exception.message") or (span.output if of_tool else thrown.get("exception.type", ""))
    )


def _moment(at_ns: int) -> datetime:
    return datetime.fromtimestamp(at_ns / 1e9, UTC)
