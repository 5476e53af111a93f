"""A request's transcript: what it is known by, and what has happened since the model last spoke."""

import time
from array import array
from collections.abc import Sequence

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from tailstop.coding_clis import BY_NAME
from tailstop.core import fingerprints
from tailstop.core.events import ToolCall
from tailstop.core.tool_dedupe import TRANSCRIPT, Report
from tailstop.guard.memory import HeldContext, LastReply
from tailstop.guard.scope import Scope
from tailstop.providers.json_body import MEDIA
from tailstop.providers.types import Format, Message, Request, RequestedCall, Result

UNIQUE_ID_LENGTH = 16  # local servers number their tool calls from call_0 in every conversation
LONGEST_TAIL = 256


def key_of(*parts: object) -> int:
    """63 bits, the same in every process."""
    return xxh3_64_intdigest(repr(parts).encode()) >> 1


def chain(digests: Sequence[int]) -> int:
    return xxh3_64_intdigest(array("Q", digests)) >> 1


def pieces_of(request: Request) -> list[Raw]:
    return [request.tools, request.system, *request.messages]


def digests_of(request: Request) -> list[int]:
    pieces = pieces_of(request)
    return list(map(xxh3_64_intdigest, map(_unmarked, pieces) if request.cache_marks else pieces))


def _unmarked(piece: Raw) -> bytes:
    """Clients move their cache marks to the end of the transcript with each call."""
    first, *rest = bytes(piece).split(b'"cache_control"')
    for after in rest:
        before, after = first.rstrip(), after.partition(b"}")[2]
        first = before[:-1] + after if before.endswith(b",") else before + after.lstrip(b", ")
    return first


def reply_key(text: str, asked: list[RequestedCall]) -> int:
    """Equal for a reply and for the copy of it that a client puts into its next request."""
    for call in asked:
        text = f"{text.strip()}\0{call.id}\0{call.name}"
    return xxh3_64_intdigest(text.strip().encode(errors="replace")) >> 1


class Transcript:
    def __init__(self, wire: Format, request: Request) -> None:
        self.request = request
        self.digests = digests_of(request)
        self.key = key_of(chain(self.digests), request.continues) if request.continues else chain(self.digests)
        self._wire = wire
        self.tail: list[Message] = []  # the last reply, and all that follows it
        if wire.transcript_field:
            self._read_to_last_reply()
        self.asked: list[RequestedCall] = []
        self.results: list[Result] = []
        text = ""
        for message in self.tail:
            self.asked += message.asked
            self.results += message.results
            text += message.text if message.role == "assistant" else ""
        replied = bool(self.tail) and self.tail[0].role == "assistant"
        self.reply = reply_key(text, self.asked) if replied else 0
        self.earlier = chain(self.digests[: len(self.digests) - len(self.tail)]) if replied else 0

    @property
    def takes_advice(self) -> bool:
        """Nothing may follow a reply that the model is to continue, or come between a call and its result."""
        if not self.tail or self.tail[-1].role not in ("user", "tool") or len(self.results) < len(self.asked):
            return False
        added = zip(self.request.messages[-len(self.tail) :], self.tail, strict=True)
        return all(self._wire.takes_advice(raw) for raw, message in added if message.asked)

    def user_text(self, one_off: bool) -> str:
        """All that the user has added since the last reply, or said before a reply that the model is to continue.

        `one_off`: the reply has no tool call. If nothing came before, its subject may be in the system prompt.
        """
        raws = self.request.messages
        start = len(raws) - len(self.tail)
        added = list(zip(raws[start:], self.tail, strict=True))
        if start and added and self.tail[-1].role == "assistant":
            added = [(raws[start - 1], self._message(raws[start - 1]))]
        whole = one_off and bool(added) and not self.earlier and not self.request.continues
        texts = [bytes(self.request.system).decode(errors="replace")] if whole else []
        for raw, message in added:
            if message.role in ("user", "tool") or (whole and message.role == "system"):
                texts.append(message.text)
                texts.append(
                    str(xxh3_64_intdigest(_unmarked(raw))) if message.role != "tool" and MEDIA.search(raw) else ""
                )
        return "".join(dict.fromkeys(texts))

    def widen(self, earlier: list[int]) -> None:
        """Some clients put each result right after its call, so one reply's calls can lie further back."""
        unread = len(self.digests) - len(self.tail) - len(earlier)
        if 0 < unread <= LONGEST_TAIL and self.digests[: len(earlier)] == earlier:
            end = len(self.request.messages) - len(self.tail)
            between = [self._message(raw) for raw in self.request.messages[end - unread : end]]
            self.asked = [call for message in between for call in message.asked] + self.asked
            self.results = [result for message in between for result in message.results] + self.results
            self.tail = between + self.tail

    def tool_calls(self, asked_earlier: Sequence[RequestedCall] = ()) -> list[tuple[RequestedCall, Result]]:
        """A result finds its call by id, or else by name and order."""
        waiting, pairs = [*asked_earlier, *self.asked], []
        for result in self.results:
            alike = (call for call in waiting if (call.id == result.id if result.id else call.name == result.name))
            if call := next(alike, None):
                waiting.remove(call)
            pairs.append((call or RequestedCall(result.id, result.name, None), result))
        return pairs

    def _read_to_last_reply(self) -> None:
        for raw in reversed(self.request.messages[-LONGEST_TAIL:]):
            message = self._message(raw)
            if self.tail and self.tail[-1].role == "assistant" and message.role != "assistant":
                break
            self.tail.append(message)
        self.tail.reverse()

    def _message(self, raw: Raw) -> Message:
        try:
            return self._wire.message(raw)
        except ValueError:
            return Message("system")


def brings_prompt(transcript: Transcript | None, scope: Scope) -> bool:
    """Whether a person has added to a coding CLI's conversation. Its calls on the side have no earlier reply."""
    if not transcript or scope.depth or not (transcript.earlier or transcript.request.continues):
        return False
    is_prompt = BY_NAME[scope.cli].is_prompt
    return any(is_prompt(message.text) for message in transcript.tail if message.role in ("user", "tool"))


class SeenCall(Struct, gc=False):
    """A tool call and its result, as a transcript shows them."""

    report: Report
    call: RequestedCall
    result: Result


def tool_calls_in(
    transcript: Transcript, scope: Scope, last: LastReply | None, held: HeldContext | None
) -> list[SeenCall]:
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
        event.result = fingerprints.of_result(result.text, result.failed, call.arguments)
        event.result_chars = len(result.text)
        unique = call.id if len(call.id) >= UNIQUE_ID_LENGTH else (transcript.earlier, transcript.reply, scope.worker)
        key = key_of(unique, index, event.arguments, place)
        seen.append(SeenCall(Report(event, key, TRANSCRIPT), call, result))
    return seen
