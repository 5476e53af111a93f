"""What becomes of errors: those that a user can mend, and our own."""

import logging
import os

log = logging.getLogger("tailstop")


class TailstopError(Exception):
    """Its message names the cause and is fit to show as it is."""


def report_own_fault(doing: str) -> None:
    """Call this while handling an exception in an agent's path: our bug must not break it, nor hide from a test."""
    if os.environ.get("TAILSTOP_RAISE_FAULTS"):
        raise
    log.exception("Tailstop failed while %s", doing)
