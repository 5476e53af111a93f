"""Where a run's money went: one pass over its events, in bounded memory and with no text.

Each step goes on with a context or opens one (`growth.py`). Its input is paid by that context's segments
(`contexts.py`), and what it failed to read from the cache is a miss (`cache_misses.py`). `parts` and `waste` add the
segments up. Whatever cannot be placed, such as fees and steps whose usage is a guess, is the part `other`.
"""

from functools import partial
from operator import is_
from typing import Literal

from msgspec import Struct

from tailstop.core.cache_misses import SLACK_TOKENS, Miss, find_miss
from tailstop.core.contexts import RESULTS, Context, Result, Segment, totals
from tailstop.core.events import Billed, Step, ToolCall
from tailstop.core.growth import TOKENS_PER_CHAR, context_asking, context_of, grow, is_replaced

PartKind = Literal["prompt", "tool_results", "replies", "messages", "output", "other"]

MAX_CONTEXTS = 32  # followed at once
MAX_CONTEXTS_OF_AGENT = 12
MAX_RESULTS = 128  # between two steps
MAX_NAMES = 64  # of tools, and of models, that a run's figures tell apart
OTHER_NAMES = "(others)"

# Tuples, since the store takes these fastest.
Part = tuple[PartKind, str, int, int, int]  # kind, tool, tokens added, tokens summed over all calls, nanodollars
Waste = tuple[str, str, int, int]  # kind, the tool or the message's number, steps, nanodollars


class ModelSpend(Struct, array_like=True, gc=False):
    """Of the steps whose usage was reported."""

    steps: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    output_tokens: int = 0
    input_nanos: int = 0
    output_nanos: int = 0
    uncached_nanos: int = 0  # what its input cost above the price of a read, where the cache is reported


class Profile(Struct, array_like=True, gc=False):
    contexts: list[Context] = []  # the latest last
    closed: list[Segment] = []  # of contexts that are no longer followed
    models: dict[str, ModelSpend] = {}
    tools: list[str] = []
    lost: dict[tuple[str, str], tuple[int, int]] = {}  # steps and nanodollars, by kind of waste and its subject
    reports_cache: bool = False
    largest_result_tokens: int | None = None

    @property
    def cache_rate(self) -> float | None:
        tokens = read = 0
        for model in self.models.values():
            tokens, read = tokens + model.input_tokens, read + model.cache_read_tokens
        return read / tokens if self.reports_cache and tokens else None

    def add(self, event: Step | ToolCall) -> Miss | None:
        """Gives a step's cache miss, if it had one."""
        if isinstance(event, ToolCall):
            self._add_result(event)
        elif event.billed:
            return self._add_step(event, event.billed)
        return None

    def context_after(self, step: Step) -> Context | None:
        """That of the step which was added last. None if its prompt could not be followed."""
        return self.contexts[-1] if step.billed and 0 < step.context_tokens <= step.billed.input_tokens else None

    def segments(self) -> list[Segment]:
        """The run's totals, one for each source and tool."""
        return totals(self.contexts, self.closed)

    def parts(self, segments: list[Segment], cost_nanos: int) -> list[Part]:
        """They add up to `cost_nanos`."""
        parts: list[Part] = []
        places: dict[str, int] = {}
        for one in segments:
            source, nanos = one.source, round(one.nanos)
            if source == "other":
                continue
            if source == "prompt" or source == "replies" or source == "messages":
                parts.append((source, "", one.added, one.carried, nanos))
            elif (place := places.setdefault(one.tool, len(parts))) == len(parts):
                parts.append(("tool_results", one.tool, one.added, one.carried, nanos))
            else:
                _, _, added, carried, before = parts[place]
                parts[place] = "tool_results", one.tool, added + one.added, carried + one.carried, before + nanos
            cost_nanos -= nanos
        output_tokens = output_nanos = 0
        for model in self.models.values():
            output_tokens, output_nanos = output_tokens + model.output_tokens, output_nanos + model.output_nanos
        if output_tokens or output_nanos:
            parts.append(("output", "", output_tokens, output_tokens, output_nanos))
        if (rest := cost_nanos - output_nanos) > len(segments):
            parts.append(("other", "", 0, 0, rest))
        elif rest and parts:  # from rounding
            parts[0] = *parts[0][:4], parts[0][4] + rest
        return parts

    def waste(self, segments: list[Segment]) -> list[Waste]:
        """Cache misses, failed tool calls and large results."""
        lost = self.lost.copy()
        for one in segments:
            if one.source == "failed_result" or one.source == "excess":
                key = "large_results" if one.source == "excess" else "tool_errors", one.tool
                steps, nanos = lost.get(key, (0, 0))
                lost[key] = steps, nanos + round(one.nanos)
        return [(*key, *figures) for key, figures in lost.items()]

    def _add_result(self, call: ToolCall) -> None:
        if (chars := call.result_chars) is not None and chars * TOKENS_PER_CHAR > (self.largest_result_tokens or -1):
            self.largest_result_tokens = int(chars * TOKENS_PER_CHAR)
        if not (contexts := self.contexts):
            return
        tool = call.tool
        if tool not in self.tools:
            if len(self.tools) < MAX_NAMES:
                self.tools.append(tool)
            else:
                tool = OTHER_NAMES
        results = (contexts[0] if len(contexts) == 1 else context_asking(contexts, call)).results
        if len(results) < MAX_RESULTS:
            results.append(Result(tool, call.result_chars, call.failed))

    def _add_step(self, step: Step, billed: Billed) -> Miss | None:
        fresh_nanos, read_nanos, write_nanos, output_nanos, _ = billed.cost_parts
        read, unread_nanos = billed.cache_read_tokens, fresh_nanos + write_nanos
        unread = billed.input_tokens - read
        unread_rate = unread_nanos / unread if unread > 0 else 0.0
        model = self.models.get(step.model) or self._new_model(step.model)
        model.steps += 1
        model.input_tokens += billed.input_tokens
        model.cache_read_tokens += read
        model.output_tokens += billed.output_tokens
        model.input_nanos += unread_nanos + read_nanos
        model.output_nanos += output_nanos
        if billed.read_rate is not None:
            self.reports_cache = True
            if unread_rate > billed.read_rate:
                model.uncached_nanos += int(unread * (unread_rate - billed.read_rate))
        # Passes inside a call can bill more input than its prompt has. That is left to `other`.
        tokens = step.context_tokens
        if not 0 < tokens <= billed.input_tokens:
            return None
        context, kept = self._context_for(step, billed)
        miss = find_miss(context, step, billed, kept, unread_rate) if kept - read > SLACK_TOKENS else None
        if miss:
            self._lose(miss.cause, str(miss.message or ""), miss.nanos)
        _note_call(context, step, billed)
        context.pay(tokens - read if tokens > read else 0, read_nanos / read if read else 0.0, unread_rate)
        return miss

    def _context_for(self, step: Step, billed: Billed) -> tuple[Context, int]:
        """With segments that add up to the step's prompt, and the number of tokens that its last call had too."""
        contexts, prompt, tokens = self.contexts, billed.prompt, step.context_tokens
        if not contexts or (context := context_of(contexts, step, prompt)) is None:
            return self._open(step, tokens, tokens), 0
        results = context.results
        if results and results[0].failed and all(result.failed for result in results):
            self._lose("tool_errors", results[0].tool, context.cost_nanos)
            context.cost_nanos = 0
        if tokens < context.tokens and is_replaced(context, step, prompt):
            # The old one stays, since this may be only a call on the side.
            fixed = min(context.segments[0].tokens, tokens)
            context = self._open(step, fixed, 0)
            context.add("messages", "", tokens - fixed)
            return context, 0
        if context is not contexts[-1]:
            contexts.sort(key=partial(is_, context))
        kept, result_tokens = grow(context, step, prompt, len(self.tools) > 0)
        if results:
            if len(results) == 1 and results[0].chars is None:
                self.largest_result_tokens = max(self.largest_result_tokens or 0, result_tokens)
            results.clear()
        return context, kept

    def _open(self, step: Step, prompt_tokens: int, added: int) -> Context:
        contexts = self.contexts
        if len(contexts) >= MAX_CONTEXTS_OF_AGENT:
            self._make_room(step)
        prompt = Segment("prompt", "", added, prompt_tokens, 0, 0.0)
        contexts.append(context := Context(step.agent, step.worker, step.depth, [prompt]))
        return context

    def _make_room(self, step: Step) -> None:
        """Closes the oldest context that waits for no tool, or else the oldest."""
        contexts = self.contexts
        own = [other for other in contexts if other.worker == step.worker and other.agent == step.agent]
        if len(own) >= MAX_CONTEXTS_OF_AGENT or len(contexts) >= MAX_CONTEXTS:
            full = own if len(own) >= MAX_CONTEXTS_OF_AGENT else contexts
            idle = next((other for other in full if not (other.results or other.tools_asked)), full[0])
            contexts[:] = [other for other in contexts if other is not idle]
            self.closed = totals([idle], self.closed)

    def _new_model(self, name: str) -> ModelSpend:
        return self.models.setdefault(name if len(self.models) < MAX_NAMES else OTHER_NAMES, ModelSpend())

    def _lose(self, kind: str, subject: str, nanos: int) -> None:
        if len(self.lost) >= MAX_NAMES and (kind, subject) not in self.lost:
            subject = ""
        steps, before = self.lost.get((kind, subject), (0, 0))
        self.lost[kind, subject] = steps + 1, before + nanos


def kind_of(segment: Segment) -> str:
    return "tool_results" if segment.source in RESULTS else segment.source


def wasted_nanos(waste: list[Waste], cost_nanos: int) -> int:
    """In all. Failing calls are often a loop too, so only the larger of those two counts."""
    loops = errors = others = 0
    for kind, _, _, nanos in waste:
        if kind == "loops":
            loops += nanos
        elif kind == "tool_errors":
            errors += nanos
        else:
            others += nanos
    return min(max(loops, errors) + others, cost_nanos)


def _note_call(context: Context, step: Step, billed: Billed) -> None:
    context.agent, context.worker, context.model = step.agent, step.worker, step.model
    context.start_ns, context.end_ns, context.tokens = step.start_ns, step.end_ns, step.context_tokens
    context.cached_tokens = billed.cache_read_tokens + billed.cache_write_tokens
    context.reply_tokens = billed.output_tokens - billed.reasoning_tokens
    context.reasoning_tokens, context.tools_asked = billed.reasoning_tokens, step.tools_asked
    context.cost_nanos, context.user_message, context.compaction = step.cost_nanos, step.user_message, step.compaction
    context.prompt = billed.prompt
    if billed.read_rate is not None:
        context.read_rate = billed.read_rate
    if billed.cache_write_tokens:
        context.long_cache = billed.long_cache
