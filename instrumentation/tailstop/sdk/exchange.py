"""One HTTP request to a model, driven through the guard. An integration supplies the library's side as a Wire."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from tailstop.guard import AGAIN, Call, Go, Refusal, Wait
from tailstop.sdk import context, tasks
from tailstop.sdk.bodies import AsyncBody, Body
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.outgoing import sending
from tailstop.sdk.watchdog import Watchdog, in_garbage_collector, next_check

R = TypeVar("R")  # the library's response


class Wire(Protocol[R]):
    """For an async library, `send` and what `closer` gives are coroutine functions, and `chunks` is async."""

    def send(self, go: Go, seconds: float | None) -> Any: ...

    def never_sent(self, error: BaseException) -> bool: ...

    def head(self, response: R) -> tuple[int, Mapping[str, str], bool]:
        """The status, the headers, and whether `chunks` has undone the content encoding."""

    def chunks(self, response: R) -> Any: ...

    def closer(self, response: R) -> Callable[[], Any]:
        """What gives back or drops the connection, whatever `relay` does to the response later."""

    def hang_up(self, response: R) -> Callable[[], None] | None:
        """What ends a blocking read from another thread. It must not keep the response alive."""

    def replay(self, response: R, body: bytes, altered: bool) -> R:
        """The response, which we have read and closed, as if it were untouched."""

    def relay(self, response: R, body: Any, altered: bool) -> R:
        """The response, reading from this Body or AsyncBody."""

    def refuse(self, refusal: Refusal) -> R: ...

    def broken(self, reason: str) -> Exception:
        """What the library raises when a reply ends early."""


class Exchange:
    def __init__(self, watchdog: Watchdog, remote: bool, frame: context.Frame, call: Call) -> None:
        self.call = call
        self.remote = remote
        self.check_at = 0.0
        self.refusal: Refusal | None = None  # why the call was cut
        self.interrupt: Callable[[], None] | None = None
        self._frame = frame
        self._watchdog = watchdog
        self._lock = threading.RLock()  # the watchdog's thread checks the call while the application's feeds it
        self._settled = False
        self._pid = os.getpid()

    def send(self, wire: Wire[R]) -> R:
        while True:
            while isinstance(answer := self._admit(), Wait):
                self._sleep(answer.seconds)
            reply = answer if isinstance(answer, Refusal) else self._attempt(wire, answer)
            if reply is not AGAIN:
                return self._hand_over(wire, reply)

    async def asend(self, wire: Wire[R]) -> R:
        while True:
            try:
                while isinstance(answer := await tasks.ask(self.remote, self._admit), Wait):
                    await tasks.sleep(answer.seconds)
            except BaseException as error:
                await tasks.ask(self.remote, self.fail, error, False)
                raise
            reply = answer if isinstance(answer, Refusal) else await self._aattempt(wire, answer)
            if reply is not AGAIN:
                return self._hand_over(wire, reply)

    def feed(self, chunk: bytes) -> bytes:
        with self._lock:
            return b"" if self._settled else self.call.feed(chunk)

    def check(self) -> None:
        """The watchdog's. A call that it cannot end is left to bring its usage, or to reach its timeout."""
        if self.interrupt:
            self.check_now()

    def check_now(self) -> None:
        with self._lock:
            if self._settled:
                return
            self.refusal = self.call.check()
            self.check_at = next_check(self.call.seconds_left())
            if self.refusal:
                self._mark_settled()
                if self.interrupt:
                    self.interrupt()

    def finish(self) -> tuple[bytes, Any]:
        """The end of the reply that the guard held back, and None, a Refusal or AGAIN."""
        with self._lock:
            if self._settled:
                return b"", self.refusal
            self._mark_settled()
            return self.call.drain(), self.call.finish()

    def fail(self, error: BaseException, sent: bool = True) -> Refusal | None:
        """The refusal to show in place of the error, if there is one."""
        with self._lock:
            if not self._settled:
                self._mark_settled()
                self.refusal = self.call.fail(error, sent)
            return self.refusal if isinstance(error, Exception) else None

    def abandon(self) -> None:
        if self._settled or self._pid != os.getpid():
            return
        if in_garbage_collector():
            self.abandon_soon()
        else:
            self.finish()

    def abandon_soon(self) -> None:
        if not self._settled and self._pid == os.getpid():
            self._watchdog.soon(self.finish)

    def last_words(self, wire: Wire[Any], refusal: Refusal) -> bytes:
        """What ends a reply that the application has begun to read."""
        self._stop_the_block(refusal)
        if not refusal.event:
            raise wire.broken(refusal.reason)
        return refusal.event

    def _admit(self) -> Go | Wait | Refusal:
        with self._lock:
            answer = self.call.admit()
            if isinstance(answer, Go):
                self._settled, self.interrupt = False, None
                self.check_at = next_check(self.call.seconds_left())
                self._watchdog.watch(self)
            return answer

    def _sleep(self, seconds: float) -> None:
        try:
            time.sleep(seconds)
        except BaseException as error:
            self.fail(error, sent=False)
            raise

    def _mark_settled(self) -> None:
        self._settled = True
        self._watchdog.forget(self)

    def _attempt(self, wire: Wire[R], go: Go) -> Any:
        response, token = None, sending.set(True)
        try:
            response = wire.send(go, self.call.seconds_left())
            self.interrupt = wire.hang_up(response)
            if not self._reads_whole(wire, response):
                return self._relay(wire, response, Body)
            body = b"".join([self.feed(chunk) for chunk in wire.chunks(response)])
        except BaseException as error:
            refusal = self.fail(error, sent=not wire.never_sent(error))
            if response is not None:
                wire.closer(response)()
            if refusal is None:
                raise
            return refusal
        finally:
            sending.reset(token)
        rest, ending = self.finish()
        wire.closer(response)()
        return wire.replay(response, body + rest, self.call.alters_reply) if ending is None else ending

    async def _aattempt(self, wire: Wire[R], go: Go) -> Any:
        response, token = None, sending.set(True)
        try:
            with tasks.Cancellable() as stretch:
                self.interrupt = stretch.interrupt
                response = await wire.send(go, self.call.seconds_left())
                if not self._reads_whole(wire, response):
                    return self._relay(wire, response, AsyncBody)
                body = b"".join([self.feed(chunk) async for chunk in wire.chunks(response)])
        except GeneratorExit:  # its loop has gone, and nothing can be awaited
            self.abandon_soon()
            raise
        except BaseException as error:
            try:
                refusal = await tasks.ask(self.remote, self.fail, error, not wire.never_sent(error))
            finally:
                if response is not None:
                    await wire.closer(response)()
            if refusal is None:
                raise
            return refusal
        finally:
            with suppress(ValueError):
                sending.reset(token)
        rest, ending = await tasks.ask(self.remote, self.finish)
        await wire.closer(response)()
        return wire.replay(response, body + rest, self.call.alters_reply) if ending is None else ending

    def _reads_whole(self, wire: Wire[R], response: R) -> bool:
        status, headers, decoded = wire.head(response)
        with self._lock:
            if self._settled:
                raise tasks.Interrupted
            whole = self.call.respond(status, headers, decoded)
        return whole or (not self.call.streaming and "json" in headers.get("content-type", ""))

    def _relay(self, wire: Wire[R], response: R, kind: "type[Body[R]] | type[AsyncBody[R]]") -> R:
        return wire.relay(response, kind(self, wire, response), self.call.alters_reply)

    def _hand_over(self, wire: Wire[R], reply: R | Refusal) -> R:
        if not isinstance(reply, Refusal):
            return reply
        self._stop_the_block(reply)
        return wire.refuse(reply)

    def _stop_the_block(self, refusal: Refusal) -> None:
        if refusal.killed and self._frame.stops:
            raise KillSignal(refusal)
