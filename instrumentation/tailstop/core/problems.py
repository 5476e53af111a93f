"""A problem is the kills, loops or failures that have one signature."""

from datetime import datetime
from typing import Annotated, Literal

import xxhash
from msgspec import Meta, Struct, field, msgpack

from tailstop.core.facts import Facts
from tailstop.core.fingerprints import of_error

ProblemKind = Literal["kill", "loop", "failure"]
ProblemStatus = Literal["open", "muted", "resolved"]

# A run that ends with one of these was stopped from outside, and nothing in it went wrong.
_INTERRUPTIONS = {of_error(name) for name in ("KeyboardInterrupt", "CancelledError", "RunKilled", "KillSignal")}


class Signature(Struct, array_like=True, frozen=True, gc=False):
    task: str
    kind: ProblemKind
    tool: str = ""
    tool_error: int = 0  # this and the next are gists of fingerprints
    run_error: int = 0
    rule: str = ""  # of a kill that was not for a loop

    @property
    def id(self) -> str:
        return xxhash.xxh3_64_hexdigest(msgpack.encode(self))[:12]


def of_loop(task: str, facts: Facts) -> Signature:
    """A cycle is named by the tool that fails in it, or else by a tool that does not depend on where it began."""
    loop, error = facts.loop or facts.worst_loop, facts.last_error
    if loop and error and error.tool in loop.tools and error.step >= loop.first_step:
        return Signature(task, "loop", error.tool, error.gist)
    return Signature(task, "loop", min(loop.tools, default="") if loop else "")


def of_kill(task: str, facts: Facts, rule: str, *, for_loop: bool) -> Signature:
    return of_loop(task, facts) if for_loop else Signature(task, "kill", *_last_tool_error(facts), rule=rule)


def of_failure(task: str, facts: Facts, error: int) -> Signature | None:
    return None if error in _INTERRUPTIONS else Signature(task, "failure", *_last_tool_error(facts), run_error=error)


def _last_tool_error(facts: Facts) -> tuple[str, int]:
    """An error that the run has got past says nothing of why it ended."""
    error = facts.last_error
    return (error.tool, error.gist) if error and error.step >= facts.steps - 1 else ("", 0)


def title(kind: ProblemKind, tool: str | None, rule: str | None) -> str:
    if kind == "loop":
        return f"Loops on {tool}" if tool else "Loops with no tool"
    what = f"Killed by {'a person' if rule == 'manual' else rule}" if kind == "kill" else "Fails"
    return f"{what} after an error from {tool}" if tool else what


class LabelCount(Struct):
    name: str
    value: str
    runs: int


class Problem(Struct, kw_only=True):
    """As the API gives it. Its figures are those of the runs that were asked about."""

    id: str
    task: str
    kind: ProblemKind
    tool: str | None
    rule: str | None
    title: str
    runs: int
    usd: float
    estimated_runs: int
    first_seen: datetime
    last_seen: datetime
    labels: list[LabelCount] = []  # those most hit
    example_run: str  # the latest
    error: str | None = None  # that run's, where its text is stored
    status: ProblemStatus = "open"
    recurred: bool = False  # it has happened again since it was resolved
    muted_until: datetime | None = None
    by: str | None = None  # who last changed its status, and why
    reason: str | None = None


class ProblemChange(Struct, kw_only=True, forbid_unknown_fields=True):
    status: ProblemStatus
    length: str | None = field(default=None, name="for")  # of a mute
    by: Annotated[str, Meta(max_length=2000)] = "the API"
    reason: Annotated[str, Meta(max_length=2000)] = ""
