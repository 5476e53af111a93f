"""A run for reading: its transcript, its comparison with another, and the end of its snapshot."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Response

from tailstop.core.transcript import Comparison, Message, Snapshot, Text, Transcript
from tailstop_collector.api.plumbing import Parts, answer, returns
from tailstop_collector.api.runs import find
from tailstop_collector.normalize.conversation import as_text, last_messages
from tailstop_collector.transcript import comparison, pages

router = APIRouter(tags=["runs"])

SNAPSHOT_MESSAGES = 6
SNAPSHOT_CHARS = 20_000  # of each

Ordinal = Annotated[int | None, Query(ge=1, le=10**9)]
Size = Annotated[int, Query(ge=1, le=1000)]


@router.get("/runs/{run_id:path}/transcript", openapi_extra=returns(Transcript))
def transcript(
    parts: Parts,
    run_id: str,
    step: Ordinal = None,
    near: Ordinal = None,
    page: Ordinal = None,
    limit: Size = 50,
    fold: bool = True,
    agent: Annotated[int | None, Query(ge=0, le=1000)] = None,
    search: Annotated[str, Query(max_length=500)] = "",
) -> Response:
    """A page of the run's steps with their text. Without `page`, the one with `step` or `near`. `step` is whole."""
    run = find(parts, run_id)
    outline = parts.outlines.of(run)
    return answer(
        pages.transcript(
            parts.store,
            outline,
            run,
            size=limit,
            page=page,
            step=step or 0,
            near=near or 0,
            fold=fold,
            agent=agent,
            find=search.strip(),
        )
    )


@router.get("/runs/{run_id:path}/comparison", openapi_extra=returns(Comparison | None))
def compare(parts: Parts, run_id: str, versus: str = "", page: Ordinal = None, limit: Size = 50) -> Response:
    """The run beside the run `versus`, or else beside a usual run of its task. Null when the task has none."""
    run = find(parts, run_id)
    other = find(parts, versus) if versus else comparison.usual_run(parts.store, run)
    if other is None:
        return answer(None)
    left, right = (parts.outlines.of(run), run), (parts.outlines.of(other), other)
    return answer(comparison.compare(parts.store, left, right, size=limit, page=page))


@router.get("/runs/{run_id:path}/snapshot", openapi_extra=returns(Snapshot | None))
def snapshot(parts: Parts, run_id: str) -> Response:
    """The last messages of a killed run. Null unless its snapshot is in a folder on the collector's machine."""
    run = find(parts, run_id)
    if not run.kill or parts.config_file.current().drop_content:
        return answer(None)
    for path in parts.snapshot_files([run.id]):
        try:
            saved = msgspec.json.decode(path.read_bytes(), type=dict)
        except (OSError, ValueError):
            continue
        spoken = last_messages(saved.get("request"), SNAPSHOT_MESSAGES)
        if isinstance(reply := saved.get("last_reply"), dict):
            said = {"role": "assistant", "content": reply.get("text"), "tool_calls": reply.get("tool_calls")}
            spoken += last_messages([said], 1)
        return answer(
            Snapshot([Message(role, Text(as_text(text[:SNAPSHOT_CHARS]), len(text))) for role, text in spoken])
        )
    return answer(None)
