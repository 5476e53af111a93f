"""A run's cost as a function of factors, such as its steps, its prompt's size and the share that missed the cache.

The factors are chosen so that one change in an agent moves one of them. More steps carry more tokens, but leave the
tokens *per step* as they were. So each factor can be searched alone, and a change is priced by setting its factor back
and working out the cost of the same runs again.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.profile import OTHER_NAMES
from tailstop_collector.analytics.explain.sample import Floats, Ints, Listed, Mask, Sample, ratio, sums

Kind = Literal["runs", "steps", "prompt", "tool_results", "tool_errors", "loops", "cache", "output", "price"]

MAX_TOOLS = 24  # told apart; the rest count as one with no name
KINDS: dict[str, Kind] = {
    "steps": "steps",  # in a run, less those that failed or looped
    "prompt": "prompt",  # tokens of the first prompt
    "messages": "prompt",  # tokens added for each step, as with the next three
    "context": "prompt",  # growth that the source cannot place
    "replies": "output",
    "results": "tool_results",
    "history": "tool_results",  # the share of what was added that later calls still carry
    "output": "output",  # tokens for each step
    "misses": "cache",  # the share of tokens sent before that were not read from the cache
    "cold_start": "cache",  # likewise, of the first prompt
    "errors": "tool_errors",  # dollars for each dollar of useful work, as with the next
    "loops": "loops",
    "price": "price",  # what its tokens cost, over what they would at the task's earlier prices
    "fees": "price",  # dollars for each step
}


@dataclass(eq=False)
class Factor:
    name: str
    level: Floats  # in each run
    base: Floats  # what the level is per, and so its weight in a mean; 0 where it is not known
    tool: str | None = None


Levels = dict[Factor, Floats]


class CostModel:
    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.factors: list[Factor] = []
        self._calls = sample.models.total("steps")  # those whose usage was reported
        self._add_waste()
        self._add_tokens()
        self._add_prices()

    def usd(self, changed: Levels, runs: Ints) -> Floats:
        """What these runs would have cost at other levels. With none changed, it is what they did cost."""

        def level(factor: Factor) -> Floats:
            return changed.get(factor, factor.level)[runs]

        def moved(factor: Factor) -> Floats:
            return ratio(level(factor), factor.level[runs], 1)

        longer = moved(self.steps)
        calls, first = self._calls[runs] * longer, self._first[runs] * moved(self._prompt)
        added, carried = self._added[runs], self._carried[runs]
        for factor, carries in self._growth.items():
            if factor in changed:
                more = (level(factor) - factor.level[runs]) * self._gaps[runs]
                added, carried = added + more, carried + more * carries[runs]
        added, carried = added * longer, carried * longer**2 * moved(self._history)
        tokens = level(self._prompt) * calls + carried
        unread = added + level(self._cold_start) * first + level(self._misses) * np.maximum(tokens - added - first, 0)
        read_rate, premium, output_rate = self._rates[:, runs]
        usual = tokens * read_rate + unread * premium + level(self._output) * calls * output_rate
        usd = usual * self._fit[runs] * moved(self._price) + level(self._fees) * self._fees.base[runs] * longer
        more_waste = sum(level(one) - one.level[runs] for one in self.wastes if one in changed)
        return np.asarray((usd + self._unknown[runs] * longer) * (1 + more_waste * self._useful_share[runs]))

    def _add(self, name: str, amount: Floats, base: Floats, tool: str | None = None) -> Factor:
        self.factors.append(factor := Factor(name, ratio(amount, base), base, tool))
        return factor

    def _add_waste(self) -> None:
        """A failing call that is repeated is both an error and a loop. It counts as an error."""
        sample, waste = self.sample, self.sample.waste
        failed, looped = waste.is_of("tool_errors"), waste.is_of("loops")
        errors = waste.total("nanos", failed) / NANOS_PER_USD
        repeated = waste.total("nanos", looped) / NANOS_PER_USD
        self._is_loop = is_loop = repeated > 2 * errors
        loops = (repeated - errors) * is_loop
        lost_steps = np.maximum(waste.total("steps", failed), waste.total("steps", looped) * is_loop)
        self.steps = self._add("steps", np.maximum(sample.steps - lost_steps, sample.steps > 0), np.ones(sample.size))
        useful = np.maximum(sample.usd - errors - loops, ratio(sample.usd, sample.steps) / 10) * (self._calls > 0)
        self._useful_share = ratio(useful, np.maximum(sample.usd, useful + errors + loops))
        self.wastes = [self._add("loops", loops, useful)]
        for tool, [nanos] in self._by_tool(waste, failed, "subject", ["nanos"]):
            self.wastes.append(self._add("errors", nanos / NANOS_PER_USD, useful * self._in_tasks_with(nanos), tool))

    def _add_tokens(self) -> None:
        sample, parts, calls = self.sample, self.sample.parts, self._calls
        fields = ["added_tokens", "carried_tokens"]
        self._first, prompts = (parts.total(field, parts.is_of("prompt")) for field in fields)
        self._prompt = self._add("prompt", prompts, calls)
        self._output = self._add("output", sample.models.total("output_tokens"), calls)
        sources: list[tuple[str, str | None, list[Floats]]] = [
            (kind, None, [parts.total(field, parts.is_of(kind)) for field in fields])
            for kind in ("messages", "replies")
        ]
        sources += [("results", *one) for one in self._by_tool(parts, parts.is_of("tool_results"), "tool", fields)]
        unplaced = np.maximum(sample.models.total("input_tokens") - parts.total("carried_tokens"), 0)
        sources.append(("context", None, [ratio(2 * unplaced, calls), unplaced]))
        self._added, self._carried = np.sum([tokens for _, _, tokens in sources], axis=0)
        self._gaps = np.maximum(self.steps.level - 1, self._added > 0) * (calls > 0)
        usual_carries = np.where(self._added > 0, ratio(self._carried, self._added), calls / 2)
        self._growth: Levels = {}  # how many calls carry a token of each source
        for name, tool, (added, carried) in sources:
            # A failed step adds a reply but hardly a result. What a loop adds is the loop's.
            gaps = (self._gaps if name == "results" else np.maximum(calls - 1, added > 0)) * ~self._is_loop
            factor = self._add(name, added, gaps * self._in_tasks_with(added), tool)
            self._growth[factor] = np.where(added > 0, ratio(carried, added), usual_carries)
        self._history = self._add("history", self._carried, self._added * calls / 2)
        tokens = prompts + self._carried
        missed = np.maximum(tokens - sample.models.total("cache_read_tokens") - self._added, 0)
        cold, known = np.minimum(missed, self._first), self._in_tasks_with(sample.reports_cache)
        self._misses = self._add("misses", missed - cold, np.maximum(tokens - self._added - self._first, 0) * known)
        self._cold_start = self._add("cold_start", cold, self._first * known)

    def _add_prices(self) -> None:
        sample, models = self.sample, self.sample.models
        tokens, output = models.total("input_tokens"), models.total("output_tokens")
        unread = tokens - models.total("cache_read_tokens")
        input_usd, output_usd, uncached_usd = (
            models.total(f"{name}_nanos") / NANOS_PER_USD for name in ("input", "output", "uncached")
        )
        telling = sample.reports_cache | ~self._in_tasks_with(sample.reports_cache)
        read_rate = self._earlier_rate((input_usd - uncached_usd) * telling, tokens * telling)
        premium = self._earlier_rate(uncached_usd, unread * telling)
        output_rate = self._earlier_rate(output_usd, output)
        self._rates = np.array([read_rate, premium, output_rate])
        paid = np.minimum(input_usd + output_usd, sample.usd)
        self._price = self._add("price", paid, tokens * read_rate + unread * premium + output * output_rate)
        has_parts = np.bincount(sample.parts.run, minlength=sample.size) > 0
        fees = np.where(sample.usd - paid > sample.usd * 1e-6, sample.usd - paid, 0)
        self._fees = self._add("fees", fees, sample.steps * has_parts * self._in_tasks_with(fees))
        # `_fit` scales the formula to what each run's tokens did cost, and `_unknown` is whatever is still left.
        everything = np.arange(sample.size)
        self._fit, self._unknown = np.ones(sample.size), np.zeros(sample.size)
        self._fit = ratio(paid, self.usd({}, everything) - self._fees.level * self._fees.base)
        self._unknown = sample.usd - self.usd({}, everything)

    def _earlier_rate(self, usd: Floats, tokens: Floats) -> Floats:
        """For each run, its task's rate before the change; or after it, if there was none."""
        sample = self.sample
        cell, size = sample.task * 2 + sample.after, sample.counts.size
        paid, used = (sums(cell, values * sample.weight, size).reshape(-1, 2) for values in (usd, tokens))
        rates = ratio(paid, used)
        return np.where(used[:, 0] > 0, rates[:, 0], rates[:, 1])[sample.task]

    def _in_tasks_with(self, amount: Floats | Mask) -> Mask:
        return (np.bincount(self.sample.task, amount, len(self.sample.tasks)) > 0)[self.sample.task]

    def _by_tool(
        self, listed: Listed, chosen: Mask, name_field: str, fields: list[str]
    ) -> list[tuple[str | None, list[Floats]]]:
        names, codes = listed.names(name_field)
        spent = sums(codes, listed.numbers("nanos") * chosen * self.sample.weight[listed.run], len(names))
        named = [one for one in np.argsort(-spent) if spent[one] > 0 and names[one] not in ("", OTHER_NAMES)]
        named = named[:MAX_TOOLS]
        places = np.full(len(names), len(named))
        places[named] = np.arange(len(named))
        cell, shape = places[codes] * listed.size + listed.run, (len(named) + 1, listed.size)
        tables = [sums(cell, listed.numbers(field) * chosen, shape[0] * shape[1]).reshape(shape) for field in fields]
        tools = [*(names[one] for one in named), None]
        return [(tool, [table[place] for table in tables]) for place, tool in enumerate(tools)]
