"""The collector's routes, behind one access check."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tailstop.access import Access, Denied
from tailstop.config.file import ConfigError, EditConflict
from tailstop.core.tokens import Forbidden
from tailstop.errors import TailstopError
from tailstop.ledger import LedgerUnreachable, NotAllowed, UnknownRun, UnknownToken
from tailstop_collector.api import (
    charts,
    compare,
    config,
    control,
    data,
    health,
    hook,
    jobs,
    ledger,
    limits,
    metrics,
    pauses,
    problems,
    roles,
    rules,
    runs,
    spend,
    tokens,
    transcript,
)
from tailstop_collector.api import otlp as otlp
from tailstop_collector.api.plumbing import SCHEMAS, BodyTooLarge, NotFound, answer
from tailstop_collector.collector import Collector
from tailstop_collector.store import Overloaded

ASSETS = "/docs-assets"
OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")
LEDGER_PATH = f"{roles.PREFIX}/ledger"
STATUSES = {
    NotAllowed: 403,
    Forbidden: 403,
    NotFound: 404,
    UnknownToken: 404,
    UnknownRun: 404,
    EditConflict: 409,
    BodyTooLarge: 413,
    LedgerUnreachable: 503,
    Overloaded: 503,
}


def build_app(collector: Collector, access: Access) -> FastAPI:
    app: FastAPI = FastAPIOffline(
        title="Tailstop",
        version=version("tailstop"),
        static_url=ASSETS,
        redoc_url=None,
        dependencies=[Depends(roles.check_role)],
    )
    app.state.collector = collector
    app.add_route(LEDGER_PATH, ledger.operate, ["POST"], include_in_schema=False)
    app.include_router(otlp.router)
    app.include_router(health.router)
    app.include_router(metrics.router)
    app.include_router(runs.escaped, prefix=roles.PREFIX)
    # A run's id may hold slashes, so `runs` goes last: its route for one run would swallow any after it.
    for module in (
        charts,
        compare,
        config,
        control,
        data,
        hook,
        jobs,
        ledger,
        limits,
        pauses,
        problems,
        rules,
        spend,
        tokens,
        transcript,
        runs,
    ):
        app.include_router(module.router, prefix=roles.PREFIX)
    for kind in (TailstopError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(AccessCheck, access=access)
    _describe(app)
    return app


class AccessCheck:
    """Turns away a request with no good token, and notes who the caller is. `roles` says what each may do."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        try:
            self.access.check_page(headers.get("host"), headers.get("origin"), headers.get("sec-fetch-dest"))
            is_open = path in OPEN_PATHS or path.startswith(f"{ASSETS}/")
            caller = scope["caller"] = None if is_open else await self.access.acaller(headers.get("authorization"))
        except Denied as denial:
            await answer({"error": str(denial)}, denial.status)(scope, receive, send)
            return

        async def note_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] < 300:
                await roles.note_edit(Request(scope))
            await send(message)

        is_noted = caller and caller.is_personal and path != LEDGER_PATH
        await self.app(scope, receive, note_and_send if is_noted else send)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return answer({"error": "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())}, 400)
    if isinstance(error, HTTPException):
        return answer({"error": error.detail}, error.status_code)
    if isinstance(error, Denied):
        return answer({"error": str(error)}, error.status)
    if isinstance(error, ConfigError):
        return answer({"error": str(error), "faults": error.faults}, 400)
    status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 400)
    return answer({"error": str(error)}, status)


def _describe(app: FastAPI) -> None:
    generate = app.openapi

    def with_structs() -> dict[str, Any]:
        document = generate()
        components = document.setdefault("components", {})
        components["schemas"] = SCHEMAS
        components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        for operations in document["paths"].values():
            for operation in operations.values():
                operation["responses"].pop("422", None)
                operation["responses"]["400"] = {"description": 'Bad input: {"error": "the cause"}'}
        return document

    app.openapi = with_structs  # type: ignore[method-assign]
