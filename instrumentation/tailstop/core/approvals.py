"""A tool call that waits for a person, as the API, the commands and the dashboard show it."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Status = Literal["pending", "approved", "denied", "expired", "withdrawn"]
Cause = Literal["approval", "unfinished"]

CAUSES: dict[Cause, str] = {
    "approval": "{tool} needs approval",
    "unfinished": "an earlier attempt at {tool} never finished, and may have been applied; approve only if it was not",
}


class Approval(Struct, kw_only=True):
    id: str
    run_id: str
    task: str
    tool: str
    arguments: str  # JSON, with credentials blacked out
    operation_id: str
    cause: Cause
    status: Status = "pending"
    requested_at: datetime
    expires_at: datetime
    decided_at: datetime | None = None
    by: str = ""
    reason: str = ""  # the person's

    @property
    def question(self) -> str:
        return CAUSES[self.cause].format(tool=self.tool)
