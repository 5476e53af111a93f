"""The health check."""

from typing import Literal

from fastapi import APIRouter, Response

from tailstop_collector.api.plumbing import Parts, answer

router = APIRouter(tags=["operating"])


@router.get("/healthz")
async def health(parts: Parts, only: Literal["spans", "calls"] | None = None) -> Response:
    """200 when spans can be stored, guards' calls can be admitted, and all that was started with it is ready."""
    trouble = parts.trouble(spans=only != "calls", calls=only != "spans")
    return answer({"error": trouble}, 503) if trouble else answer({"status": "ok"})
