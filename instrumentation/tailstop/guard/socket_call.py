"""One response on a WebSocket, taken through the same `ModelCall` as a call over HTTP.

A `ModelCall` sends its request and then pulls the reply. A socket pushes events instead, for several responses at once.
So this class is the call's Transport, and runs the call's flow by hand. It passes ledger operations on to the real
driver, and leaves the flow parked wherever it would send or read, until the next event comes.

The first event stands for the reply's headers. An error there is a rejected request, which costs nothing.
"""

import contextvars
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from tailstop import ledger
from tailstop.core.refusal import Refusal
from tailstop.guard.driver import Abandoned, Flow, Io, Need, Read, Sleep
from tailstop.guard.guard import Guard
from tailstop.guard.model_call import ModelCall
from tailstop.guard.request import ModelRequest
from tailstop.guard.scope import Scope
from tailstop.guard.transport import Edits, ReplyStream
from tailstop.providers.errors import ErrorReply

Head = tuple[int, Mapping[str, str]]
STREAM: Head = 200, {"content-type": "text/event-stream"}


class SocketClosed(Exception):
    pass


class SocketCall:
    """`started`: the server has begun the response by itself, so it is charged even if it is refused."""

    def __init__(self, guard: Guard, request: ModelRequest, scope: Scope, *, started: bool) -> None:
        self.refusal: Refusal | None = None  # for the socket to take and tell
        self.edits: Edits | None = None  # for the socket to take and send
        self.answered = self.over = False
        self.doomed = False  # it is to be ended at the socket's next tick
        self._started = started
        self._unheld: ledger.Admit | None = None
        self._chunks: deque[bytes | None] = deque()
        self._call = ModelCall(guard, request, scope, self._note_refusal)
        self._flow, self._context = self._life(), contextvars.copy_context()

    @property
    def scope(self) -> Scope:
        return self._call.scope

    def admit(self) -> Flow[None]:
        """Afterwards it has either `edits` or a `refusal`."""
        return self._advance(self._flow.send, None)

    def feed(self, event: bytes, *, last: bool) -> Flow[None]:
        self._chunks.append(b"data: %s\n\n" % event.replace(b"\n", b" ").replace(b"\r", b" "))
        if last:
            self._chunks.append(None)
        yield from self._resume(STREAM)

    def reject(self, status: int, headers: Mapping[str, str], error: bytes) -> Flow[None]:
        """If an edit of ours was the cause, the call has new `edits` afterwards."""
        self._chunks += error, None
        yield from self._resume((status, {**headers, "content-type": "application/json"}))

    def end(self, *, sent: bool = True) -> Flow[None]:
        """No more events will come, so what it used is estimated."""
        if self.answered:
            self._chunks.append(None)
            yield from self._resume(STREAM)
        elif not self.over:
            yield from self._advance(self._flow.throw, SocketClosed() if sent else Abandoned())

    def _life(self) -> Flow[None]:
        reply = yield from self._call.run(self)
        while isinstance(reply, ReplyStream) and (yield from reply.next_chunk()):
            pass

    def _resume(self, head: Head) -> Flow[None]:
        if not self.over:
            was_answered, self.answered = self.answered, True
            yield from self._advance(self._flow.send, self._chunks.popleft() if was_answered else head)

    def _advance(self, resume: Callable[[Any], Need], value: Any) -> Flow[None]:
        """Runs the call's flow until it ends, or waits for the server."""
        while True:
            try:
                need = self._context.run(resume, value)
            except (StopIteration, SocketClosed, Abandoned):
                self.over, self.edits = True, None
                return
            if isinstance(need, Read) and not self._chunks:
                return
            try:
                resume, value = self._flow.send, (yield from self._do(need))
            except GeneratorExit:
                raise
            except BaseException as error:
                resume, value = self._flow.throw, error
            else:
                if isinstance(need, Io) and need.function is not _leave_open:
                    return

    def _do(self, need: Need) -> Flow[Any]:
        if isinstance(need, Read):
            return self._chunks.popleft()
        if isinstance(need, Io):
            if need.function is not _leave_open:
                yield Sleep(0)  # a task that was cancelled while it waited for the ledger will send nothing
            return need.function()
        if isinstance(need, ledger.Settle) and self._unheld:
            need.unheld = self._unheld
        answer = yield need
        if self._started and isinstance(need, ledger.Admit) and not isinstance(answer, ledger.Admitted):
            self.refusal = answer.refusal if isinstance(answer, ledger.Rejected) else None
            self._unheld, answer = need, ledger.Admitted()
        return answer

    def _note_refusal(self, refusal: Refusal) -> None:
        self.refusal = refusal

    def _doom(self) -> None:
        self.doomed = True

    # As a Transport

    def send(self, edits: Edits, seconds: float | None) -> None:
        self.edits, self.answered = edits, False

    def never_sent(self, error: BaseException) -> bool:
        return False

    def head(self, response: Head) -> tuple[int, Mapping[str, str], bool]:
        return *response, True

    def chunks(self, response: Head) -> None:
        return None

    def closer(self, response: Head) -> Callable[[], None]:
        return _leave_open

    def hang_up(self, response: Head) -> Callable[[], None]:
        return self._doom

    def with_body(self, response: Head, body: bytes | ReplyStream, altered: bool) -> bytes | ReplyStream:
        return body

    def refuse(self, error: ErrorReply) -> ErrorReply:
        return error

    def broken(self, reason: str) -> Exception:
        return SocketClosed(reason)


def _leave_open() -> None:
    """The socket outlives the response."""
