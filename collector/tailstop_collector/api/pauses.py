"""Pausing a task, a label, a session or everything. It needs only the ledger."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Response

from tailstop.core.pauses import Pause, PauseRequest
from tailstop.errors import TailstopError
from tailstop.ledger import EndPause, Pauses, StartPause, UnknownPause
from tailstop_collector.api.control import Decision
from tailstop_collector.api.plumbing import Asker, NotFound, Parts, answer, body_of, on_ledger_threads, returns

router = APIRouter(tags=["control"])


@router.get("/pauses", openapi_extra=returns(dict[str, list[Pause]]))
@on_ledger_threads
def list_pauses(parts: Parts, ended: bool = False) -> Response:
    """The pauses in force, newest first. With `ended`, also those that ended in the last 14 days."""
    return answer({"pauses": parts.ledger.do(Pauses(ended))})


@router.post("/pauses", openapi_extra=returns(Pause, takes=PauseRequest))
@on_ledger_threads
def pause(parts: Parts, caller: Asker, body: Annotated[PauseRequest, body_of(PauseRequest)]) -> Response:
    """Refuse the calls of every run that matches, and send `pause.started`."""
    body.by = caller.signed(body.by)
    try:
        asked = body.pause(datetime.now(UTC))
    except ValueError as error:
        raise TailstopError(str(error)) from None
    return answer(parts.ledger.do(StartPause(asked)))


@router.post("/pauses/{id}/end", openapi_extra=returns(Pause, takes=Decision))
@on_ledger_threads
def unpause(parts: Parts, caller: Asker, id: str, body: Annotated[Decision, body_of(Decision)]) -> Response:
    """Let the runs go on, and send `pause.ended`."""
    try:
        return answer(parts.ledger.do(EndPause(id, caller.signed(body.by))))
    except UnknownPause as error:
        raise NotFound(str(error)) from error
