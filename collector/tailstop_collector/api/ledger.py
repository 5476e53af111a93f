from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from tailstop.ledger import serve
from tailstop_collector.api.plumbing import read_body

router = APIRouter()


@router.post("/ledger", include_in_schema=False)
async def operate(request: Request) -> Response:
    """The ledger of guards on other machines. Each of their calls waits here, so it takes no dependencies."""
    ledger, admin = request.app.state.collector.ledger, request.scope["role"] == "admin"
    result = await run_in_threadpool(serve, ledger, await read_body(request), admin)
    return Response(result, media_type="application/msgpack")
