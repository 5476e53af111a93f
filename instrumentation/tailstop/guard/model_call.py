"""One model call, from the request to its settled cost. This file is the place to start reading.

A call is held, sent, read and settled:

1. `_admit` finds the call's run and asks the ledger to hold the most that the call can cost. The ledger may refuse,
   ask it to wait, lower its output limit, or give advice for the model.
2. `_attempt` sends the request and reads the reply. A stream is handed to the application, which reads it through
   `_next_chunk`.
3. `_end` ends every attempt, whether the reply was whole, broke, was closed or was cut. `_settle` then replaces the
   hold with what the call used, and writes the span. In two cases (see MOVES) the call is made again.

The methods are flows (see `driver.py`), and all HTTP goes through a Transport. So this file does not know whether it
runs in an SDK or in the gateway, or on an event loop.

The watchdog's thread looks for a kill meanwhile. It only notes the refusal and interrupts the wait. The lock makes sure
that exactly one thread ends the call, and is never held across a yield.
"""

import threading
import time
from collections.abc import Callable, Mapping
from enum import IntEnum, auto
from functools import partial
from typing import Any

from msgspec import structs

from tailstop import ledger
from tailstop.core.refusal import Refusal
from tailstop.core.reply_loops import StreamWatch
from tailstop.core.rules import LOOP, kills_loops
from tailstop.errors import report_own_fault
from tailstop.guard import charges, handover, states
from tailstop.guard.charges import AttemptEnd
from tailstop.guard.driver import Abandoned, Flow, Io, Read, Sleep
from tailstop.guard.fallbacks import Fallbacks
from tailstop.guard.guard import Guard
from tailstop.guard.plan import ESCALATION, CallPlan, plan_call
from tailstop.guard.request import ModelRequest
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import brings_prompt
from tailstop.guard.transport import Edits, OpenReply, ReplyStream, Transport, close_connection, sending
from tailstop.guard.watchdog import Interrupter, next_check_in
from tailstop.process import in_garbage_collector
from tailstop.providers import rejections
from tailstop.providers.errors import ErrorReply
from tailstop.providers.reading import Reading
from tailstop.providers.routes import find_route
from tailstop.providers.types import Reply


class CallState(IntEnum):  # which hashes faster than an Enum
    NEW = auto()
    HELD = auto()  # the ledger has set its cost aside
    SENT = auto()  # it waits for the reply's headers
    READING = auto()  # the guard reads the whole reply before the application sees any of it
    STREAMING = auto()  # the application reads the reply as it comes
    ENDED = auto()


NEW, HELD, SENT, READING, STREAMING, ENDED = CallState
MOVES = {
    NEW: {HELD},
    HELD: {SENT, ENDED},
    SENT: {READING, STREAMING, ENDED},
    READING: {ENDED},
    STREAMING: {ENDED},
    ENDED: {
        HELD,  # the provider rejected an edit of ours, so the request is held anew and sent without it
        NEW,  # the reply was cut at its share of a budget, so the call is admitted again and gets more
    },
}


def begin_call(
    guard: Guard,
    method: str,
    url: str,
    headers: Mapping[str, str],
    body: bytes,
    scope: Scope,
    *,
    api: str = "",
    on_refusal: Callable[[Refusal], None] = lambda refusal: None,
) -> "ModelCall | None":
    """None for a request that costs nothing or is not a model's. `on_refusal` may raise in place of the refusal."""
    route = find_route(method, url, api)
    if route is None or (route.fetches and route.fetches not in guard.background):
        return None
    request = ModelRequest.read(route, headers, body)
    return ModelCall(guard, request, scope, on_refusal) if request else None


class ModelCall:
    _plan: CallPlan
    _admitted: ledger.Admitted
    _call_id: str  # of its hold; empty for a call that has none
    _advice: list[tuple[str, str]]  # for the model: each piece's kind and text
    _stream_watch: StreamWatch
    _took_over: bool  # an earlier guard had admitted this very request (see `handover.py`)

    def __init__(
        self, guard: Guard, request: ModelRequest, scope: Scope, on_refusal: Callable[[Refusal], None]
    ) -> None:
        self.state, self.scope = NEW, scope
        self.check_at = 0.0
        self._guard, self._request, self._on_refusal = guard, request, on_refusal
        self._reading: Reading | None = None
        self._ending = AttemptEnd()
        self._fallbacks: Fallbacks | None = None  # once the provider has rejected the request
        self._deadline: float | None = None
        self._killed: Refusal | None = None  # noted by the watchdog
        self._interrupter = Interrupter()
        self._hang_up: Callable[[], None] | None = None
        self._lock = threading.RLock()

    def run(self, transport: Transport) -> Flow[Any]:
        """The response for the application: the provider's, or a refusal in the provider's own words."""
        while True:
            edits = yield from self._prepare()
            result = edits if isinstance(edits, Refusal) else (yield from self._attempt(transport, edits))
            if isinstance(result, Refusal):
                self._on_refusal(result)
                return transport.refuse(self._error_reply(result))
            if result is not None:
                return result

    def _move(self, state: CallState) -> None:
        assert state in MOVES[self.state], f"a call cannot go from {self.state.name} to {state.name}"
        self.state = state

    # Admitting

    def _prepare(self) -> Flow[Edits | Refusal]:
        """Our own bug must not break the call, nor lift its ceiling. A request that we fail on is held by its size."""
        if self._request.route.fetches or self._request.looks_free:
            return self._go_unheld()
        for doing in ("admitting a call", "admitting a call by its size"):
            try:
                if self.state is NEW:
                    if refusal := (yield from self._admit()):
                        return refusal
                    self._begin()
                return self._edits()
            except Exception:
                report_own_fault(doing)
            if self.state is HELD:
                self._ending = AttemptEnd(error="fault", sent=False)
                self._move(ENDED)
                yield from self._settle()
                self._move(NEW)
            self._request = self._request.as_unread()
        return self._guard.refusal_after_fault(self.scope) or self._go_unheld()

    def _go_unheld(self) -> Edits:
        self._call_id = ""
        self._move(HELD)
        return self._request.unedited()

    def _admit(self) -> Flow[Refusal | None]:
        guard = self._guard
        if guard.background:
            yield from guard.background.give_up_overdue()
        self.scope = yield from guard.place(self.scope, self._request.transcript)
        self._advice, self._took_over = [], False
        earlier = handover.hold_named_in(self._request.headers) if guard.proxy else None
        if earlier:
            if refusal := (yield from self._hold(earlier, shaped_already=True)):
                return refusal
            if run := self._admitted.took_over:
                self.scope, self._took_over = structs.replace(self.scope, run=run), True
                return None
            earlier = self.scope.run.id, self._call_id  # the header was false, so the hold just made is done again
        if guard.proxy:
            self.scope = yield from states.follow(guard, self.scope)
        return (yield from self._hold(earlier))

    def _hold(
        self, takes_over: tuple[str, str] | None, shaped_already: bool = False, may_escalate: bool = True
    ) -> Flow[Refusal | None]:
        guard, scope = self._guard, self.scope
        plan = yield from plan_call(guard, self._request, scope, shaped_already, may_escalate)
        if isinstance(plan, Refusal):
            return plan
        admit = plan.admit
        admit.takes_over = takes_over
        admit.prompted = bool(scope.cli) and brings_prompt(self._request.transcript, scope)
        # The driver hands the operation to the ledger, which runs `Admit.apply` in ledger/calls.py.
        while isinstance(answer := (yield admit), ledger.Wait):
            yield Sleep(answer.seconds)
        if admit.reports or admit.marks:
            plan.record_counted(guard, scope, answer)
        if isinstance(answer, ledger.Admitted):
            self._plan, self._admitted, self._call_id = plan, answer, admit.call_id
            plan.limit = plan.limit_to_send(answer.output_limit)
            if answer.nudge or answer.pressure:
                self._advice += [(kind, text) for kind in ("nudge", "pressure") if (text := getattr(answer, kind))]
            return None
        if answer.refusal.rule != ESCALATION or not admit.allowance:
            return (yield from guard.describe_refusal(scope, answer.refusal))
        refusal = yield from self._hold(takes_over, may_escalate=False)
        if not refusal:
            self._plan.actions.append(f"route: not escalated, since {answer.refusal.reason}")
        return refusal

    def _begin(self) -> None:
        admitted, plan = self._admitted, self._plan
        self._move(HELD)
        self._start_ns, self._began = time.time_ns(), time.monotonic()
        self._deadline = None if admitted.seconds_left is None else self._began + admitted.seconds_left
        self._held_output = admitted.held.tokens - plan.admit.cost.input_tokens
        plan.memory.unsaved = True
        if self._advice:
            plan.memory.advised = True
            plan.actions += [f"{kind}: {text}" for kind, text in self._advice]

    def _edits(self) -> Edits:
        plan, request = self._plan, self._request
        advice = plan.advice_for(request, self._advice)
        edits = request.edits(plan.limit, advice, plan.quirks, self._admitted.capped)
        if not (self._guard.proxy or request.route.direct):
            edits.headers |= handover.name_hold(self.scope.run.id, self._call_id)
        return edits

    # Sending and reading

    def _attempt(self, transport: Transport, edits: Edits) -> Flow[Any]:
        """The response, a refusal, or None when the call is to be made again."""
        self._reading, self._ending, self._hang_up = None, AttemptEnd(), None
        self._move(SENT)
        seconds_left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        self.check_at = time.monotonic() + next_check_in(seconds_left)
        self._guard.watchdog.watch(self)
        connection, token = None, sending.set(True)
        try:
            response = yield Io(partial(transport.send, edits, seconds_left), self._interrupter)
            connection = OpenReply(Read(transport.chunks(response), self._interrupter), transport.closer(response))
            reading, whole = self._receive(*transport.head(response), transport.hang_up(response))
            if not whole:
                return transport.with_body(response, self._stream(transport, connection), reading.hides_usage)
            chunks = []
            while not self._killed and (chunk := (yield connection.read)) is not None:
                chunks.append(self._feed(chunk))
        except GeneratorExit:
            self._abandon_soon()
            raise
        except BaseException as error:
            sent = connection is not None or not (isinstance(error, Abandoned) or transport.never_sent(error))
            return (yield from self._fail(connection, error, sent))
        finally:
            try:  # noqa: SIM105 (this runs for every call)
                sending.reset(token)
            except ValueError:  # an abandoned flow ends in another context
                pass
        rest, refusal = yield from self._end(connection)
        if refusal:
            return refusal
        if self.state is not ENDED:
            return None
        return transport.with_body(response, b"".join(chunks) + rest, reading.hides_usage)

    def _receive(
        self, status: int, headers: Mapping[str, str], decoded: bool, hang_up: Callable[[], None] | None
    ) -> tuple[Reading, bool]:
        """Also says whether to read the reply whole: if it may have to be withheld, or is plain JSON."""
        reading, ending = Reading(self._request.wire, headers, decoded, self._request.asked_for_usage), self._ending
        is_stream, ending.status = reading.splitter is not None, status
        if status < 300:
            ending.unseen = bool(self._call_id) and self._plan.limit is not None and not is_stream
            if self._fallbacks:
                self._fallbacks.remember(self._guard, self._plan)
        else:
            ending.refused_later = handover.refusal_named_in(headers)
            ending.unseen = status in rejections.STATUSES or ending.refused_later is not None
        whole = ending.unseen or reading.is_json
        with self._lock:
            self._reading, self._hang_up = reading, hang_up
            if self.state is not ENDED:  # else a shutdown has settled it, and the reply only passes through
                self._move(READING if whole else STREAMING)
        return reading, whole

    def _feed(self, chunk: bytes) -> bytes:
        """What the application may see of this chunk."""
        with self._lock:
            try:
                return self._reading.feed(chunk) if self._reading else chunk
            except Exception:
                report_own_fault("reading a reply")
                return chunk

    def _stream(self, transport: Transport, connection: OpenReply) -> ReplyStream:
        self._stream_watch = StreamWatch()
        return ReplyStream(
            self._guard.driver,
            read=partial(self._next_chunk, transport, connection),
            close=partial(self._close, connection),
            drop=self._abandon_soon,
        )

    def _next_chunk(self, transport: Transport, connection: OpenReply) -> Flow[bytes]:
        """Empty at the end. A stream that is cut ends with the provider's own error event, where it has one."""
        if connection.close is None:
            return b""
        last = b""
        try:
            while not self._killed and (chunk := (yield connection.read)) is not None:
                passed = self._feed(chunk)
                if self._killed or self._ran_out() or self._got_stuck():
                    last = passed
                    break
                if passed:
                    return passed
        except GeneratorExit:
            raise
        except BaseException as error:
            refusal: Refusal | None = yield from self._fail(connection, error)
        else:
            rest, refusal = yield from self._end(connection)
        if refusal is None:
            return last + rest
        self._on_refusal(refusal)
        if event := self._reading and self._reading.last_words(self._error_reply(refusal).event):
            return event
        raise transport.broken(refusal.reason)

    def _ran_out(self) -> bool:
        """Whether a stream has ended at the budget's limit, or gone past it because the server ignores limits."""
        if not (self._call_id and self._admitted.for_budget and self._reading):
            return False
        self._ending.overran = charges.overran(self._reading, self._held_output)
        return self._ending.overran or (self._reading.reply.ended and self._is_cut_short(self._reading.reply))

    def _got_stuck(self) -> bool:
        """A stream that only repeats itself is cut. The model has had no warning, so its run goes on."""
        if not (self._call_id and self._reading and self._stream_watch.is_stuck(self._reading.reply.texts)):
            return False
        run = self.scope.run
        if self._reading.reply.ended or not kills_loops(self._guard.config.rules, run.task, run.labels):
            return False
        self._killed = Refusal(run.id, LOOP, "the reply said the same thing over and over, so it was cut")
        self._plan.actions.append("cut: the reply repeated itself")
        return True

    def _is_cut_short(self, reply: Reply) -> bool:
        return self._admitted.for_budget and charges.ended_at_limit(reply, self._plan.limit)

    # The watchdog's side

    def check(self) -> None:
        if self._killed:
            self.abandon()  # nobody has come to read the reply since the last check
            return
        if not self._call_id or not (self.state is STREAMING or self._hang_up or self._interrupter.loop):
            return  # a wait that cannot be ended is left to bring its usage, or to reach its timeout
        refusal, seconds_left = self._guard.driver.run(self._guard.check(self.scope))
        self.check_at = time.monotonic() + next_check_in(None if refusal else seconds_left)
        with self._lock:
            is_whole = self._reading and self._reading.reply.ended  # it is paid for, so it is not thrown away
            if refusal and self.state in (SENT, READING, STREAMING) and not is_whole:
                self._killed = refusal
                self._interrupter.interrupt()
                if self._hang_up:
                    self._hang_up()

    def abandon(self) -> None:
        self._guard.driver.run(self._end(None))

    def _abandon_soon(self) -> None:
        if self._guard.watchdog.is_watching(self):  # else it has ended, or is a parent process's
            self._guard.watchdog.soon(self.abandon)

    # Ending

    def _close(self, connection: OpenReply) -> Flow[None]:
        """The application has closed the reply. A finaliser must not touch the ledger."""
        if self._guard.watchdog.is_watching(self) and not in_garbage_collector():
            yield from self._end(connection)
        else:
            self._abandon_soon()
            yield from close_connection(connection)

    def _fail(self, connection: OpenReply | None, error: BaseException, sent: bool = True) -> Flow[Refusal]:
        """Raises the error, unless the run is over: the refusal then tells the application more."""
        ending = self._ending
        if not self._killed:
            ending.error, ending.sent, ending.unseen = type(error).__name__, sent, False
            ending.left = not isinstance(error, Exception)
        _, refusal = yield from self._end(connection)
        if isinstance(error, Exception) and self._call_id:
            refusal = refusal or (yield from self._guard.check(self.scope))[0]
            if refusal:
                return refusal
        raise error

    def _end(self, connection: OpenReply | None) -> Flow[tuple[bytes, Refusal | None]]:
        """The end of the reply that the guard had held back, and the refusal to show in its place, if any."""
        rest, refusal = b"", None
        with self._lock:
            if is_first := self.state in (SENT, READING, STREAMING):
                self._move(ENDED)
                self._guard.watchdog.forget(self)
                self._ending.left |= not self._ending.error and (self._is_cut or not self._reading)
            if self._reading and not self._is_cut and (connection or not self._reading.splitter):
                rest = self._reading.end()
        try:
            yield from close_connection(connection)
        finally:
            if is_first:
                refusal = yield from self._conclude()
        return rest, self._killed or refusal

    @property
    def _is_cut(self) -> bool:
        return self._killed is not None or self._ending.overran

    def _conclude(self) -> Flow[Refusal | None]:
        """Settles the call, or readies it to be made again."""
        guard, request, reading, ending = self._guard, self._request, self._reading, self._ending
        if not self._call_id:
            if reading and ending.status == 200 and reading.reply.ended:
                yield from guard.background.settle(request.route.fetches, reading)
                if request.looks_free and charges.reported(reading.reply):
                    yield from self._settle_unheld()
            return None
        if reading and request.shown.background and reading.reply.pending and (reply_id := reading.reply.id):
            guard.background.add(reply_id, self.scope.run.id, self._settle_late, request.shown.completion_window)
            return None
        may_resend = ending.unseen and not self._killed
        if may_resend and reading and not ending.refused_later and ending.status in rejections.STATUSES:
            if (refusal := (yield from self._fall_back(reading))) or self.state is HELD:
                return refusal
        elif request.shown.effects and not ending.refused_later:
            ending.unseen = False
        status, refusal = yield from self._settle()
        again = status.retry
        if ending.refused_later:
            refusal = (yield from guard.check(self.scope))[0] or ending.refused_later
            again = refusal.rule == handover.TRY_AGAIN and not status.counted
        elif again and self._took_over:
            return handover.try_again(self.scope.run.id)
        if again and may_resend:
            self._move(NEW)
            return None
        return refusal

    def _fall_back(self, rejection: Reading) -> Flow[Refusal | None]:
        """Readies the call to be made with one edit fewer, if it can be. A refusal has released the hold."""
        fallbacks = self._fallbacks = self._fallbacks or Fallbacks(self._request)
        try:
            if fallbacks.take_back_an_edit(self._plan, self._ending.status, rejection.body.decode(errors="replace")):
                if refusal := (yield from self._hold((self.scope.run.id, self._call_id), self._took_over)):
                    return refusal
                if not fallbacks.is_stuck(self._plan):
                    self._begin()
        except Exception:
            report_own_fault("taking back an edit")
        return None

    def _settle(self, unheld: ledger.Admit | None = None) -> Flow[tuple[ledger.RunStatus, Refusal | None]]:
        """The refusal is for a reply that the budget cut short, which must not pass for an answer."""
        guard, scope, ending = self._guard, self.scope, self._ending
        try:
            reply = self._reading.reply if self._reading else Reply()
            cut_short = ending.overran or self._is_cut_short(reply)
            try:
                if not (charge := charges.reported(reply)):
                    seconds = time.monotonic() - self._began  # a wall clock that is set back would earn a refund
                    sent = self._plan.sent(self._request, seconds, self._held_output)
                    charge = charges.estimated(sent, ending, self._reading)
                step, notes = self._plan.record_reply(guard, self._request, scope, reply, charge)
            except Exception:
                report_own_fault("working out a call's cost")
                (step, charge), notes = charges.whole_hold(self._admitted.held), {}
            step.start_ns, step.agent, step.worker, step.depth = self._start_ns, scope.agent, scope.worker, scope.depth
            settle = ledger.Settle(scope.run.id, self._call_id, step, charge.outcome, cut_short, ending.unseen)
            settle.remember, settle.unheld = notes, unheld
            status: ledger.RunStatus = yield settle
            took_over, refused_later = self._took_over, bool(ending.refused_later)
            if handover.writes_span(status, took_over=took_over, cut_short=cut_short, refused_later=refused_later):
                self._plan.write_span(guard, self._request, scope, step, charge, reply)
            # Also for a reply that stands, since this saves the snapshot and there may be no next call.
            refusal = (yield from guard.describe_refusal(scope, status.refusal)) if status.refusal else None
        except Exception:
            report_own_fault("settling a call")
            status, refusal, cut_short = ledger.RunStatus(), None, False
        if ending.overran and not refusal:
            return status, Refusal(scope.run.id, "budget", "the reply went past what its budget pays for", ceiling=True)
        return status, refusal if cut_short else None

    def _settle_unheld(self) -> Flow[None]:
        try:
            self.scope = yield from self._guard.place(self.scope, self._request.transcript)
            plan = yield from plan_call(self._guard, self._request, self.scope, shaped_already=True, may_escalate=False)
        except Exception:
            report_own_fault("charging a call that looked free")
            return
        if isinstance(plan, CallPlan):
            self._plan, self._admitted, self._call_id = plan, ledger.Admitted(), plan.admit.call_id
            self._start_ns, self._took_over = time.time_ns(), False
            yield from self._settle(plan.admit)

    def _settle_late(self, last: Reading | None) -> Flow[object]:
        """For a background response. With no last word from the provider, it is taken to have used all it could."""
        self._reading, self._ending = last or self._reading, AttemptEnd(status=200)
        return self._settle()

    def _error_reply(self, refusal: Refusal) -> ErrorReply:
        return handover.error_reply(refusal, self._request.route.family, self._request.wire)
