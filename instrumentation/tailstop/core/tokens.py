"""Tokens: who a caller is, and what a personal token fixes for the runs that it starts.

A personal agent's token puts its name on each of its runs, as the label `tailstop.owner`. That label is the run's
owner in the guard, the ledger and the store alike. The two shared tokens own nothing, and may act in any run.
"""

import hashlib
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Literal

from msgspec import Struct, structs

from tailstop.core.accounts import RunInfo
from tailstop.core.identity import MAX_LABELS, OWNER_LABEL, RESERVED_LABELS, add_labels
from tailstop.core.selectors import matches_any
from tailstop.errors import TailstopError

Role = Literal["agent", "reader", "admin"]

PREFIX = "tailstop_"  # of a personal token's secret
NAME = re.compile(r"[A-Za-z0-9][\w.@+-]{0,63}", re.ASCII)
TRACE_ID = re.compile(r"[0-9a-f]{32}")
MAX_FIXED = MAX_LABELS // 2  # labels, and patterns of tasks
MAX_TEXT_CHARS = 200


class Forbidden(TailstopError):
    """The token is good, but this run or task is not for it."""


class Token(Struct, frozen=True):
    name: str
    role: Role
    labels: dict[str, str] = {}
    tasks: list[str] = []  # patterns; none allows any task
    created_at: datetime | None = None  # None for a shared token
    expires_at: datetime | None = None
    revoked_at: datetime | None = None
    others_labels: frozenset[tuple[str, str]] = frozenset()  # fixed by other tokens, so not for this one to give

    @property
    def is_personal(self) -> bool:
        return self.created_at is not None

    @property
    def owner(self) -> str:
        """The name to whose runs it is confined, or "" if it is not confined."""
        return self.name if self.role == "agent" and self.is_personal else ""

    def signed(self, by: str) -> str:
        """The name to record for a decision. Only a shared token's holder may say who they are."""
        return self.name if self.is_personal else by

    def lapse(self, now: datetime) -> str | None:
        """Why it no longer holds."""
        if self.revoked_at:
            return f'the token "{self.name}" was revoked'
        if self.expires_at and self.expires_at <= now:
            return f'the token "{self.name}" expired at {self.expires_at:%Y-%m-%d %H:%M} UTC'
        return None

    def fixed_labels(self, given: Mapping[str, str]) -> dict[str, str]:
        """Its own labels, and then those of `given` that it may use."""
        allowed = {
            name: value
            for name, value in given.items()
            if not name.startswith(RESERVED_LABELS) and (name, value) not in self.others_labels
        }
        return add_labels({OWNER_LABEL: self.name, **self.labels}, allowed)

    def fixed_task(self, task: str) -> str:
        """The task if the token allows it, else the token's first."""
        return task if not self.tasks or matches_any(task, self.tasks) else self.tasks[0]

    def check_task(self, task: str) -> None:
        """For a task that a caller has named. A plain name can take its place, but a pattern cannot."""
        if (fixed := self.fixed_task(task)) != task and re.search(r"[*?\[]", fixed):
            raise Forbidden(f'the token "{self.name}" is not for the task "{task}", only for {", ".join(self.tasks)}')

    def confined(self, run: RunInfo) -> RunInfo:
        if not run.id.isprintable():  # the ledger joins a run's id to other names with newlines
            raise Forbidden(f"the run's id {run.id[:80]!r} is not printable")
        self.check_task(run.task)
        return structs.replace(run, task=self.fixed_task(run.task), labels=self.fixed_labels(run.labels))

    def check(self) -> None:
        """Raises if it is no token to make."""
        if not NAME.fullmatch(self.name):
            raise TailstopError(f"the name {self.name[:80]!r} must be 1 to 64 letters, digits or any of . _ @ + -")
        if self.role != "agent" and (self.labels or self.tasks):
            raise TailstopError(f"labels and tasks limit only an agent's token, and the role is {self.role}")
        if max(len(self.labels), len(self.tasks)) > MAX_FIXED:
            raise TailstopError(f"a token can fix at most {MAX_FIXED} labels and {MAX_FIXED} tasks")
        for name, value in self.labels.items():
            if name.startswith(RESERVED_LABELS):
                raise TailstopError(f'the label "{name}" starts with "{RESERVED_LABELS}", as only Tailstop\'s own do')
            _check_text(f"the label {name[:80]!r}", name, value)
        for task in self.tasks:
            _check_text(f"the task {task[:80]!r}", task)


SHARED: dict[Role, Token] = {"admin": Token("admin", "admin"), "agent": Token("agent", "agent")}


def new_secret() -> str:
    return PREFIX + secrets.token_hex(24)


def digest_of(secret: str) -> bytes:
    """A secret has 192 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def private_name(name: str, owner: str) -> str:
    """What an owner's run, session or trace is called when `name` is another's. A trace's id keeps its form."""
    private = f"{name}@{owner}"
    return digest_of(private).hex()[:32] if TRACE_ID.fullmatch(name) else private


def foreign_run(run_id: str) -> Forbidden:
    return Forbidden(f'the run "{run_id}" belongs to another token; give yours an id of its own')


def _check_text(what: str, *texts: str) -> None:
    if not all(0 < len(text) <= MAX_TEXT_CHARS and text.isprintable() and text == text.strip() for text in texts):
        raise TailstopError(f"{what} needs 1 to {MAX_TEXT_CHARS} printable characters, with no space at either end")
