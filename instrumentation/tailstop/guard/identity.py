"""Which run a call belongs to when nothing names it."""

import time

from msgspec import structs

from tailstop.export import new_trace_id
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import UNIQUE_ID_LENGTH, Transcript, key_of, reply_key
from tailstop.ledger import Recalled
from tailstop.providers.types import Reply, RequestedCall

SILENT_SECONDS = 600
ANSWERED = b"answered"  # so the same request is no retry, but the start of another conversation


def keys_sought(scope: Scope, transcript: Transcript | None) -> list[int]:
    """Best first. The earlier transcript with its reply tells apart conversations that began alike."""
    if scope.run.session:
        return [session_key(scope.run.session)]
    if transcript is None:
        return []
    keys = [held_key(transcript.request.continues)] if transcript.request.continues else []
    if transcript.earlier:
        keys += [key_of(transcript.earlier, transcript.reply), *_call_keys(transcript.asked), transcript.earlier]
    return [*keys, key_of("failed", transcript.key)]


def notes_left(transcript: Transcript, reply: Reply, failed: bool) -> dict[int, bytes]:
    """What the next call, or a retry of this one, will seek."""
    retry = key_of("failed", transcript.key)
    if failed:
        return {retry: b""}
    keys = [key_of(transcript.key, reply_key(reply.text, reply.asked)), *_call_keys(reply.asked), transcript.key]
    return dict.fromkeys(keys, b"") | ({} if transcript.earlier else {retry: ANSWERED})


def session_key(session: str) -> int:
    return key_of("session", session)


def held_key(name: str) -> int:
    return key_of("held", name)


def held_names(transcript: Transcript, reply: Reply) -> list[str]:
    """The ids by which a later request can continue from this reply."""
    names = [reply.id] if transcript.request.stored and reply.id else []
    return names + ([transcript.request.continues] if transcript.request.continues.startswith("conv") else [])


def named(scope: Scope, found: Recalled | None) -> Scope:
    """After a silence the conversation goes on as a new run of its session, unless it was killed."""
    found = None if found and found.value == ANSWERED else found
    session = scope.run.session or (found.session if found else None)
    if found and (found.killed or found.idle_seconds < SILENT_SECONDS):
        run_id = found.run_id
    elif session:  # calls that arrive together, in any process, must choose one id
        seed = session, found and found.run_id, time.time() // SILENT_SECONDS
        run_id = f"{key_of(*seed):016x}{key_of(seed):016x}"
    else:
        run_id = new_trace_id()
    return structs.replace(scope, run=structs.replace(scope.run, id=run_id, session=session or run_id), unnamed=True)


def session_note(scope: Scope) -> dict[int, bytes]:
    """For the ledger to keep, so that the session's next call finds this run."""
    session = scope.run.session
    return {session_key(session): b""} if scope.unnamed and session and session != scope.run.id else {}


def _call_keys(asked: list[RequestedCall]) -> list[int]:
    """A provider's id survives a client that trims or rewrites its transcript."""
    return [key_of("call", call.id) for call in asked[:1] if len(call.id) >= UNIQUE_ID_LENGTH]
