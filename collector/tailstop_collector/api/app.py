"""The collector's routes, behind one access check."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tailstop.access import Access, Denied
from tailstop.config.file import ConfigError, EditConflict
from tailstop.errors import TailstopError
from tailstop.ledger import LedgerUnreachable, NotAllowed, UnknownRun
from tailstop_collector.api import (
    charts,
    compare,
    config,
    control,
    data,
    health,
    ledger,
    limits,
    metrics,
    rules,
    runs,
    spend,
)
from tailstop_collector.api import otlp as otlp
from tailstop_collector.api.plumbing import SCHEMAS, BodyTooLarge, NotFound, answer
from tailstop_collector.collector import Collector
from tailstop_collector.store import Overloaded

ASSETS = "/docs-assets"
OPEN_PATHS = ("/healthz", "/docs", "/openapi.json")
AGENT_PATHS = ("/v1/traces", "/v1/logs", "/v1/metrics", "/api/v1/ledger")
STATUSES = {
    NotAllowed: 403,
    NotFound: 404,
    UnknownRun: 404,
    EditConflict: 409,
    BodyTooLarge: 413,
    LedgerUnreachable: 503,
    Overloaded: 503,
}


def build_app(collector: Collector, access: Access) -> FastAPI:
    app: FastAPI = FastAPIOffline(title="Tailstop", version=version("tailstop"), static_url=ASSETS, redoc_url=None)
    app.state.collector = collector
    app.include_router(otlp.router)
    app.include_router(health.router)
    app.include_router(metrics.router)
    # A run's id may hold slashes, so `runs` goes last: its route for one run would swallow any after it.
    for module in (charts, compare, config, control, data, ledger, limits, rules, spend, runs):
        app.include_router(module.router, prefix="/api/v1")
    for kind in (TailstopError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(AccessCheck, access=access)
    _describe(app)
    return app


class AccessCheck:
    """Lets a request through if its caller may use the path, and notes the caller's role."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.app, self.access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        try:
            self.access.check_page(headers.get("host"), headers.get("origin"), headers.get("sec-fetch-dest"))
            if path not in OPEN_PATHS and not path.startswith(f"{ASSETS}/"):
                scope["role"] = self.access.role(headers.get("authorization"))
                if scope["role"] != "admin" and path not in AGENT_PATHS:
                    raise Denied(403, "this needs the admin token")
        except Denied as denial:
            await answer({"error": str(denial)}, denial.status)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        return answer({"error": "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in error.errors())}, 400)
    if isinstance(error, HTTPException):
        return answer({"error": error.detail}, error.status_code)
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
