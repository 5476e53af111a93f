"""What the guard tells its driver to do."""

from msgspec import Struct


class Go(Struct, gc=False):
    body: bytes | None = None  # None: the request's own
    headers: dict[str, str] = {}  # to set on the request, in lower case


class Wait(Struct, gc=False):
    """Sleep, then call `admit` again."""

    seconds: float


class Refusal(Struct, kw_only=True):
    run_id: str
    rule: str
    reason: str
    killed: bool  # false when only this call is refused
    last_answer: str | None = None
    snapshot: str | None = None
    status: int = 402  # this and the rest are the provider's own error, and empty for a tool call
    headers: dict[str, str] = {}
    body: bytes = b""
    event: bytes = b""  # ends a stream that has already begun
