"""How a refusal reaches the application."""

from collections.abc import Mapping
from typing import Any

from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError

KILLED_EXIT_STATUS = 3
LONGEST_CHAIN = 20  # of errors that caused one another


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
        self.kind = refusal.kind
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


def refusal_of(error: BaseException) -> Refused | None:
    """Tailstop's refusal behind an error of a provider's SDK or a framework. None if the error has another cause."""
    from tailstop.guard.handover import refusal_named_in  # `import tailstop` does not load the guard

    cause: BaseException | None = error
    for _ in range(LONGEST_CHAIN):
        if cause is None or isinstance(cause, Refused):
            return cause
        if refusal := kill_in(cause) or next(filter(None, map(refusal_named_in, _headers_in(cause))), None):
            return as_exception(refusal)
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__ or cause.__context__
    return None


def _headers_in(error: BaseException) -> list[Mapping[str, str]]:
    """Where the errors of HTTP libraries and of botocore keep the response's headers."""
    response = getattr(error, "response", None)
    of_boto = response.get("ResponseMetadata", {}).get("HTTPHeaders") if isinstance(response, dict) else None
    places = of_boto, getattr(response, "headers", None), getattr(error, "headers", None)
    return [headers for headers in places if isinstance(headers, Mapping)]


def kill_in(error: BaseException | None) -> Refusal | None:
    """The kill that a KillSignal carries, also from inside a task group's exception."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(kill_in, error.exceptions)), None)
    return error.refusal if isinstance(error, KillSignal) else None
