"""Keeps a fork from copying an import that one of our threads has only begun, which the child could never finish."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def importing() -> Iterator[None]:
    """For the late imports of a thread that is about to use the network."""
    with _lock:
        import encodings.idna  # noqa: F401  # else the first connection imports it

        yield
