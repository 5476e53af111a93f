"""The one form of a "no", from the ledger to the application."""

from typing import Literal

from msgspec import Struct

PAUSE = "pause"  # the rule of a refusal by a pause


class Refusal(Struct, gc=False, omit_defaults=True):
    """Why a call may not be made. The ledger stores a run's kill as one."""

    run_id: str  # an outer run's, when that is the one that was killed
    rule: str
    reason: str
    step: int = 0
    killed: bool = False  # else this call alone is refused
    enforced: bool = True  # false when the run has no guard, so that the kill is only a request
    ceiling: bool = False  # a budget refused, not a rule or a person
    # A guard adds these two for the application. They never reach the ledger.
    last_answer: str | None = None
    snapshot: str | None = None
    next_step: str = ""  # for a person at a coding CLI: how to go on, and a link to the run

    @property
    def kind(self) -> Literal["kill", "budget", "pause", "other"]:
        return "kill" if self.killed else "budget" if self.ceiling else "pause" if self.rule == PAUSE else "other"

    @property
    def message(self) -> str:
        stopped = f"stopped run {self.run_id}" if self.killed else "refused this call"
        message = f"Tailstop {stopped} ({self.rule}): {self.reason}"
        return f"{message.rstrip('.')}. {self.next_step}" if self.next_step else message
