"""Where the money of the chosen runs went, and what was wasted. Only `run_context` reads spans."""

from collections import Counter
from typing import Any

from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD, Mark, Step
from tailstop.core.format import plural
from tailstop.core.profile import PartKind, Profile, kind_of
from tailstop_collector.analytics.history import stored_events
from tailstop_collector.analytics.waste import advice, policy_yaml
from tailstop_collector.ingest.upgrade import OUTDATED
from tailstop_collector.store import Store
from tailstop_collector.store.tables import Parameters, key_of

MAX_POINTS = 1000  # steps of a run's context, and as many cache misses again
ONE_RUN = "id_key = $key AND id = $id"


class Part(Struct):
    kind: PartKind
    tool: str | None  # for `tool_results`, unless the source does not say which tool
    usd: float
    tokens: int  # summed over all the calls that carried them


class Waste(Struct):
    kind: str
    usd: float
    runs: int
    advice: str
    task: str  # that lost the most
    tool: str | None  # likewise
    yaml: str | None  # a policy that would help that task


class Spend(Struct):
    cost_usd: float
    parts: list[Part]
    waste: list[Waste]
    runs: int
    estimated_runs: int  # whose cost is partly an estimate
    cache_rate: float | None  # of the runs that report cache counts; null if none does
    not_known: list[str]  # sentences on what the sources did not report


class ContextPart(Struct):
    kind: str
    tool: str | None
    tokens: int


class CacheMiss(Struct):
    kind: str
    tokens: int
    usd: float
    advice: str


class ContextStep(Struct):
    step: int
    agent: str
    worker: str
    model: str
    context_tokens: int
    cache_read_tokens: int | None
    cost_usd: float
    parts: list[ContextPart]  # they add up to `context_tokens`
    miss: CacheMiss | None


class RunContext(Struct):
    total: int
    steps: list[ContextStep]


_TOTALS = f"""
    count(*) AS run_count, CAST(coalesce(sum(cost_nanos), 0) AS DOUBLE) AS nanos,
    count(*) FILTER (cost_estimated) AS estimated, count(*) FILTER ({OUTDATED}) AS outdated,
    count(*) FILTER (cache_rate IS NULL AND steps > 0 AND NOT {OUTDATED}) AS cacheless,
    CAST(sum(CASE WHEN cache_rate IS NULL THEN 0 ELSE input_tokens END) AS DOUBLE) AS reported_tokens,
    CAST(sum(cache_rate * input_tokens) AS DOUBLE) AS read_tokens"""


def of_run(run_id: str) -> tuple[str, dict[str, Any]]:
    return ONE_RUN, {"key": key_of(run_id), "id": run_id}


def spend(store: Store, where: str, params: Parameters) -> Spend:
    [totals] = store.query(f"SELECT {_TOTALS} FROM runs WHERE {where}", params).to_pylist()
    parts = _parts(store, where, params, totals["nanos"])
    return Spend(
        cost_usd=totals["nanos"] / NANOS_PER_USD,
        parts=parts,
        waste=_waste(store, where, params),
        runs=totals["run_count"],
        estimated_runs=totals["estimated"],
        cache_rate=totals["read_tokens"] / totals["reported_tokens"] if totals["reported_tokens"] else None,
        not_known=_not_known(totals, parts),
    )


def _parts(store: Store, where: str, params: Parameters, total_nanos: float) -> list[Part]:
    sql = f"""
        SELECT one.kind AS kind, one.tool AS tool, CAST(sum(one.nanos) AS DOUBLE) AS nanos,
            CAST(sum(one.carried_tokens) AS BIGINT) AS carried
        FROM (SELECT unnest(parts) AS one FROM runs WHERE {where}) AS listed GROUP BY one.kind, one.tool"""
    rows = [row for row in store.query(sql, params).to_pylist() if row["kind"] != "other"]
    parts = [Part(row["kind"], row["tool"] or None, row["nanos"] / NANOS_PER_USD, row["carried"]) for row in rows]
    if (rest := total_nanos - sum(row["nanos"] for row in rows)) > total_nanos * 1e-12:  # with runs not yet upgraded
        parts.append(Part("other", None, rest / NANOS_PER_USD, 0))
    return sorted(parts, key=lambda part: (-part.usd, part.kind, part.tool or ""))


def _waste(store: Store, where: str, params: Parameters) -> list[Waste]:
    listed = f"(SELECT task, unnest(waste) AS one FROM runs WHERE {where}) AS listed"
    sql = f"""SELECT one.kind AS kind, one.subject AS subject, task, CAST(sum(one.nanos) AS DOUBLE) AS nanos
        FROM {listed} GROUP BY one.kind, one.subject, task ORDER BY nanos DESC, task, subject"""
    if not (rows := store.query(sql, params).to_pylist()):
        return []
    sql = f"SELECT kind, count(*) AS n FROM (SELECT unnest(waste_kinds) AS kind FROM runs WHERE {where}) GROUP BY kind"
    runs = {row["kind"]: row["n"] for row in store.query(sql, params).to_pylist()}
    found: dict[str, Waste] = {}
    for row in rows:
        kind, subject, task = row["kind"], row["subject"], row["task"]
        if kind not in found:
            tool = None if kind.startswith("cache") else subject or None
            yaml = policy_yaml(kind, task, subject)
            found[kind] = Waste(kind, 0.0, runs.get(kind, 0), advice(kind, subject), task, tool, yaml)
        found[kind].usd += row["nanos"] / NANOS_PER_USD
    return sorted(found.values(), key=lambda waste: -waste.usd)


def _not_known(totals: dict[str, Any], parts: list[Part]) -> list[str]:
    notes = []
    if runs := totals["cacheless"]:
        notes.append(f"Cache misses are not known for {plural(runs, 'run')}, whose spans have no cache counts.")
    if any(part.kind == "tool_results" and part.tool is None for part in parts):
        notes.append("The tool is not known for some results, since the spans do not give each result's size.")
    if any(part.kind == "other" for part in parts):
        notes.append("`other` holds fees, and what is not known: usage or messages that the spans do not report.")
    if runs := totals["outdated"]:
        notes.append(f"The parts of {plural(runs, 'run')} from before the upgrade are still being worked out.")
    return notes


def run_context(store: Store, run_id: str) -> RunContext:
    """A long run is thinned to every so many steps, and its first cache misses."""
    profile, steps, number, misses = Profile(), [], 0, 0
    for run, events in stored_events(store, *of_run(run_id)):
        every = -(-run.steps // MAX_POINTS) or 1
        for event in events:
            if isinstance(event, Mark):
                continue
            miss = profile.add(event)
            if not isinstance(event, Step):
                continue
            number, misses = number + 1, misses + (miss is not None)
            if (number - 1) % every == 0 or number == run.steps or (miss and misses <= MAX_POINTS):
                steps.append(point := _point(number, event, profile))
                if miss:
                    why = advice(miss.cause, str(miss.message or ""))
                    point.miss = CacheMiss(miss.cause, miss.tokens, miss.nanos / NANOS_PER_USD, why)
    return RunContext(number, steps)


def _point(number: int, step: Step, profile: Profile) -> ContextStep:
    tokens, billed = Counter[tuple[str, str]](), step.billed
    if context := profile.context_after(step):
        for segment in context.segments:
            tokens[kind_of(segment), segment.tool] += segment.tokens
    else:
        tokens["other", ""] = step.context_tokens
    return ContextStep(
        step=number,
        agent=step.agent,
        worker=step.worker,
        model=step.model,
        context_tokens=step.context_tokens,
        cache_read_tokens=billed.cache_read_tokens if billed and profile.reports_cache else None,
        cost_usd=step.cost_nanos / NANOS_PER_USD,
        parts=[ContextPart(kind, tool or None, count) for (kind, tool), count in tokens.items() if count],
        miss=None,
    )
