"""What the gateway itself answers."""

import msgspec
from aiohttp import web

from tailstop.guard import Refusal


def refused(refusal: Refusal, request: web.BaseRequest) -> web.Response:
    # Codex ends its turn on a 429 too, but then shows its own words in place of the budget's name.
    status = 400 if request.headers.get("originator", "").startswith("codex") else refusal.status
    return web.Response(status=status, headers=refusal.headers, body=refusal.body)


def failed(status: int, cause: str) -> web.Response:
    """One body that the SDKs of all three providers read. Only trouble with the upstream is worth a retry."""
    error = {"type": "tailstop_gateway_error", "code": status, "message": f"Tailstop gateway: {cause}"}
    return web.Response(
        status=status,
        headers={} if status in (502, 504) else {"x-should-retry": "false"},
        content_type="application/json",
        body=msgspec.json.encode({"type": "error", "error": error}),
    )
