"""What to send after a provider has rejected a request that the guard edited.

Each rejection takes back one edit, until the request is as the application wrote it. If the error names the edit, that
one goes first. Otherwise they go in the order of `_guess`, with the output limit last, since it guards the ceiling.
The call is planned and held again each time, and `CallPlan.limit_to_send` decides whether it is safe without a limit.

A fallback is a change to the call's Quirks. It is remembered only once the provider has accepted the request, so an
application's own bad request teaches nothing. A request that may have had effects is sent again only for an error that
names our edit, since that shows that the provider stopped at checking it.
"""

import time
from typing import Any

from msgspec import structs

from tailstop.errors import log
from tailstop.guard.charges import LEAST_MODEL_LIMIT
from tailstop.guard.guard import Guard
from tailstop.guard.memory import Quirks
from tailstop.guard.plan import CallPlan
from tailstop.guard.request import ModelRequest
from tailstop.providers import rejections

DOUBT_SECONDS = 600  # a rejection that named no cause may have been chance, so the limit is tried again after this
FOR_THE_RUN = ("no_advice", "no_shaping")  # these depend on the conversation more than on the server

Change = dict[str, Any]  # fields of Quirks


class Fallbacks:
    def __init__(self, request: ModelRequest) -> None:
        self._request = request
        self._proven: Change = {}
        self._last: Change = {}

    def take_back_an_edit(self, plan: CallPlan, status: int, error: str) -> bool:
        """False when no edit is left that could be the cause."""
        request, memory = self._request, plan.memory
        messages = len(request.shown.messages)
        edited_messages = (plan.has_policy or memory.advised) and memory.unsigned_messages < messages
        if edited_messages and rejections.thinking_is_invalid(error):
            memory.unsigned_messages = messages
            return True
        change = self._named(plan, status, error)
        if change and not change.keys() <= request.on_trial.keys():
            self._proven |= change
        elif status == rejections.RATE_LIMITED or request.shown.effects or not (change := self._guess(plan)):
            return False
        self._last = change
        request.on_trial |= change
        return True

    def is_stuck(self, plan: CallPlan) -> bool:
        """Whether the last fallback was to leave out the limit, and the ceiling has no room for that."""
        return "limit_doubted_until" in self._last and plan.limit is not None

    def remember(self, guard: Guard, plan: CallPlan) -> None:
        """The provider has accepted the request, so the last edit that was taken back was at fault."""
        learned, key = self._proven | self._last, (self._request.route.host, self._request.model)
        if learned:
            log.info("%s rejected an edit to a request for %s. From now on: %s", *key, ", ".join(learned))
        plan.memory.quirks |= {name: learned.pop(name) for name in FOR_THE_RUN if name in learned}
        learned.pop("caps_output", None)  # the room that a context window leaves differs from call to call
        guard.quirks.put(key, structs.replace(guard.quirks.get(key) or Quirks(), **learned))

    def _named(self, plan: CallPlan, status: int, error: str) -> Change:
        request, limit = self._request, plan.limit
        if limit and (largest := rejections.stated_largest_request(error)):
            return {"largest_request": largest}
        if status == rejections.RATE_LIMITED:
            return {}
        if request.asked_for_usage and rejections.knows_no_field(error, "stream_options"):
            return {"refuses_stream_options": True}
        field, added = request.sent_limit_field, plan.admit.cost.output_limit is None
        if field and (added or field != request.shown.limit_field) and rejections.knows_no_field(error, field):
            others = [other for other in request.wire.limit_fields if other != field]
            if others and "limit_field" not in request.on_trial:
                return {"limit_field": others[0]}
            return {"takes_no_limit": True} if added else {}
        if limit and added and rejections.limit_too_large(error):
            most = rejections.stated_output_most(error)
            return {"caps_output": True} | ({"output_most": most} if LEAST_MODEL_LIMIT <= most < limit else {})
        return {}

    def _guess(self, plan: CallPlan) -> Change:
        request, own_limit = self._request, plan.admit.cost.output_limit
        if request.advised:
            return {"no_advice": True} if request.advised == "inside" else {"advice_inside": True}
        if own_limit is not None and request.sent_limit_field not in ("", request.shown.limit_field):
            return {"limit_field": request.shown.limit_field}
        if request.asked_for_usage:
            return {"refuses_stream_options": True}
        if not plan.quirks.no_shaping and any(action.startswith(("context:", "route:")) for action in plan.actions):
            return {"no_shaping": True}
        if plan.limit and own_limit is None and "limit_doubted_until" not in request.on_trial:
            return {"limit_doubted_until": time.monotonic() + DOUBT_SECONDS}
        return {}
