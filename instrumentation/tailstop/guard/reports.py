"""The tool calls that a request's transcript shows, for the ledger to count."""

import time

from msgspec import Struct

from tailstop.core import fingerprints
from tailstop.core.events import ToolCall
from tailstop.core.tool_dedupe import TRANSCRIPT, Report
from tailstop.guard.memory import Answered, Held
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import UNIQUE_ID_LENGTH, Transcript, key_of
from tailstop.providers.types import RequestedCall, Result


class Seen(Struct, gc=False):
    report: Report
    call: RequestedCall
    result: Result


def tool_calls_in(transcript: Transcript, scope: Scope, last: Answered | None, held: Held | None) -> list[Seen]:
    """`last` is the exchange that came before this request, as well as we know it."""
    if last:
        transcript.widen(last.digests)
    earlier = held.asked if held else []
    pairs = transcript.tool_calls([RequestedCall(call_id, name, None) for call_id, name, _ in earlier])
    now = time.time_ns()
    start_ns = min(last.end_ns, now) if last else now
    # Through a sliding window a stuck agent sends one request for ever. Only the reply between tells it from a retry.
    after = last.call_id if last and (last.reply, last.digests) == (transcript.reply, transcript.digests) else ""
    place = len(transcript.digests) - len(transcript.tail), transcript.request.continues, after
    held_arguments = {call_id: arguments for call_id, _, arguments in earlier}
    seen = []
    for index, (call, result) in enumerate(pairs):
        event = ToolCall(start_ns, now, scope.agent, scope.worker, scope.depth, call.name, failed=result.failed)
        event.arguments = fingerprints.of_arguments(call.arguments) or held_arguments.get(call.id, 0)
        event.result = fingerprints.of_result(result.text, result.failed)
        unique = call.id if len(call.id) >= UNIQUE_ID_LENGTH else (transcript.earlier, transcript.reply, scope.worker)
        key = key_of(unique, index, event.arguments, place)
        seen.append(Seen(Report(event, key, TRANSCRIPT), call, result))
    return seen
