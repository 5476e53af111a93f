"""Which context a call goes on with, and what has entered or left that context since its last call.

The provider's counts give the growth between two calls exactly. It is shared out by size among what came between them:
the reply, the tools' results and other messages. A guard measures those and says how the history was edited. For other
sources the reply's size is its output, and a context that has shrunk was trimmed from its oldest end or summarised.
"""

from collections.abc import Sequence

from tailstop.core.contexts import Context, Result
from tailstop.core.events import Prompt, Step, ToolCall

TOKENS_PER_CHAR = 0.25
LARGE_RESULT_TOKENS = 2500
FRAMING_TOKENS = 40  # the most that a message or a call adds to its text
SUMMARISED_BELOW = 1 / 3  # of its tokens; a history that shrinks further was replaced, not trimmed

# How sure it is that a call goes on with a context, best first.
_KNOWN, _GROWN, _MOVED, _SHRUNK, _UNRELATED = range(5)


def context_of(contexts: Sequence[Context], step: Step, prompt: Prompt | None) -> Context | None:
    if len(contexts) == 1:
        return None if _relation(contexts[0], step, prompt) == _UNRELATED else contexts[0]
    best, least = None, (_UNRELATED, 0)
    for context in reversed(contexts):
        if (relation := _relation(context, step, prompt)) <= least[0]:
            rank = relation, abs(step.context_tokens - context.tokens - _expected(context))
            if rank < least:
                best, least = context, rank
    return best


def context_asking(contexts: Sequence[Context], call: ToolCall) -> Context:
    """The one that is to get the call's result."""

    def distance(context: Context) -> tuple[bool, int]:
        return (context.agent, context.worker) != (call.agent, call.worker), abs(call.start_ns - context.end_ns)

    return min(reversed(contexts), key=distance)


def is_replaced(context: Context, step: Step, prompt: Prompt | None) -> bool:
    """Whether the call has the context's prompt and none of its history, as after a compaction."""
    if prompt and prompt.edit:
        return prompt.edit == "replaced"
    fixed = context.segments[0].tokens
    history = step.context_tokens - fixed
    if context.compaction or (prompt and not prompt.follows):
        return True
    return (
        history < SUMMARISED_BELOW * (context.tokens - fixed) and not 0.5 <= history / (_expected(context) or 1) <= 1.5
    )


def grow(context: Context, step: Step, prompt: Prompt | None, sees_tools: bool) -> tuple[int, int]:
    """Brings the segments up to the call's prompt. Gives the tokens that were kept, and those of the new results.

    A source that shows neither tool calls nor messages leaves it open which of the two the growth was.
    """
    kept = context.tokens
    if prompt and context.prompt and prompt.fixed_chars != context.prompt.fixed_chars:
        first = context.segments[0]
        change = max(round((prompt.fixed_chars - context.prompt.fixed_chars) * TOKENS_PER_CHAR), -first.tokens)
        context.resize(first, change)
        kept += change
    growth = step.context_tokens - kept
    if growth < 0 or (prompt and prompt.edit in ("dropped", "rewritten")):
        history = kept - min(context.segments[0].tokens, step.context_tokens)
        gone = max(min(_expected(context, prompt) - growth, history), -growth, 0)
        context.drop(gone, results_first=prompt is not None and prompt.edit == "rewritten")
        kept, growth = kept - gone, growth + gone
    if prompt and prompt.reply_chars + prompt.result_chars + prompt.message_chars:
        reply, results = _share_measured(context, prompt, growth)
    else:
        reply, results = _share_guessed(context, step, growth)
    context.add("replies", "", reply)
    if len(context.results) == 1:
        _add_result(context, context.results[0], results)
    elif results:
        _add_results(context, results)
    if messages := growth - reply - results:
        context.add("messages" if prompt or sees_tools or step.user_message else "other", "", messages)
    return kept if kept < context.tokens else context.tokens, results


def _relation(context: Context, step: Step, prompt: Prompt | None) -> int:
    if prompt and context.prompt:
        if prompt.follows and prompt.follows == context.prompt.reply:
            return _KNOWN
        if prompt.system != context.prompt.system:
            return _UNRELATED
    if 2 * step.start_ns < context.start_ns + context.end_ns:  # they ran side by side
        return _UNRELATED
    growth = step.context_tokens - context.tokens
    alike = step.worker == context.worker and step.agent == context.agent and step.model == context.model
    afresh = prompt is not None and prompt.edit == "replaced"  # it holds no reply
    if afresh and (context.tools_asked or not context.results):
        has_grown = False
    elif growth == 0 and alike:
        return _GROWN
    elif context.results:
        has_grown = 2 * growth >= context.reply_tokens or (growth > 0 and 2 * growth >= _result_tokens(context.results))
    else:
        has_grown = growth > 0 and 2 * growth >= context.reply_tokens
    if has_grown and alike:
        return _GROWN
    if has_grown and step.depth == context.depth and growth <= 2 * _expected(context) + context.tokens // 2:
        return _MOVED  # to another model, or to another agent by a handoff
    return _SHRUNK if alike and context.calls > 1 and step.context_tokens >= context.segments[0].tokens else _UNRELATED


def _result_tokens(results: list[Result]) -> int:
    chars = 0
    for result in results:
        chars += result.chars or 0
    return int(chars * TOKENS_PER_CHAR)


def _expected(context: Context, prompt: Prompt | None = None) -> int:
    """The growth, if nothing were taken out."""
    if prompt:
        reply = min(prompt.reply_chars * TOKENS_PER_CHAR, _longest_reply(context))
        return round(reply + (prompt.result_chars + prompt.message_chars) * TOKENS_PER_CHAR)
    return context.reply_tokens + _result_tokens(context.results)


def _longest_reply(context: Context) -> int:
    """A reply's size in a request overstates it when it holds signed or encrypted reasoning."""
    return context.reply_tokens + context.reasoning_tokens + FRAMING_TOKENS * (1 + context.tools_asked)


def _share_measured(context: Context, prompt: Prompt, growth: int) -> tuple[int, int]:
    """The reply's tokens and the results'. The rest are messages."""
    others = prompt.result_chars + prompt.message_chars
    if not prompt.reply_chars:  # the provider holds the reply
        reply = min(context.reply_tokens + context.reasoning_tokens, max(growth - int(others * TOKENS_PER_CHAR), 0))
    else:
        reply = min(growth * prompt.reply_chars // (prompt.reply_chars + others), _longest_reply(context))
    if not others:
        return growth, 0
    if context.results and not prompt.result_chars:  # its tools' results come back as messages
        return reply, min(growth - reply, _result_tokens(context.results))
    return reply, (growth - reply) * prompt.result_chars // others


def _share_guessed(context: Context, step: Step, growth: int) -> tuple[int, int]:
    reply, sized = context.reply_tokens if context.reply_tokens < growth else growth, _result_tokens(context.results)
    if context.reasoning_tokens and growth - reply - context.reasoning_tokens >= 0.75 * sized:  # it was kept
        reply += context.reasoning_tokens
    elif growth - reply < 0.75 * sized <= growth:  # some of the output was reasoning that was not counted apart
        reply = max(growth - sized, 0)
    if not (context.results or context.tools_asked):
        return reply, 0
    if sized and step.user_message not in (0, context.user_message):
        return reply, min(growth - reply, sized)
    return reply, growth - reply


def _add_results(context: Context, tokens: int) -> None:
    results = context.results
    if not results or any(result.chars is None for result in results):
        tool = results[0].tool if len({result.tool for result in results}) == 1 else ""
        context.add("failed_result" if results and all(one.failed for one in results) else "result", tool, tokens)
    else:
        sizes = [(result.chars or 0) + FRAMING_TOKENS for result in results]
        left = sum(sizes)
        for result, size in zip(results, sizes, strict=True):
            share = tokens * size // left
            _add_result(context, result, share)
            tokens, left = tokens - share, left - size


def _add_result(context: Context, result: Result, tokens: int) -> None:
    if result.failed:
        context.add("failed_result", result.tool, tokens)
    elif tokens <= LARGE_RESULT_TOKENS:
        context.add("result", result.tool, tokens)
    else:
        context.add("result", result.tool, LARGE_RESULT_TOKENS)
        context.add("excess", result.tool, tokens - LARGE_RESULT_TOKENS)
