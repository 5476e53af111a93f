"""What every route needs: the collector's parts, the runs asked about, and Structs in and out.

Routes run in lanes, each with its own threads, so that no kind of request waits behind another. A plain `def` route
has FastAPI's threads, which readers of a slow store may all hold.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

import msgspec
from fastapi import Depends, Query, Request, Response

from tailstop.access import Denied
from tailstop.core.identity import OWNER_LABEL
from tailstop.core.runs import Status
from tailstop.core.tokens import Token
from tailstop.errors import TailstopError
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.collector import Collector
from tailstop_collector.store import Overloaded

Shape = TypeVar("Shape")
Arguments = ParamSpec("Arguments")

MAX_BODY_BYTES = 8 * 1024 * 1024
LANE_SECONDS = 30
SCHEMAS: dict[str, Any] = {}


class NotFound(TailstopError):
    pass


class BodyTooLarge(TailstopError):
    pass


async def _collector(request: Request) -> Any:
    return request.app.state.collector


async def _caller(request: Request) -> Any:
    return request.scope["caller"]


Asker = Annotated[Token, Depends(_caller)]


def role_refused(caller: Token) -> Denied:
    if not caller.is_personal:
        return Denied(403, "this needs the admin token")
    return Denied(403, f'the token "{caller.name}" has the role {caller.role}, which may not do this')


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise BodyTooLarge(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


async def _selection(
    caller: Asker,
    task: str | None = None,
    status: Status | None = None,
    model: str | None = None,
    session: str | None = None,
    rule: Annotated[str | None, Query(description="Killed or flagged by this rule")] = None,
    label: Annotated[list[str] | None, Query(description="name=value; may be repeated")] = None,
    since: Annotated[str | None, Query(description="Started at or after: an ISO time, or an age such as 24h")] = None,
    until: Annotated[str | None, Query(description="Started before")] = None,
    search: Annotated[str | None, Query(description="Part of an id, task, session or story")] = None,
    waste: Annotated[str | None, Query(description="With this kind of waste")] = None,
    problem: Annotated[str | None, Query(description="With the problem of this id")] = None,
    cost_rank: Annotated[str | None, Query(description="Such as 1-10, the ten costliest of the rest")] = None,
    where: Annotated[str | None, Query(description="In the rules' language")] = None,
) -> Selection:
    return Selection(
        task=task,
        status=status,
        model=model,
        session=session,
        rule=rule,
        label=[*(label or []), f"{OWNER_LABEL}={caller.owner}"] if caller.owner else label,
        since=since,
        until=until,
        waste=waste,
        problem=problem,
        cost_rank=cost_rank,
        search=search,
        condition=where,
    )


class Lane:
    """A decorator that runs a route on this lane's threads."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)

    def __call__(self, route: Callable[Arguments, Shape]) -> Callable[Arguments, Awaitable[Shape]]:
        @wraps(route)
        async def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Shape:
            work = self._threads.submit(route, *args, **kwargs)
            answered = asyncio.wrap_future(work)
            await asyncio.wait([answered], timeout=LANE_SECONDS)
            if work.cancel():
                raise Overloaded(f"too many such requests are waiting; this one was not begun in {LANE_SECONDS:g} s")
            return await answered

        return run


on_guard_threads = Lane("guard", 40)  # only for guards' operations
on_ledger_threads = Lane("ledger", 40)  # for what must answer while the store hangs
on_bulk_threads = Lane("bulk", 2)  # for long work in Python, which takes the interpreter from the guards
on_sql_threads = Lane("sql", 4)  # a user's SQL may take a core, and memory that ingest needs too

Parts = Annotated[Collector, Depends(_collector)]
Selected = Annotated[Selection, Depends(_selection)]
RawBody = Annotated[bytes, Depends(read_body)]


def body_of(shape: type[Shape]) -> Any:
    """For a parameter written `body: Annotated[MyStruct, body_of(MyStruct)]`. No body counts as `{}`."""

    async def decode(raw: RawBody) -> Shape:
        try:
            return msgspec.json.decode(raw or b"{}", type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TailstopError(f"the request's body is not valid: {error}") from error

    return Depends(decode)


def answer(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def returns(shape: object, takes: object = None) -> dict[str, Any]:
    """A route's `openapi_extra`, since FastAPI cannot describe Structs."""
    (given, taken), schemas = msgspec.json.schema_components([shape, takes], ref_template="#/components/schemas/{name}")
    SCHEMAS.update(schemas)
    extra: dict[str, Any] = {"responses": {"200": {"content": {"application/json": {"schema": given}}}}}
    if takes:
        extra["requestBody"] = {"content": {"application/json": {"schema": taken}}}
    return extra
