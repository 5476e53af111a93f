"""`os._exit` skips atexit, and it is how forked workers end."""

from typing import Any

from tailstop.integrations import around
from tailstop.sdk.runtime import started


def hook(os: Any) -> None:
    @around(os, "_exit")
    def leave(original: Any, status: int) -> None:
        try:
            if parts := started():
                parts.flush()
        finally:
            original(status)
