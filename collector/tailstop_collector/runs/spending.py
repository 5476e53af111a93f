"""What a run's row keeps of where its money went."""

from msgspec import Struct, structs

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.facts import Facts
from tailstop.core.format import money
from tailstop.core.profile import Part, Profile, Waste, wasted_nanos
from tailstop.core.runs import RunSummary
from tailstop_collector.runs.fold import MOST

TELLING_SHARE = 0.2  # of its cost; a story leaves out anything smaller


class Spending(Struct):
    parts: list[Part]
    waste: list[Waste]
    waste_kinds: list[str]
    model_spend: list[tuple[object, ...]]  # each model's name, and then its ModelSpend


def add_spending(run: RunSummary, facts: Facts, cost_nanos: int, nanos_after_kill: int) -> Spending:
    """Also fills in the run's own figures, and adds to its story."""
    profile = facts.profile or Profile()
    segments = profile.segments()
    parts, waste = profile.parts(segments, cost_nanos), facts.waste(segments)
    run.cache_rate, run.largest_result_tokens = profile.cache_rate, profile.largest_result_tokens
    if waste:
        run.wasted_usd = wasted_nanos(waste, cost_nanos) / NANOS_PER_USD
    if not run.loop_began and (costliest := _costliest(parts, waste, cost_nanos)):
        run.story += costliest
    if nanos_after_kill > 0 and run.kill and not run.kill.enforced:
        waste.append(("after_kill", "", run.steps_after_kill, nanos_after_kill))
    if cost_nanos and (run.outcome == "failure" or (run.status == "failed" and run.outcome is None)):
        waste.append(("failed_runs", "", run.steps, cost_nanos))
    models = [(name, *structs.astuple(model)) for name, model in profile.models.items()]
    if cost_nanos > MOST // 2:  # only absurd usage comes to so much, and it must still fit the columns
        return Spending([("other", "", 0, 0, min(cost_nanos, MOST))], [], [], [])
    return Spending(parts, waste, sorted({one[0] for one in waste}) if waste else [], models)


def _costliest(parts: list[Part], waste: list[Waste], cost_nanos: int) -> str:
    """Sentences on the tool whose results cost the most, and on cache misses."""
    text, tool, most, missed = "", "", TELLING_SHARE * cost_nanos, 0
    for _, name, _, _, nanos in parts:
        if name and nanos > most:
            tool, most = name, nanos
    if tool:
        text = f" Carrying `{tool}` results cost {money(most / NANOS_PER_USD)}."
    for kind, _, _, nanos in waste:
        missed += nanos if kind.startswith("cache") else 0
    if missed > TELLING_SHARE * cost_nanos:
        text += f" Cache misses cost {money(missed / NANOS_PER_USD)}."
    return text
