"""The ledger, for guards on other machines, and its alerts, budgets and webhook log."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tailstop.core.tokens import Token
from tailstop.ledger import Alerts, BudgetUse, CancelDelivery, Deliveries, Ledger, Redeliver, SendTest, serve
from tailstop_collector.api.plumbing import Parts, answer, on_guard_threads, on_ledger_threads, read_body, role_refused

router = APIRouter(tags=["alerts"])


async def operate(request: Request) -> Response:
    """The ledger of guards on other machines. Each of their calls waits here, so it takes no dependencies."""
    if (caller := request.scope["caller"]).role == "reader":
        raise role_refused(caller)
    return await _serve(request.app.state.collector.ledger, await read_body(request), caller)


@on_guard_threads
def _serve(ledger: Ledger, body: bytes, caller: Token) -> Response:
    return Response(serve(ledger, body, caller), media_type="application/msgpack")


@router.get("/alerts")
@on_ledger_threads
def list_alerts(parts: Parts) -> Response:
    """What has fired, and what has resolved since."""
    return answer({"alerts": parts.ledger.do(Alerts())})


@router.get("/budgets")
@on_ledger_threads
def list_budget_use(parts: Parts) -> Response:
    """How much of each shared budget is gone."""
    return answer({"budgets": parts.ledger.do(BudgetUse())})


@router.get("/deliveries")
@on_ledger_threads
def list_deliveries(parts: Parts, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Response:
    """The webhook log, newest first."""
    return answer({"deliveries": parts.ledger.do(Deliveries(limit))})


@router.post("/deliveries/{delivery_id}/retry")
@on_ledger_threads
def retry_delivery(parts: Parts, delivery_id: str) -> Response:
    parts.ledger.do(Redeliver(delivery_id))
    return answer({"id": delivery_id})


@router.post("/deliveries/{delivery_id}/cancel")
@on_ledger_threads
def cancel_delivery(parts: Parts, delivery_id: str) -> Response:
    """Stop trying a pending delivery. The answer is the delivery as it now is."""
    return answer(parts.ledger.do(CancelDelivery(delivery_id)))


@router.post("/webhooks/{name:path}/test")
@on_ledger_threads
def send_test(parts: Parts, name: str) -> Response:
    """Send a test event. The answer names its entry in the webhook log."""
    parts.publish()
    return answer({"id": parts.ledger.do(SendTest(name))})
