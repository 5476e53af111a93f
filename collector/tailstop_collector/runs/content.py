"""Content that is not on the span which it tells of: in log events, or in the steps around a tool call."""

from typing import NamedTuple

from msgspec import structs

from tailstop.core.fingerprints import of_arguments
from tailstop_collector.normalize.record import Record


class AnsweredCall(NamedTuple):
    tool: str
    arguments: int
    result: int
    result_chars: int | None

    def added_to(self, span: Record) -> Record:
        """A copy of this call's tool span, with what that lacks."""
        if span.result or not self.result:
            return structs.replace(span, arguments=self.arguments)
        return structs.replace(span, arguments=self.arguments, result=self.result, result_chars=self.result_chars)


def answered(step: Record, next_step: Record | None) -> list[AnsweredCall]:
    """A reply's tool calls, with their results if the next prompt has one for each."""
    count = len(step.asked)
    results, sizes = (next_step.answers[-count:], next_step.answer_chars[-count:]) if next_step else ((), ())
    return [
        AnsweredCall(
            *call, results[place] if len(results) == count else 0, sizes[place] if len(sizes) == count else None
        )
        for place, call in enumerate(step.asked)
    ]


def with_messages(step: Record, events: list[Record]) -> Record:
    """A copy of the step, with what the events tell and its own span does not."""
    events = sorted(events, key=lambda event: (event.start_ns, event.span_id))
    told = structs.replace(step)
    replies = (event for event in [step, *events] if event.tools_asked or event.reply or event.blank)
    if reply := next(replies, None):
        told.asked, told.tools_asked, told.reply, told.blank = reply.asked, reply.tools_asked, reply.reply, reply.blank
    if not (step.answers or step.user_message):
        replied = max((place for place, event in enumerate(events) if event.message == "assistant"), default=-1)
        added = [event for event in events[replied + 1 :] if not (event.message == "system" and told.tools_asked)]
        told.answers = tuple(answer for event in added for answer in event.answers)
        told.answer_chars = tuple(chars for event in added for chars in event.answer_chars)
        told.answer_chars = tuple(size for event in added for size in event.answer_chars)
        if said := [event.user_message for event in added if event.user_message]:
            told.user_message = said[0] if len(said) == 1 else of_arguments(said)
    return told
