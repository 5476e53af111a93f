"""What stored runs would have cost under a policy's `max_result_chars`, `keep_steps` or model.

Each run's contexts are followed again, with the same steps and the same replies. A step's prompt loses what the policy
would have taken out of it. It reads from the cache what it did read, but nothing after the first message that changed.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, takewhile

from msgspec import Struct, structs

from tailstop.core.config import Config
from tailstop.core.contexts import ORDERED_SEGMENTS, RESULTS, Context, Segment
from tailstop.core.events import NANOS_PER_USD, Billed, Event, Mark, Step, Usage
from tailstop.core.growth import TOKENS_PER_CHAR
from tailstop.core.policies import LeanContext, Routing, policy_for
from tailstop.core.prices import Prices, Served
from tailstop.core.profile import Profile
from tailstop.core.runs import RunSummary
from tailstop.core.selectors import matches_any
from tailstop.policies.lean_context import SHORTEST_STALE_CHARS, STUB_CHARS, Caching, stale_steps

NOTE = "The steps and replies are taken to stay the same. The effect on the answers is not measured."
TOGETHER = "together"


class WhatIf(Struct):
    setting: str  # `max_result_chars`, `keep_steps`, `model`, or all of them `together`
    runs: int = 0  # that its policies cover
    cost_usd: float = 0.0  # what those did cost
    saved_usd: float = 0.0  # below 0 when they would have cost more
    estimated: bool = False  # a model has no known price


class _Call(Struct, gc=False):
    step: Step
    billed: Billed
    added: int  # tokens, since its context's last call
    results: list[tuple[str, int]]  # among those: each one's tool and tokens
    result_tokens: int  # in its whole prompt


class WhatIfs:
    def __init__(self, config: Config) -> None:
        self._policies, self._prices = config.policies, Prices(config.prices)
        self._found: dict[str, WhatIf] = {}

    def add(self, run: RunSummary, events: Sequence[Event]) -> None:
        policy = policy_for(self._policies, run.task, run.labels, None)
        if not (policy and (settings := _settings(policy.context, policy.routing))):
            return
        contexts = _calls_by_context(events)
        for name, (lean, routing) in settings.items():
            what_if = self._found.setdefault(name, WhatIf(name))
            what_if.runs += 1
            what_if.cost_usd += run.cost_usd
            for calls in contexts:
                for call, (tokens, read) in zip(calls, _prompts(calls, lean), strict=True):
                    self._add_saving(what_if, call, tokens, read, routing)

    def results(self) -> list[WhatIf]:
        """`together` comes last, and only with more than one setting."""
        alone = [what_if for name, what_if in self._found.items() if name != TOGETHER]
        return [*alone, self._found[TOGETHER]] if len(alone) > 1 else alone

    def _add_saving(self, what_if: WhatIf, call: _Call, tokens: int, read: int, routing: Routing | None) -> None:
        step, billed = call.step, call.billed
        model = routing and (routing.agents.get(step.agent) or routing.model)
        if model and model != step.model:
            written = tokens - read if billed.cache_write_tokens else 0
            usage = Usage(tokens, billed.output_tokens, read, written, written * billed.long_cache)
            cost = self._prices.cost(Served(model), usage, step.start_ns)
            what_if.estimated |= cost.estimated
            nanos = sum(billed.cost_parts[:4]) - cost.nanos + cost.fees
        else:
            read_rate, unread_rate = _rates(billed)
            fewer_read = billed.cache_read_tokens - read
            nanos = round(fewer_read * read_rate + (billed.input_tokens - tokens - fewer_read) * unread_rate)
        what_if.saved_usd += nanos / NANOS_PER_USD


def _settings(
    lean: LeanContext | None, routing: Routing | None
) -> dict[str, tuple[LeanContext | None, Routing | None]]:
    routing = routing if routing and (routing.model or routing.agents) else None
    settings: dict[str, tuple[LeanContext | None, Routing | None]] = {}
    if lean and lean.max_result_chars:
        settings["max_result_chars"] = structs.replace(lean, keep_steps=None, summariser=None), None
    if lean and lean.keep_steps:
        settings["keep_steps"] = structs.replace(lean, max_result_chars=None), None
    if routing:
        settings["model"] = None, routing
    return settings and settings | {TOGETHER: (lean, routing)}


def _calls_by_context(events: Sequence[Event]) -> list[list[_Call]]:
    profile, followed = Profile(), dict[int, tuple[Context, Segment, list[_Call]]]()
    apart = []  # steps with no prompt that can be followed
    for event in events:
        if isinstance(event, Mark):
            continue
        profile.add(event)
        if not (isinstance(event, Step) and event.billed):
            continue
        if (context := profile.context_after(event)) is None:
            apart.append([_Call(event, event.billed, 0, [], 0)])
            continue
        _, last, calls = followed.get(id(context)) or (context, None, [])
        new = _segments_after(context, last)
        in_prompt = sum(segment.tokens for segment in context.segments if segment.source in RESULTS)
        calls.append(_Call(event, event.billed, sum(segment.tokens for segment in new), _results(new), in_prompt))
        followed[id(context)] = context, context.segments[-1], calls
    return [calls for *_, calls in followed.values()] + apart


def _segments_after(context: Context, last: Segment | None) -> list[Segment]:
    new = list(takewhile(lambda segment: segment is not last, reversed(context.segments)))[::-1]
    return new if last is None or len(new) < len(context.segments) else new[-ORDERED_SEGMENTS:]  # `last` was merged


def _results(segments: list[Segment]) -> list[tuple[str, int]]:
    results: list[tuple[str, int]] = []
    for segment in segments:
        if segment.source in RESULTS:
            start = results.pop()[1] if segment.source == "excess" and results else 0
            results.append((segment.tool, start + segment.tokens))
    return results


def _rates(billed: Billed) -> tuple[float, float]:
    """For a token that is read from the cache, and for one that is not."""
    fresh, _, written, *_ = billed.cost_parts
    read_rate, unread = billed.read_rate or 0.0, billed.input_tokens - billed.cache_read_tokens
    return read_rate, (fresh + written) / unread if unread > 0 else read_rate


def _prompts(calls: list[_Call], lean: LeanContext | None) -> Iterator[tuple[int, int]]:
    """Each call's input tokens under the policy, and those of them that it would read from the cache."""
    if lean is None:
        yield from ((call.billed.input_tokens, call.billed.cache_read_tokens) for call in calls)
        return
    capped, stubbed = zip(*(_savings(call, lean) for call in calls), strict=True)
    weights = [[call.added - cut, gone] for call, cut, gone in zip(calls, capped, stubbed, strict=True)]
    caching = _caching(calls)
    all_capped, all_stubbed = list(accumulate(capped)), list(accumulate(stubbed))
    stale_prefix = list(accumulate(size - gone for size, gone in weights))
    was_stale = was_removed = 0
    for place, (call, stale) in enumerate(zip(calls, [0, *stale_steps(weights[1:], lean, caching)], strict=True)):
        removed = min(all_capped[place] + all_stubbed[stale], call.result_tokens)
        tokens, read = call.billed.input_tokens - removed, max(call.billed.cache_read_tokens - was_removed, 0)
        if stale > was_stale:
            read = min(read, stale_prefix[was_stale if caching.partial else 0])
        yield tokens, min(read, tokens)
        was_stale, was_removed = stale, removed


def _savings(call: _Call, lean: LeanContext) -> tuple[int, int]:
    """The tokens that its new results lose at once, and those that they lose when they go stale."""
    capped = stubbed = 0
    for tool, tokens in call.results:
        if not matches_any(tool, lean.exempt_tools):
            kept = min(tokens, round(lean.max_result_chars * TOKENS_PER_CHAR)) if lean.max_result_chars else tokens
            capped += tokens - kept
            if tokens > SHORTEST_STALE_CHARS * TOKENS_PER_CHAR:
                stubbed += kept - round(STUB_CHARS * TOKENS_PER_CHAR)
    return capped, stubbed


def _caching(calls: list[_Call]) -> Caching:
    """As a guard would see it. A provider that bills writes caches only up to a request's marks."""
    cached = next((call.billed for call in calls if call.billed.cache_read_tokens), None)
    if cached is None:
        return Caching()
    read_rate, unread_rate = _rates(cached)
    return Caching(unread_rate / read_rate - 1 if read_rate else 0.0, partial=not cached.cache_write_tokens)
