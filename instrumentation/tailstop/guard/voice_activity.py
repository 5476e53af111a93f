"""Takes over from a Realtime server the starting of responses when a speaker stops, so that each can be admitted first.

The session is updated with `create_response: false`. The server still detects speech and commits it, and the guard
then asks for the response. The caller sees the session as it set it. An update of ours repeats the settings for
detection, so it follows straight after the caller's update of those, or else waits until none is on its way.
"""

from collections import deque
from copy import deepcopy

from tailstop.export import new_trace_id
from tailstop.guard.sockets import Output, inner
from tailstop.providers.json_body import Json, encode


class VoiceActivity:
    def __init__(self) -> None:
        self.session: Json = {}  # as the server last told it
        self._updates: deque[object] = deque()  # the event ids of those that have no answer yet
        self._event_id = f"event_{new_trace_id()[:24]}"  # of our own updates
        self._taken = self._declined = False

    @property
    def is_ours(self) -> bool:
        """Whether the guard must start the response that the server would have."""
        return self._taken and _detection(self.session).get("create_response") is False

    def on_caller_update(self, event: Json, out: Output, *, takes_over: bool) -> None:
        self._updates.append(event.get("event_id"))
        settings = _input_settings(inner(event, "session"))
        if "turn_detection" in settings and not _starts_responses(inner(settings, "turn_detection")):
            self._taken = False
        elif takes_over:
            self._update(inner(event, "session"), out)

    def on_session(self, event: Json, out: Output) -> None:
        self.session = inner(event, "session")
        if event["type"] == "session.updated" and self._updates and self._updates.popleft() == self._event_id:
            self._declined = _starts_responses(_detection(self.session))
            out.to_caller.clear()
        elif self.is_ours:
            shown = deepcopy(event)
            _detection(shown["session"])["create_response"] = True
            out.to_caller[:] = [encode(shown).decode()]

    def on_error(self, error: Json, out: Output) -> None:
        event_id = error.get("event_id")
        if event_id in self._updates and (event_id or str(error.get("param")).startswith("session")):
            self._updates.remove(event_id)
            if event_id == self._event_id:
                self._declined = True
                out.to_caller.clear()

    def take_over(self, out: Output) -> None:
        if not self._updates:
            self._update(self.session, out)

    def _update(self, known: Json, out: Output) -> None:
        """A session with an idle timeout is left alone, since its prompts might depend on `create_response`."""
        detection = _detection(known)
        if self._declined or not _starts_responses(detection) or detection.get("idle_timeout_ms"):
            return
        ours = {name: value for name, value in detection.items() if value is not None} | {"create_response": False}
        session: Json = {"turn_detection": ours}
        if "turn_detection" not in known:
            session = {"type": known.get("type", "realtime"), "audio": {"input": session}}
        self._taken = True
        self._updates.append(self._event_id)
        out.to_server.append(
            encode({"type": "session.update", "event_id": self._event_id, "session": session}).decode()
        )


def _input_settings(session: Json) -> Json:
    """The beta protocol has them at the top."""
    return inner(session, "audio", "input") or session


def _detection(session: Json) -> Json:
    return inner(_input_settings(session), "turn_detection") if session.get("type") != "transcription" else {}


def _starts_responses(detection: Json) -> bool:
    return bool(detection) and detection.get("create_response") is not False
