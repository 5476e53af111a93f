"""A model call's content, put together from the log events that each hold a part of it."""

from msgspec import structs

from tailstop.core.fingerprints import of_arguments
from tailstop_collector.normalize.record import Record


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
        if not told.answers and (said := [event.user_message for event in added if event.user_message]):
            told.user_message = said[0] if len(said) == 1 else of_arguments(said)
    return told
