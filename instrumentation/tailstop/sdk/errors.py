"""How a refusal reaches the application."""

from typing import Any

from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError

KILLED_EXIT_STATUS = 3


class Refused(TailstopError):
    """A tool call, a worker or a connection was refused. A test can make one from a reason alone."""

    def __init__(
        self, reason: str | Refusal = "", *, rule: str = "manual", run_id: str = "", last_answer: str | None = None
    ) -> None:
        killed = isinstance(self, RunKilled)
        refusal = (
            Refusal(run_id, rule, reason, killed=killed, last_answer=last_answer) if isinstance(reason, str) else reason
        )
        super().__init__(refusal.reason)
        self.refusal = refusal
        self.run_id = refusal.run_id
        self.rule = refusal.rule
        self.reason = refusal.reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.refusal,)


class RunKilled(Refused):
    """The run was killed, or may not start."""

    handled = False  # it is raised after a generator that dealt with the kill and ended by itself

    @property
    def last_answer(self) -> str | None:
        return self.refusal.last_answer

    @property
    def snapshot(self) -> str | None:
        return self.refusal.snapshot

    def __str__(self) -> str:
        return f"run {self.run_id} was {'killed' if self.refusal.killed else 'refused'} by {self.rule}: {self.reason}"


class KillSignal(BaseException):
    """A kill on its way to the end of the run's block. No SDK retries it, and `except Exception` lets it pass."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal)
        self.refusal = refusal

    def __str__(self) -> str:
        return str(RunKilled(self.refusal))


def as_exception(refusal: Refusal) -> Refused:
    return RunKilled(refusal) if refusal.killed else Refused(refusal)


def kill_in(error: BaseException | None) -> Refusal | None:
    """The kill that a KillSignal carries, also from inside a task group's exception."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(kill_in, error.exceptions)), None)
    return error.refusal if isinstance(error, KillSignal) else None
