"""What an operation can raise besides a plain TailstopError."""

from tailstop.errors import TailstopError


class UnknownRun(TailstopError):
    pass


class NotAllowed(TailstopError):
    pass


class TokenRefused(NotAllowed):
    """A personal token is not known, or has lapsed. Unlike an outage, that lets no call go on."""


class LedgerUnreachable(TailstopError):
    """The operation may or may not have been applied. Sending it again is safe."""


class OperationFailed(LedgerUnreachable):
    """The ledger is there but failed on this operation, and may well take others."""


UNAVAILABLE = (LedgerUnreachable, NotAllowed)  # either one is an outage to a guard


class WouldBlock(Exception):
    """`Ledger.do_nowait` would have had to wait. Nothing has changed, so repeat the operation with `Ledger.do`."""
