"""Finds the run of a call that names none, by the notes that earlier calls left in the ledger.

`core/identity.py` makes the choice. A note's key is the hash of a trace, a session or a transcript.
"""

import time

from msgspec import structs

from tailstop.core.identity import MAX_WORK_NS, EarlierRun, choose_run, owner_in
from tailstop.export import new_trace_id
from tailstop.guard.driver import Flow
from tailstop.guard.scope import Scope
from tailstop.guard.transcript import UNIQUE_ID_LENGTH, Transcript, key_of, reply_key
from tailstop.ledger import SESSION_NOTE, Own, Recall, Recalled, session_key
from tailstop.providers.types import Reply, RequestedCall

ANSWERED = b"answered"  # so the same request is no retry, but the start of another conversation


def find_run(scope: Scope, transcript: Transcript | None) -> Flow[Scope]:
    """The scope with its run, and with the notes that let the next call of its trace or session find that run."""
    trace, session, now_ns = scope.caller_trace, scope.run.session or scope.connection, time.time_ns()
    trace_key, trace_began_ns = key_of("trace", trace) if trace else 0, now_ns
    keys = [session_key(session)] if session else _transcript_keys(transcript)
    owner = owner_in(scope.run.labels)
    note = yield from _recall([trace_key, *keys] if trace else keys, owner)
    if trace and note and note.key == trace_key:
        trace_began_ns = int(note.value)
        if now_ns - trace_began_ns > MAX_WORK_NS:
            trace, note = "", (yield from _recall(keys, owner))
        elif session != note.session:
            session = scope.run.session or ""
    earlier = EarlierRun(note.run_id, note.session, note.idle_seconds, note.killed) if note else None
    run_id, run_session = choose_run(
        trace_id=trace, session=session, earlier=earlier, new_id=new_trace_id(), now_ns=now_ns
    )
    notes = {}
    if scope.caller_trace and not scope.connection:
        notes[trace_key] = b"%d" % trace_began_ns
    if run_session and run_id != trace and (session or run_session != run_id):
        notes[session_key(run_session)] = SESSION_NOTE
    if owner:  # another token may have a session or a trace of this name
        run_id = (yield Own(owner, [run_id])).get(run_id, run_id)
    run = structs.replace(scope.run, id=run_id, session=run_session)
    return structs.replace(scope, run=run, unnamed=True, notes=notes)


def _recall(keys: list[int], owner: str) -> Flow[Recalled | None]:
    note: Recalled | None = (yield Recall(keys, owner)) if keys else None
    return None if note and note.value == ANSWERED else note


def _transcript_keys(transcript: Transcript | None) -> list[int]:
    """Best first. The earlier transcript with its reply tells apart conversations that began alike."""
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


def held_key(name: str) -> int:
    return key_of("held", name)


def held_names(transcript: Transcript, reply: Reply) -> list[str]:
    """The ids by which a later request can continue from this reply."""
    names = [reply.id] if transcript.request.stored and reply.id else []
    return names + ([transcript.request.continues] if transcript.request.continues.startswith("conv") else [])


def _call_keys(asked: list[RequestedCall]) -> list[int]:
    """A provider's id survives a client that trims or rewrites its transcript."""
    return [key_of("call", call.id) for call in asked[:1] if len(call.id) >= UNIQUE_ID_LENGTH]
