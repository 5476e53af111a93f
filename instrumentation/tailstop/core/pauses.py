"""A pause refuses the calls of the runs that it selects, until it ends. It kills none."""

import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct, field

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.refusal import PAUSE, Refusal

Words = Annotated[str, Meta(max_length=2000)]
Name = Annotated[str, Meta(min_length=1, max_length=2000)]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Pause(Struct, kw_only=True):
    """It selects the runs that match all of its task, labels and session, and every run if it has none."""

    id: str = field(default_factory=lambda: f"pause-{secrets.token_hex(4)}")
    task: str | None = None
    labels: dict[str, str] = {}
    session: str | None = None
    by: str = ""
    reason: str = ""
    rule: str | None = None  # the window rule that made it, and the group for which that held
    group: str | None = None
    notify: list[str] | None = None
    started_at: datetime | None = None  # the ledger sets it
    until: datetime | None = None  # None lasts until a person ends it
    ended_at: datetime | None = None
    ended_by: str | None = None  # None when its time ran out

    def holds_at(self, now_ns: int) -> bool:
        return not self.ended_at and (self.until is None or now_ns / NS_PER_SECOND < self.until.timestamp())

    def selects(self, task: str, session: str | None, labels: Mapping[str, str]) -> bool:
        return (
            self.session in (None, session)
            and (self.task is None or _matches(task, self.task))
            and all(name in labels and _matches(labels[name], wanted) for name, wanted in self.labels.items())
        )

    @property
    def subject(self) -> str:
        parts = [f"task {self.task}"] if self.task is not None else []
        parts += [f"{name}={value}" for name, value in self.labels.items()]
        parts += [f"session {self.session}"] if self.session is not None else []
        return ", ".join(parts) or "everything"

    @property
    def end_in_words(self) -> str:
        return f"until {self.until.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if self.until else "until it is unpaused"

    def refusal(self, run_id: str, step: int = 0) -> Refusal:
        why = f": {self.reason}" if self.reason else ""
        return Refusal(
            run_id, PAUSE, f"{self.subject} is paused {self.end_in_words} ({self.id}, by {self.by}){why}", step
        )


class PauseRequest(Struct, kw_only=True, forbid_unknown_fields=True):
    """What a person asks for."""

    task: Name | None = None
    labels: dict[Name, Name] = {}
    session: Name | None = None
    all: bool = False
    length: str | None = field(default=None, name="for")
    until: str | None = None
    by: Words = "the API"
    reason: Words = ""

    def pause(self, now: datetime) -> Pause:
        """Raises ValueError with the cause."""
        if self.all == bool(self.task or self.labels or self.session):
            raise ValueError("say what to pause: a task, labels or a session, or else `all` alone")
        until = end_of(self.length, self.until, now)
        return Pause(
            task=self.task, labels=self.labels, session=self.session, by=self.by, reason=self.reason, until=until
        )


def end_of(length: str | None, until: str | None, now: datetime) -> datetime | None:
    """The end that a person gave as a length of time or as a time, which is UTC unless it says otherwise."""
    if length is not None and until is not None:
        raise ValueError("give `for` or `until`, not both")
    if length is not None:
        match = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([smhdw])", length.strip())
        if not match or not float(match[1]):
            raise ValueError(f'"{length}" is not a length of time such as 90s, 30m, 8h or 2d')
        return now + timedelta(**{_UNITS[match[2]]: float(match[1])})
    if until is None:
        return None
    try:
        end = datetime.fromisoformat(until.strip())
        end = end.astimezone(UTC) if end.tzinfo else end.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(f'"{until}" is not a time such as 2027-01-31T09:00Z') from None
    if end <= now:
        raise ValueError(f'the time "{until}" has passed')
    return end


def pause_on(
    pauses: Iterable[Pause], now_ns: int, task: str, session: str | None, labels: Mapping[str, str]
) -> Pause | None:
    return next((one for one in pauses if one.selects(task, session, labels) and one.holds_at(now_ns)), None)


def _matches(value: str, wanted: str) -> bool:
    """A name such as "acme [eu]" is not a pattern that matches itself."""
    return value == wanted or fnmatchcase(value, wanted)
