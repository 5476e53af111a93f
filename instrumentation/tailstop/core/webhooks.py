"""Where events are sent, and what they say."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct

DRILL_LABEL = "tailstop.drill"

EventType = Literal[
    "run.killed",
    "run.resumed",
    "approval.requested",
    "alert.firing",
    "alert.resolved",
    "pause.started",
    "pause.ended",
    "problem.opened",
    "problem.grew",
    "webhook.test",
]


class Webhook(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[^\x00-\x1f]{1,200}$")]
    url: str = ""
    url_env: str | None = None  # for an address that is itself a secret, as Slack's are
    secret_env: str | None = None
    format: Literal["standard", "slack"] = "standard"
    events: list[EventType] | None = None

    def __post_init__(self) -> None:
        if bool(self.url) == bool(self.url_env):
            raise ValueError("give either `url` or `url_env`")
        if self.url:
            check_url(self.url)
        for setting, name, held in ("url_env", self.url_env, "address"), ("secret_env", self.secret_env, "secret"):
            if name is not None and (not (name.isascii() and name.isidentifier()) or name.startswith("whsec_")):
                raise ValueError(f"`{setting}` is the name of an environment variable, not the {held} itself")

    def takes(self, kind: EventType) -> bool:
        """News of problems is for people, so a standard webhook gets it only if it asks."""
        if self.events is not None:
            return kind in self.events
        return self.format == "slack" or not kind.startswith("problem.")


class Notice(Struct):
    """The body of a webhook."""

    type: EventType
    timestamp: str
    data: dict[str, Any]


class PostOutcome(Struct):
    status: int | None = None
    error: str | None = None  # None when it was delivered
    retry_after_seconds: float = 0


def check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:  # its message may quote a part of a password
        is_valid = False
    if not is_valid:
        raise ValueError("the address must start with http:// or https:// and name a host")
