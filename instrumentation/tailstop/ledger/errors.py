"""What an operation can raise besides a plain TailstopError."""

from tailstop.errors import TailstopError


class UnknownRun(TailstopError):
    pass


class NotAllowed(TailstopError):
    pass


class LedgerUnreachable(TailstopError):
    """The operation may or may not have been applied. Sending it again is safe."""
