"""What two guards tell each other when one call passes both: the SDK's, and then a gateway's.

The first guard names its hold in a request header. The second takes that hold over in the ledger (see
`ledger/handover.py`) and settles it, so the call is charged once, by the guard that the caller cannot change. The first
guard has already shaped the request and counted its tool calls, and it writes the span. If the second guard refuses or
cuts the reply, it says why in a response header.
"""

from collections.abc import Mapping
from urllib.parse import parse_qsl, urlencode

from tailstop.core.refusal import Refusal
from tailstop.ledger import RunStatus
from tailstop.providers.errors import ErrorReply, provider_error
from tailstop.providers.types import Format

CALL_HEADER = "x-tailstop-call"
REFUSAL_HEADER = "x-tailstop-refusal"
TRY_AGAIN = "reply-outgrew-share"  # the rule of a refusal that asks the first guard to admit the call once more


def name_hold(run_id: str, call_id: str) -> dict[str, str]:
    return {CALL_HEADER: f"{run_id.encode(errors='replace').hex()}/{call_id}"}


def hold_named_in(headers: Mapping[str, str]) -> tuple[str, str] | None:
    """The ids of the run and the call. Anyone can send the header, so only the ledger knows whether it is true."""
    run_id, _, call_id = headers.get(CALL_HEADER, "").partition("/")
    try:
        return (bytes.fromhex(run_id).decode(), call_id) if call_id else None
    except ValueError:
        return None


def error_reply(refusal: Refusal, family: str, wire: Format | None = None) -> ErrorReply:
    """The refusal as an error of this family of providers, which their SDKs do not retry."""
    error = provider_error(family, refusal.message, wire)
    fields = {"run": refusal.run_id, "rule": refusal.rule, "reason": refusal.reason[:500], "killed": +refusal.killed}
    error.headers[REFUSAL_HEADER] = urlencode({"kind": refusal.kind, **fields}, errors="replace")
    return error


def refusal_named_in(headers: Mapping[str, str]) -> Refusal | None:
    if not (fields := dict(parse_qsl(headers.get(REFUSAL_HEADER, "")))):
        return None
    run_id, rule, reason = (fields.get(name, "") for name in ("run", "rule", "reason"))
    return Refusal(run_id, rule, reason, killed=fields.get("killed") == "1", ceiling=fields.get("kind") == "budget")


def try_again(run_id: str) -> Refusal:
    """The request carries the first guard's output limit, so only that guard can ask for a longer reply."""
    return Refusal(run_id, TRY_AGAIN, "a reply was cut short at its share of the budget")


def writes_span(status: RunStatus, *, took_over: bool, cut_short: bool, refused_later: bool) -> bool:
    """Of two guards the first writes the span, unless the second kept from it the reply that shows the cost."""
    if took_over:
        return cut_short
    return not (status.cut_elsewhere or (refused_later and not status.counted))
