"""A WebSocket that carries model calls, as the SDK and the gateway both guard it. This file has OpenAI's Responses.

A `ModelSocket` is shown each message, and says what to send on to either side. It does no I/O. Its owner reads the
server without a pause, calls `tick` when the server has been silent for a while, and calls `close` at the end. The
caller's messages may come from another thread or task meanwhile.

A refusal is the protocol's own error event. Two guards on one socket (see `handover.py`) have no headers for each
call, so the first names its hold in a field of the message, which the gateway takes out.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct

from tailstop import ledger
from tailstop.core.refusal import Refusal
from tailstop.errors import report_own_fault
from tailstop.guard import handover, input_bound
from tailstop.guard.driver import Flow
from tailstop.guard.guard import Guard
from tailstop.guard.memory import HeldContext
from tailstop.guard.request import ModelRequest
from tailstop.guard.scope import Scope
from tailstop.guard.socket_call import SocketCall
from tailstop.providers.json_body import Json, encode, read_object, with_field
from tailstop.providers.routes import Route

GATEWAY_HEADER = "x-tailstop-meters"  # of a gateway's handshake
HOLD_FIELD = "tailstop_call"
POLICY_VIOLATION = 1008
MAX_CLOSE_REASON_BYTES = 120
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_OUTSIDE_RESPONSES = ("response.steer.", "response.content_part_buffer.")

Message = str | bytes  # a text message, or a binary one


class Output(Struct):
    """To be done in this order."""

    to_server: list[Message] = []
    to_caller: list[Message] = []
    refusal: Refusal | None = None  # the one that `to_caller` tells
    close: Refusal | None = None


def close_reason(refusal: Refusal) -> str:
    return refusal.reason.encode("ascii", "replace")[:MAX_CLOSE_REASON_BYTES].decode()


def is_session_update(message: Message) -> bool:
    """Such a message never waits for the ledger."""
    return b"session.update" in _bytes(message) and (_event_in(message) or {}).get("type") == "session.update"


def inner(value: object, *names: str) -> Json:
    """The object at this path, or an empty one."""
    for name in names:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


class ModelSocket(ABC):
    def __init__(self, guard: Guard, route: Route, scope: Scope) -> None:
        self.guard, self.route, self.scope = guard, route, scope
        self.behind_gateway = False
        self.refusal_status: int | None = None  # in place of the provider's
        self.capped = False  # its run has a ceiling
        self._calls: list[SocketCall] = []
        self._closed = False

    def open(self) -> Flow[Refusal | None]:
        """Before the handshake. Gives the kill of its run, if any."""
        try:
            if self.scope.run.id:
                placed = yield from self.guard.place(self.scope)
                return (yield from self._kill_in((yield ledger.Observe(placed.run, [], placed.agents))))
        except Exception:
            report_own_fault("checking a connection")  # each response is checked again
        return None

    def from_caller(self, message: Message, scope: Scope) -> Flow[Output]:
        out = Output(to_server=[message])
        if event := _event_in(message):
            try:
                yield from self._on_caller_event(event, scope, out)
            except Exception:
                report_own_fault("reading a message to a model")
                if refusal := self.guard.refusal_after_fault(scope):
                    out.to_server.clear()
                    self._tell(refusal, event, out)
        return self._finish(out)

    def from_server(self, message: Message) -> Flow[Output]:
        out = Output(to_caller=[message])
        if event := _event_in(message):
            try:
                yield from self._on_server_event(event, _bytes(message), out)
            except Exception:
                report_own_fault("reading a message from a model")
        return self._finish(out)

    def tick(self) -> Flow[Output]:
        out = Output()
        try:
            yield from self._on_tick(out)
        except Exception:
            report_own_fault("checking a connection")
        return self._finish(out)

    def close(self) -> Flow[None]:
        self._closed = True
        for call in list(self._calls):
            yield from call.end()

    @abstractmethod
    def _on_caller_event(self, event: Json, scope: Scope, out: Output) -> Flow[None]: ...

    @abstractmethod
    def _on_server_event(self, event: Json, data: bytes, out: Output) -> Flow[None]: ...

    @abstractmethod
    def _on_tick(self, out: Output) -> Flow[None]: ...

    @abstractmethod
    def _error_event(self, error: Json, status: int, cause: Json) -> Json:
        """`cause` is the caller's event that is refused."""

    def _finish(self, out: Output) -> Output:
        return out

    def _kill_in(self, status: ledger.RunStatus) -> Flow[Refusal | None]:
        self.capped = status.capped
        if status.refusal and status.refusal.killed:
            return (yield from self.guard.describe_refusal(self.scope, status.refusal))
        return None

    def _admit(
        self, body: Json, scope: Scope, *, hold: object = None, started: bool = False, route: Route | None = None
    ) -> Flow[SocketCall]:
        route, data = route or self.route, encode(body)
        headers = {handover.CALL_HEADER: hold} if isinstance(hold, str) else {}
        request = ModelRequest.read(route, headers, data) or ModelRequest.unread(route, headers, data)
        request.editable &= not started
        call = SocketCall(self.guard, request, scope, started=started)
        yield from call.admit()
        self._calls.append(call)
        for done in [one for one in self._calls if one.over]:
            with suppress(ValueError):  # another thread was first
                self._calls.remove(done)
        if self._closed:
            yield from call.end(sent=False)
        return call

    def _naming_hold(self, message: bytes, headers: Mapping[str, str]) -> str:
        hold = self.behind_gateway and headers.get(handover.CALL_HEADER)
        return (with_field(message, HOLD_FIELD, hold, present=False) if hold else message).decode()

    def _reject(self, call: SocketCall, event: Json, data: bytes) -> Flow[None]:
        status, headers = event.get("status"), inner(event, "error", "headers")
        return call.reject(status if isinstance(status, int) and status >= 400 else 400, headers, data)

    def _tell(self, refusal: Refusal, cause: Json, out: Output) -> None:
        reply = handover.error_reply(refusal, self.route.family)
        headers = {handover.REFUSAL_HEADER: reply.headers[handover.REFUSAL_HEADER]}
        error = read_object(reply.body)["error"] | {"headers": headers}
        out.to_caller.append(encode(self._error_event(error, self.refusal_status or reply.status, cause)).decode())
        out.refusal = refusal


class Queued(Struct):
    """A `response.create`. One that only warms the cache has no call, unless it turns out to have been billed."""

    event: Json
    scope: Scope
    call: SocketCall | None = None
    begun: bool = False


class ResponsesSocket(ModelSocket):
    """The responses of one lane (`stream_id`) come in the order in which they were asked for."""

    def __init__(self, guard: Guard, route: Route, scope: Scope) -> None:
        super().__init__(guard, route, scope)
        self._lanes: dict[str, deque[Queued]] = {}

    def _on_caller_event(self, event: Json, scope: Scope, out: Output) -> Flow[None]:
        if event["type"] != "response.create":
            return
        hold = event.pop(HOLD_FIELD, None)
        queued, self.scope = Queued(event, scope), scope
        if event.get("generate") is not False:
            queued.call = call = yield from self._admit(event, scope, hold=hold)
            self.scope = call.scope
            if hold or call.over or (call.edits and (call.edits.body or self.behind_gateway)):
                out.to_server.clear()
                self._pass_on(queued, call, out)
            call.edits = None
            if call.over:
                return
        self._lane(event).append(queued)

    def _on_server_event(self, event: Json, data: bytes, out: Output) -> Flow[None]:
        kind, lane = event["type"], self._lane(event)
        if kind == "error" and lane and not inner(event, "error", "details").get("buffer_id"):
            yield from self._on_error(lane, event, data, out)
        elif kind.startswith("response.") and not kind.startswith(_OUTSIDE_RESPONSES):
            if kind == "response.created" and lane and lane[0].begun:
                yield from self._end(lane, out)
            if not lane and kind == "response.created" and not self.behind_gateway:
                yield from self._admit_successor(lane, event, out)
            if lane:
                yield from self._on_response_event(lane, event, data, out)

    def _on_response_event(self, lane: deque[Queued], event: Json, data: bytes, out: Output) -> Flow[None]:
        queued, last = lane[0], event["type"] in _LAST_EVENTS
        queued.begun = True
        if last:
            lane.popleft()
        call = queued.call or ((yield from self._warmed(queued, inner(event, "response"))) if last else None)
        if call:
            yield from call.feed(data, last=last)
            if queued.call and call.refusal:
                out.to_caller.clear()
                self._cut(queued, call, out, ended=last)

    def _on_error(self, lane: deque[Queued], event: Json, data: bytes, out: Output) -> Flow[None]:
        queued = lane[0]
        if queued.call and queued.begun:
            queued.call.doomed = True  # a `response.failed` with its usage may still follow
            yield from queued.call.feed(data, last=False)
            return
        lane.popleft()
        if call := queued.call:
            yield from self._reject(call, event, data)
            if call.edits or call.refusal:
                out.to_caller.clear()
                self._pass_on(queued, call, out)
            if not call.over:
                lane.append(queued)

    def _on_tick(self, out: Output) -> Flow[None]:
        for lane in list(self._lanes.values()):
            if lane and lane[0].call and lane[0].call.doomed:
                yield from self._end(lane, out)

    def _admit_successor(self, lane: deque[Queued], event: Json, out: Output) -> Flow[None]:
        """The server starts a response by itself after a `response.steer`."""
        settings = ("model", "previous_response_id", "max_output_tokens", "service_tier", "stream_id")
        body = {name: value for name in settings if (value := (event | inner(event, "response")).get(name))}
        call = yield from self._admit(body, self.scope, started=True)
        lane.append(Queued(body, self.scope, call))

    def _warmed(self, queued: Queued, response: Json) -> Flow[SocketCall | None]:
        if inner(response, "usage").get("input_tokens") and not self.behind_gateway:
            return (yield from self._admit(queued.event, queued.scope, started=True))
        before = self.guard.held_contexts.get(str(queued.event.get("previous_response_id")))
        tokens = input_bound.text_tokens(encode(queued.event)) + (before.tokens if before else 0)
        self.guard.held_contexts.put(str(response.get("id")), HeldContext(tokens, []))
        return None

    def _end(self, lane: deque[Queued], out: Output) -> Flow[None]:
        queued = lane.popleft()
        if call := queued.call:
            yield from call.end()
            if call.refusal:
                self._cut(queued, call, out, ended=False)

    def _cut(self, queued: Queued, call: SocketCall, out: Output, *, ended: bool) -> None:
        """This protocol cannot cancel a response, so only the end of the connection stops its bill."""
        out.close = None if ended else call.refusal
        call.edits = None
        self._pass_on(queued, call, out)

    def _pass_on(self, queued: Queued, call: SocketCall, out: Output) -> None:
        if call.refusal:
            self._tell(call.refusal, queued.event, out)
        elif call.edits:
            out.to_server.append(self._naming_hold(call.edits.body or encode(queued.event), call.edits.headers))
        call.refusal = call.edits = None

    def _lane(self, event: Json) -> deque[Queued]:
        return self._lanes.setdefault(str(event.get("stream_id") or ""), deque())

    def _error_event(self, error: Json, status: int, cause: Json) -> Json:
        lane = {"stream_id": cause["stream_id"]} if cause.get("stream_id") else {}
        return {"type": "error", "status": status, "error": error, **lane}


def _bytes(message: Message) -> bytes:
    return message.encode(errors="replace") if isinstance(message, str) else message


def _event_in(message: Message) -> Json | None:
    try:
        event = read_object(_bytes(message))
    except ValueError:
        return None
    return event if isinstance(event.get("type"), str) else None
