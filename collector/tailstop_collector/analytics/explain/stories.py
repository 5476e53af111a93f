"""A cause in a sentence."""

import numpy as np

from tailstop.core.format import count, money, percent, plural, short
from tailstop_collector.analytics.explain.findings import Finding
from tailstop_collector.analytics.explain.sample import Ints, Sample, sums
from tailstop_collector.analytics.explain.search import Condition


def story_of(sample: Sample, findings: list[Finding], task: str | None, conditions: tuple[Condition, ...]) -> str:
    """The findings are of one kind. The figures are those of the factor that cost the most."""
    lead = max(findings, key=lambda one: abs(one.usd))
    alike = [one.slice for one in findings if one.factor is lead.factor]
    before = np.unique(np.concatenate([one.before for one in alike]))
    after = np.unique(np.concatenate([one.after for one in alike]))
    place = f"`{task}`" if task else "all tasks"
    if conditions:
        place += " with " + " and ".join(f"{label or 'model'} `{value}`" for label, value in conditions)
    if lead.is_outlier:
        return f"In {place}, {_outliers(sample, findings, lead)}."
    return f"In {place}, {_change(sample, lead, before, after)}."


def main_model(sample: Sample, runs: Ints) -> str | None:
    names: list[str | None] = [*sample.model.values, None]
    return names[int(np.argmax(sums(sample.model.codes[runs], (sample.usd * sample.weight)[runs], len(names))))]


def _outliers(sample: Sample, findings: list[Finding], lead: Finding) -> str:
    [run], peers = (lead.slice.after, lead.slice.before) if lead.usd > 0 else (lead.slice.before, lead.slice.after)
    reason = {"loops": "a loop", "tool_errors": "failing tool calls"}.get(lead.kind, f"its {lead.kind}")
    text = (
        f"the {'' if lead.usd > 0 else 'earlier '}run `{sample.ids[run].as_py()}` cost {money(sample.usd[run])}"
        f" through {reason.replace('_', ' ')}, where {money(float(np.median(sample.usd[peers])))} is usual"
    )
    return f"{text}, and {len(findings) - 1} more stood out too" if len(findings) > 1 else text


def _change(sample: Sample, lead: Finding, before: Ints, after: Ints) -> str:
    if not (factor := lead.factor):
        earlier, later = (round(sample.weight[runs].sum()) for runs in (before, after))
        if not earlier:
            return f"{plural(later, 'run')} came where there had been none"
        return f"the number of runs {'rose' if later > earlier else 'fell'} from {count(earlier)} to {count(later)}"
    base = factor.base * sample.weight
    old, new = (float(np.average(factor.level[runs], weights=base[runs])) for runs in (before, after))
    went, tokens = "rose" if new > old else "fell", f"from {short(old)} to {short(new)} tokens"
    tool = f"`{factor.tool}`" if factor.tool else "tools"
    wasted = f"from {percent(old / (1 + old))} to {percent(new / (1 + new))} of the cost"
    if factor.name in ("misses", "cold_start"):
        return _cache(sample, before, after)
    if factor.name == "price":
        return _price(sample, before, after, new / old if old else None)
    return {
        "steps": f"the steps of a run {went} from {old:,.1f} to {new:,.1f}",
        "prompt": f"the prompt {went} {tokens}",
        "messages": f"the messages added to the prompt {went} {tokens} a step",
        "context": f"the growth of the prompt {went} {tokens} a step",
        "replies": f"the replies that are sent back {went} {tokens} a step",
        "results": f"the results of {tool} {went} {tokens} a step",
        "history": f"the share of the history that each call carries {went} from {percent(old)} to {percent(new)}",
        "output": f"the model's output {went} {tokens} a step",
        "errors": f"failed calls of {tool} {went} {wasted}",
        "loops": f"loops {went} {wasted}",
        "fees": f"fees and calls with no reported usage {went} from {money(old)} to {money(new)} a step",
    }[factor.name]


def _cache(sample: Sample, before: Ints, after: Ints) -> str:
    read, tokens = (sample.models.total(name) * sample.weight for name in ("cache_read_tokens", "input_tokens"))
    old, new = (read[runs].sum() / tokens[runs].sum() for runs in (before, after))
    if not sample.reports_cache[after].any():
        return f"cache reads are no longer reported; they were {percent(old)} of the input"
    if not sample.reports_cache[before].any():
        return f"cache reads are now reported, and are {percent(new)} of the input"
    return f"the input read from the cache {'rose' if new > old else 'fell'} from {percent(old)} to {percent(new)}"


def _price(sample: Sample, before: Ints, after: Ints, times: float | None) -> str:
    old, new = main_model(sample, before), main_model(sample, after)
    if times is None:
        cost = "tokens are no longer free"
    elif times >= 2:
        cost = f"the same tokens cost {times:,.1f} times as much"
    else:
        cost = f"the same tokens cost {percent(abs(times - 1))} {'more' if times > 1 else 'less'}"
    return f"the model changed from `{old}` to `{new}`, and {cost}" if old and new and old != new else cost
