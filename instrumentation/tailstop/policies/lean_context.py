"""Lean context: long tool results are capped, and stale ones give way to a stub or a summary.

A message's new form depends on nothing but itself and whether it is stale, so the start of the prompt stays the same,
and in the provider's cache, until the next block of steps goes stale.
"""

import pkgutil
from collections.abc import Callable

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from tailstop.core.format import count, plural
from tailstop.core.lru import LruCache
from tailstop.core.policies import LeanContext
from tailstop.core.prices import Rates
from tailstop.core.selectors import matches_any
from tailstop.errors import log
from tailstop.providers.json_body import encode, read_object
from tailstop.providers.types import Format, Request, Result, Role

SHORTEST_STALE_CHARS = 200  # below this a stub saves next to nothing
STUB_CHARS = 90
CACHE_BYTES = 64 << 20

Summariser = Callable[[str, str], str]


class Caching(Struct, frozen=True):
    """What a change to a prompt costs."""

    penalty: float = 0.0  # to write a token anew and not read it, in reads
    partial: bool = True  # the prompt before the change is still read from the cache

    @classmethod
    def of(cls, wire: Format, request: Request, rates: Rates) -> "Caching":
        if not request.cache_write or not rates.cache_read:
            return cls()
        written = rates.cache_write_1h if request.cache_write == "1h" else rates.cache_write
        return cls(written / rates.cache_read - 1, wire.caches_any_prefix)


class Outline(Struct, gc=False):
    role: Role
    tools: dict[str, str]  # the names of the tools that it calls, by the call's id
    results: list[int]  # their lengths


class ContextTrimmer:
    def __init__(self) -> None:
        self._outlines: LruCache[int, Outline] = LruCache(200_000)
        self._rewritten: LruCache[tuple[int, bool, str], tuple[Raw, int, int]] = LruCache(CACHE_BYTES)

    def apply(self, wire: Format, messages: list[Raw], policy: LeanContext, caching: Caching) -> tuple[list[Raw], str]:
        """The messages, and what was done to them, if anything."""
        digests = [xxh3_64_intdigest(raw) for raw in messages]
        outlines = [self._outline(wire, raw, digest) for raw, digest in zip(messages, digests, strict=True)]
        steps = _steps(outlines)
        stale_until = max(stale_steps(_weights(messages, outlines, steps, policy), policy, caching), default=0)
        lean, settings = list(messages), repr(policy)
        tools: dict[str, str] = {}
        changed, saved = {True: 0, False: 0}, 0
        for index, outline in enumerate(outlines):
            tools |= outline.tools
            stale = 0 < steps[index] <= stale_until
            longest = SHORTEST_STALE_CHARS if stale else policy.max_result_chars
            if longest and outline.results and max(outline.results) > longest:
                key = digests[index], stale, settings
                rewritten = self._rewritten.get(key) or _rewrite(wire, messages[index], tools, policy, stale)
                lean[index], results, characters = self._rewritten.put(key, rewritten, len(rewritten[0]) + 200)
                changed[stale] += results
                saved += characters
        done = [f"{plural(changed[False], 'result')} capped"] if changed[False] else []
        done += [f"{plural(changed[True], 'stale result')} replaced"] if changed[True] else []
        return lean, f"{', '.join(done)}, {count(saved)} characters fewer" if done else ""

    def _outline(self, wire: Format, raw: Raw, digest: int) -> Outline:
        if outline := self._outlines.get(digest):
            return outline
        try:
            message = wire.message(raw)
        except ValueError:
            return Outline("system", {}, [])
        tools, results = {call.id: call.name for call in message.asked}, [len(one.text) for one in message.results]
        return self._outlines.put(digest, Outline(message.role, tools, results))


def _weights(messages: list[Raw], outlines: list[Outline], steps: list[int], policy: LeanContext) -> list[list[int]]:
    """For each step from the first, its size in the prompt and how much of that would go if it were stale."""
    weights = [[0, 0] for _ in range(max(steps, default=0) + 1)]
    for raw, outline, step in zip(messages, outlines, steps, strict=True):
        weights[step][0] += len(raw)
        for length in outline.results:
            kept = min(length, policy.max_result_chars or length)
            weights[step][0] -= length - kept
            weights[step][1] += kept - STUB_CHARS if length > SHORTEST_STALE_CHARS else 0
    return weights[1:]


def stale_steps(weights: list[list[int]], policy: LeanContext, caching: Caching) -> list[int]:
    """The last stale step after each step. It begins at the run's start, so every request agrees with those before."""
    if (keep := policy.keep_steps) is None:
        return [0] * len(weights)
    found = []
    stale = exposed = removable = 0  # exposed: the part of the cached prompt that a change would have written anew
    for step, (size, _) in enumerate(weights, 1):
        removable += weights[step - keep - 1][1] if step > keep else 0
        payback = policy.payback_steps
        pays = payback is None or removable * payback >= caching.penalty * (exposed - removable)
        if pays and step - keep - stale >= policy.block_steps:
            exposed -= sum(size for size, _ in weights[stale : step - keep]) if caching.partial else removable
            stale, removable = step - keep, 0
        exposed += size
        found.append(stale)
    return found


def _steps(outlines: list[Outline]) -> list[int]:
    """For each message, how many replies the model had begun."""
    steps, step, replying = [], 0, False
    for outline in outlines:
        step += outline.role == "assistant" and not replying
        replying = outline.role == "assistant"
        steps.append(step)
    return steps


def _rewrite(wire: Format, raw: Raw, tools: dict[str, str], policy: LeanContext, stale: bool) -> tuple[Raw, int, int]:
    """The message, how many of its results changed, and by how many characters."""
    savings = []

    def rewrite(result: Result) -> str | None:
        tool = result.name or tools.get(result.id) or "the tool"
        if matches_any(tool, policy.exempt_tools):
            return None
        if stale and len(result.text) > SHORTEST_STALE_CHARS:
            text = _capped(_stand_in(tool, result, policy.summariser), policy.max_result_chars)
        else:
            text = result.text if result.media else _capped(result.text, policy.max_result_chars)
        if len(text) >= len(result.text):
            return None
        savings.append(len(result.text) - len(text))
        return text

    message = read_object(raw)
    wire.rewrite_results(message, rewrite)
    return Raw(encode(message)) if savings else raw.copy(), len(savings), sum(savings)


def _capped(text: str, most: int | None) -> str:
    if most is None or len(text) <= most:
        return text
    gap = f"\n[... shortened from {count(len(text))} characters ...]\n"
    half = (most - len(gap)) // 2
    return text[:half] + gap + text[-half:]


def _stand_in(tool: str, result: Result, summariser: str | Summariser | None) -> str:
    if summariser is not None:
        try:
            summarise = pkgutil.resolve_name(summariser) if isinstance(summariser, str) else summariser
            return "" + summarise(tool, result.text)
        except Exception:
            log.exception("The summariser failed on a result of %s, so a stub stands for that result", tool)
    return f"[An earlier result of {tool}, {count(len(result.text))} characters long, was removed to save space.]"
