"""Which role may use which route, and the log of what personal tokens have changed.

An admin may use every route. A reader may use those that change nothing: each GET but for `ADMINS_READS`, and
`READERS_POSTS`. An agent may use `AGENTS_ROUTES`, and with a personal token also `OWNERS_ROUTES`, for its own runs.
Any other route is for admins alone.
"""

from contextlib import nullcontext, suppress

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from tailstop.access import Denied
from tailstop.core.identity import owner_in
from tailstop.core.tokens import Token
from tailstop.deadline import Deadline
from tailstop.errors import TailstopError, log
from tailstop.ledger import GetRuns, NoteEdit
from tailstop_collector.api.plumbing import NotFound, on_ledger_threads, role_refused
from tailstop_collector.api.runs import find
from tailstop_collector.collector import Collector

PREFIX = "/api/v1"
NOTE_SECONDS = 2

OTLP_ROUTES = {"POST /v1/traces", "POST /v1/logs", "POST /v1/metrics"}
JOB_ROUTES = {
    "GET /runs/{run_id}/status",
    "POST /runs/{run_id}/end",
    "POST /runs/{run_id}/outcome",
    "POST /runs/{run_id}/progress",
}
AGENTS_ROUTES = {*OTLP_ROUTES, *JOB_ROUTES, "GET /me", "POST /hook"}
OWNERS_ROUTES = {
    "GET /runs",
    "GET /runs/{run_id}",
    "GET /runs/{run_id}/steps",
    "GET /runs/{run_id}/spans/{span_id}",
    "GET /runs/{run_id}/transcript",
    "GET /runs/{run_id}/spend",
    "GET /runs/{run_id}/context",
    "POST /runs/{run_id}/kill",
}
ADMINS_READS = {"GET /tokens", "GET /runs/{run_id}/snapshot"}  # a snapshot has text even where none is captured
READERS_POSTS = {
    "POST /sql",
    "POST /budgets/sheet",
    "POST /config/check",
    "POST /config/edit",
    "POST /rules/backtest",
    "POST /rules/missing-labels",
    "POST /rules/status",
    "POST /rules/suggest",
}


async def check_role(request: Request) -> None:
    """A dependency of every route."""
    caller: Token | None = request.scope["caller"]
    if caller is None or caller.role == "admin":  # None on a path that needs no token
        return
    route = route_of(request)
    if caller.role == "reader" and _only_reads(route) and route not in ADMINS_READS:
        return
    if not (caller.role == "agent" and route in AGENTS_ROUTES) and not (caller.owner and route in OWNERS_ROUTES):
        raise role_refused(caller)
    if caller.owner and "run_id" in request.path_params:
        await run_in_threadpool(_check_owner, request.app.state.collector, request.path_params["run_id"], caller.owner)


def route_of(request: Request) -> str:
    return f"{request.method} {request.scope['route'].path_format.removeprefix(PREFIX)}"


async def note_edit(request: Request) -> None:
    """For a personal token's request that has succeeded. The change stands even if the ledger cannot take the note."""
    if "route" in request.scope and not _only_reads(route := route_of(request)) and route not in AGENTS_ROUTES:
        await _note(request.app.state.collector, NoteEdit(request.scope["caller"].name, route))


def _only_reads(route: str) -> bool:
    return route.startswith("GET ") or route in READERS_POSTS


@on_ledger_threads
def _note(parts: Collector, note: NoteEdit) -> None:
    try:
        with Deadline(NOTE_SECONDS):
            parts.ledger.do(note)
    except TailstopError as error:
        log.warning('The token "%s" did %s, which could not be recorded: %s', note.by, note.request, error)


def _check_owner(parts: Collector, run_id: str, owner: str) -> None:
    """The ledger and the store may each know a run that the other does not. Neither may say that it is another's."""
    state = parts.ledger.do(GetRuns([run_id])).get(run_id)
    owners = {owner_in(state.labels)} if state else set()
    with suppress(NotFound) if state else nullcontext():
        owners.add(owner_in(find(parts, run_id).labels))
    if owners != {owner}:
        raise Denied(403, f'the run "{run_id}" belongs to another token')
