"""What the guard tells its driver to do."""

from enum import Enum
from typing import Final
from urllib.parse import parse_qsl, urlencode

from msgspec import Struct

from tailstop.providers.errors import provider_error
from tailstop.providers.routes import with_model
from tailstop.providers.types import Format

CALL_HEADER = "x-tailstop-call"  # from one guard to the next: the run and the hold that this call already has
REFUSAL_HEADER = "x-tailstop-refusal"  # and back
TRY_AGAIN = "reply-outgrew-share"  # the rule of a refusal that asks the first guard to admit the call once more


class Go(Struct, gc=False):
    body: bytes | None = None  # None: the request's own
    headers: dict[str, str] = {}  # to set on the request, in lower case
    model: str = ""  # when routing has changed a model that the address names

    def url(self, url: str) -> str:
        return with_model(url, self.model) if self.model else url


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

    @property
    def message(self) -> str:
        stopped = f"stopped run {self.run_id}" if self.killed else "refused this call"
        return f"Tailstop {stopped} ({self.rule}): {self.reason}"


def in_words_of(family: str, refusal: Refusal, wire: Format | None = None) -> Refusal:
    """Fills in the provider's own error."""
    error = provider_error(family, refusal.message, wire)
    fields = {
        "run": refusal.run_id,
        "rule": refusal.rule,
        "reason": refusal.reason[:500],
        "killed": int(refusal.killed),
    }
    refusal.status, refusal.body, refusal.event = error.status, error.body, error.event
    refusal.headers = error.headers | {REFUSAL_HEADER: urlencode(fields, errors="replace")}
    return refusal


def refusal_in(header: str) -> Refusal:
    fields = dict(parse_qsl(header))
    run_id, rule, reason = (fields.get(name, "") for name in ("run", "rule", "reason"))
    return Refusal(run_id=run_id, rule=rule, reason=reason, killed=fields.get("killed") == "1")


class Again(Enum):
    AGAIN = "again"


AGAIN: Final = Again.AGAIN  # drop the reply, and admit and send the call once more
