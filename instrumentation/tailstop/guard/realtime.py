"""An OpenAI Realtime session. Each response is a model call, and so is each transcription of the speaker.

The conversation is at the provider. So a response is admitted with a request that is written here: the items that
have been added since the last response, on top of the context whose size that response reported.

A response starts in one of three ways:

- The caller asks for it. It is admitted before the message is sent.
- The speaker stops, in a run with a ceiling. The guard asks for it in the server's place (see `voice_activity.py`).
- The server starts it. It is admitted at its first event, cancelled if it is refused, and charged in any case.

A kill closes the socket, since the server could go on starting responses.
"""

from urllib.parse import parse_qsl, urlsplit

from msgspec import Struct, structs

from tailstop import ledger
from tailstop.core.refusal import Refusal
from tailstop.core.values import count_of
from tailstop.export import new_trace_id
from tailstop.guard.driver import Flow
from tailstop.guard.guard import Guard
from tailstop.guard.memory import HeldContext
from tailstop.guard.scope import Scope
from tailstop.guard.socket_call import SocketCall
from tailstop.guard.sockets import HOLD_FIELD, ModelSocket, Output, ResponsesSocket, inner
from tailstop.guard.voice_activity import VoiceActivity
from tailstop.providers.json_body import Json, encode, read_object
from tailstop.providers.openai_sockets import TRANSCRIBED, OpenAIRealtime, RealtimeTranscription
from tailstop.providers.routes import Route, socket_route

LARGEST_LIMIT = 4096  # of output tokens that a response can be given
MS_PER_AUDIO_TOKEN = 50  # half of what OpenAI documents for a speaker
PCM_BYTES_PER_MS, G711_BYTES_PER_MS = 48, 8
OUR_EVENT = "tailstop_"  # starts the id of an event whose error the caller is not to see
_NO_DIGITS = str.maketrans("0123456789", "ghijklmnop")  # fingerprints take ids for noise


def model_socket(guard: Guard, url: str, scope: Scope, api: str = "") -> ModelSocket | None:
    """None for a socket that cannot be metered, or is not a model's."""
    if (route := socket_route(url, api)) is None:
        return None
    if not isinstance(route.format, OpenAIRealtime):
        return ResponsesSocket(guard, route, scope)
    query = dict(parse_qsl(urlsplit(url).query))
    return RealtimeSocket(guard, route, scope, query.get("model") or query.get("deployment") or "")


class Turn(Struct):
    """One response."""

    event: Json  # the `response.create`; empty if the server started it
    body: Json  # the request that it was admitted with
    call: SocketCall
    items: int  # how much of the new input it takes in
    audio_ms: int


class RealtimeSocket(ModelSocket):
    def __init__(self, guard: Guard, route: Route, scope: Scope, model: str) -> None:
        super().__init__(guard, route, scope)
        self._model, self._conversation, self._voice = model, f"conv_{new_trace_id()}", VoiceActivity()
        self._settings: Json = {}  # what the caller has set, which the server may not have confirmed yet
        self._asked: list[Turn] = []  # sent, and not yet begun
        self._begun: dict[str, Turn] = {}  # by the response's id
        self._items: list[Json] = []  # this and the audio are new since the last response
        self._audio_ms = self._context_tokens = self._buffered_bytes = self._speech_start_ms = 0
        self._speech_ended = self._response_due = False
        self._kill: Refusal | None = None

    def open(self) -> Flow[Refusal | None]:
        """A session that is in no run is one run."""
        self.scope = yield from self.guard.place(structs.replace(self.scope, connection=self._conversation))
        return (yield from super().open())

    # The caller's side

    def _on_caller_event(self, event: Json, scope: Scope, out: Output) -> Flow[None]:
        kind = event["type"]
        if scope.run.id and not self.guard.proxy:  # audio often comes from a thread that is in no run
            self.scope = scope
        if kind == "input_audio_buffer.append":
            self._buffered_bytes += len(event.get("audio") or "") * 3 // 4
            if self._kill:
                out.to_server.clear()
        elif kind == "input_audio_buffer.commit":
            self._add_speech(self._buffered_bytes // self._bytes_per_ms())
        elif kind == "input_audio_buffer.clear":
            self._buffered_bytes = 0
        elif kind == "conversation.item.create":
            self._items.append(inner(event, "item"))
        elif kind == "session.update":
            self._settings |= inner(event, "session")
            self._voice.on_caller_update(event, out, takes_over=self.capped)
        elif kind == "response.create":
            out.to_server.clear()
            yield from self._create(event, out)

    def _create(self, event: Json, out: Output) -> Flow[None]:
        hold = event.pop(HOLD_FIELD, None)
        event["event_id"] = event.get("event_id") or f"event_{new_trace_id()[:24]}"  # so that its error can be known
        turn = yield from self._admit_turn(event, hold)
        if hold:
            self.scope = turn.call.scope
        self._send(turn, out)

    def _admit_turn(self, event: Json, hold: object = None) -> Flow[Turn]:
        own, session = inner(event, "response"), self._voice.session | self._settings
        settings = session | own
        limit = settings.get("max_output_tokens") or settings.get("max_response_output_tokens")
        is_aside = own.get("conversation") == "none"
        context = f"aside_{self._conversation}" if is_aside else self._conversation
        items, audio_ms = list(self._items), self._audio_ms
        held = self.guard.held_contexts.get(self._conversation)
        tokens = self._context_tokens + audio_ms // MS_PER_AUDIO_TOKEN
        self.guard.held_contexts.put(context, HeldContext(tokens, held.asked if held else []))
        body = {
            "model": self._voice.session.get("model") or self._model or settings.get("model"),
            "conversation": context,
            "instructions": settings.get("instructions") or "",
            "tools": settings.get("tools") or [],
            "input": own["input"] if isinstance(own.get("input"), list) else items,
            "max_output_tokens": limit if isinstance(limit, int) else None if event else LARGEST_LIMIT,
        }
        call = yield from self._admit(body, self.scope, hold=hold, started=not event)
        return Turn(event, body, call, *((0, 0) if is_aside else (len(items), audio_ms)))

    def _send(self, turn: Turn, out: Output) -> None:
        """Turns what the guard did to the request back into events."""
        edits, turn.call.edits = turn.call.edits, None
        if edits is None:
            self._tell_refusal(turn, out)
            return
        event, own = turn.event, dict(inner(turn.event, "response"))
        if edits.body:
            edited = read_object(edits.body)
            if (limit := edited["max_output_tokens"]) != turn.body["max_output_tokens"]:
                is_beta = "max_response_output_tokens" in self._voice.session
                own["max_response_output_tokens" if is_beta else "max_output_tokens"] = min(limit, LARGEST_LIMIT)
            if "input" in own:
                own["input"] = edited["input"]
            else:
                for item in edited["input"][len(turn.body["input"]) :]:
                    out.to_server.append(encode({"type": "conversation.item.create", "item": item}).decode())
        self._asked.append(turn)
        out.to_server.append(self._naming_hold(encode(event | {"response": own} if own else event), edits.headers))

    # The server's side

    def _on_server_event(self, event: Json, data: bytes, out: Output) -> Flow[None]:
        kind = event["type"]
        if kind.startswith("response."):
            yield from self._on_response_event(event, data, out)
        elif kind == "error":
            yield from self._on_error(event, data, out)
        elif kind in ("session.created", "session.updated", "transcription_session.updated"):
            self._voice.on_session(event, out)
        elif kind == "input_audio_buffer.speech_started":
            self._speech_start_ms = count_of(event.get("audio_start_ms"))
        elif kind == "input_audio_buffer.speech_stopped":
            self._speech_ended = True
            self._add_speech(max(count_of(event.get("audio_end_ms")) - self._speech_start_ms, 0))
        elif kind == "input_audio_buffer.committed":
            self._response_due |= self._speech_ended and self._voice.is_ours
            self._speech_ended = False
        elif kind == TRANSCRIBED and event.get("usage") and not self.behind_gateway:
            yield from self._charge_transcription(data, out)
        yield from self._act_for_server(out)

    def _act_for_server(self, out: Output) -> Flow[None]:
        if self.capped:
            self._voice.take_over(out)
        if self._response_due and not (
            self._asked or self._kill or any(map(_is_in_conversation, self._begun.values()))
        ):
            self._response_due = False
            yield from self._create({"type": "response.create", "event_id": OUR_EVENT + new_trace_id()[:20]}, out)

    def _on_response_event(self, event: Json, data: bytes, out: Output) -> Flow[None]:
        response, last = inner(event, "response"), event["type"] == "response.done"
        response_id = str(response.get("id") or event.get("response_id"))
        if response and response_id not in self._begun and (self._asked or not self.behind_gateway):
            self._begun[response_id] = self._asked.pop(0) if self._asked else (yield from self._admit_turn({}))
        if (turn := self._begun.get(response_id)) is None:
            return
        yield from turn.call.feed(data, last=last)
        if last:
            del self._begun[response_id]
            self._take_in(turn, inner(response, "usage"))
        elif turn.call.refusal:
            self._cancel(response_id, out)
        self._tell_refusal(turn, out)

    def _take_in(self, turn: Turn, usage: Json) -> None:
        tokens = count_of(usage.get("input_tokens")) + count_of(usage.get("output_tokens"))
        if tokens and _is_in_conversation(turn):
            self._context_tokens, self._audio_ms = tokens, self._audio_ms - turn.audio_ms
            del self._items[: turn.items]

    def _on_error(self, event: Json, data: bytes, out: Output) -> Flow[None]:
        error = inner(event, "error")
        self._voice.on_error(error, out)
        if str(error.get("event_id")).startswith(OUR_EVENT + "cancel"):
            out.to_caller.clear()
        for turn in [turn for turn in self._asked if turn.event["event_id"] == error.get("event_id")][:1]:
            self._asked.remove(turn)
            yield from self._reject(turn.call, event, data)
            is_race = error.get("code") == "conversation_already_has_active_response"
            if turn.call.edits or turn.call.refusal or (is_race and turn.event["event_id"].startswith(OUR_EVENT)):
                out.to_caller.clear()
                self._send(turn, out)

    def _charge_transcription(self, data: bytes, out: Output) -> Flow[None]:
        session = self._voice.session
        model = (inner(session, "audio", "input", "transcription") or inner(session, "input_audio_transcription")).get(
            "model"
        )
        wire = RealtimeTranscription()
        route = structs.replace(self.route, format=wire, operation=wire.operation)
        call = yield from self._admit({"model": model}, self.scope, started=True, route=route)
        yield from call.feed(data, last=True)
        if call.refusal and call.refusal.killed:
            self._tell(call.refusal, {}, out)

    def _on_tick(self, out: Output) -> Flow[None]:
        for response_id, turn in list(self._begun.items()):
            if turn.call.doomed and not turn.call.over:
                yield from turn.call.end()
                self._cancel(response_id, out)
                self._tell_refusal(turn, out)
        status: ledger.RunStatus = yield ledger.Check(self.scope.run.id, self.scope.agents, under_way=True)
        if not self._kill and (kill := (yield from self._kill_in(status))):
            self._tell(kill, {}, out)
        yield from self._act_for_server(out)

    # Both sides

    def _add_speech(self, milliseconds: int) -> None:
        """Its words are not known, but the rules must see that the user has said something new."""
        self._audio_ms, self._buffered_bytes = self._audio_ms + milliseconds, 0
        self._items.append({"role": "user", "content": f"(speech {new_trace_id().translate(_NO_DIGITS)})"})

    def _bytes_per_ms(self) -> int:
        session = self._voice.session
        named = inner(session, "audio", "input", "format").get("type") or session.get("input_audio_format")
        return PCM_BYTES_PER_MS if named in ("audio/pcm", "pcm16") else G711_BYTES_PER_MS

    def _cancel(self, response_id: str, out: Output) -> None:
        event = {"type": "response.cancel", "response_id": response_id, "event_id": OUR_EVENT + "cancel"}
        out.to_server.append(encode(event).decode())

    def _tell_refusal(self, turn: Turn, out: Output) -> None:
        refusal, turn.call.refusal = turn.call.refusal, None
        if refusal and not (refusal.killed and self._kill):
            self._tell(refusal, turn.event, out)

    def _error_event(self, error: Json, status: int, cause: Json) -> Json:
        error["event_id"] = cause.get("event_id")
        return {"type": "error", "event_id": f"event_{new_trace_id()[:24]}", "error": error}

    def _finish(self, out: Output) -> Output:
        """After a kill, a cancelled response is given the time to report its usage."""
        if out.refusal and out.refusal.killed:
            self._kill = out.refusal
        if all(turn.call.over for turn in list(self._begun.values())):
            out.close = self._kill
        return out


def _is_in_conversation(turn: Turn) -> bool:
    return inner(turn.event, "response").get("conversation") != "none"
