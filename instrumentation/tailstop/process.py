"""Everything that Tailstop does when a process forks, collects garbage or exits. No other module registers a hook.

An object takes part by handing over one of its methods. The object is held weakly, so this does not keep it alive.
"""

import atexit
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from types import MethodType
from typing import Any

from tailstop.errors import log

Hook = Callable[[], object]


class ExitStage(Enum):
    """The steps of an exit, in order. Settling a call writes to the ledger and makes a span, so it comes first."""

    SETTLE_CALLS = auto()
    FLUSH_LEDGER = auto()
    FLUSH_SPANS = auto()


class _Hooks:
    """Functions, and methods of objects that still live, in the order in which they were added."""

    def __init__(self) -> None:
        self._hooks: dict[object, Callable[[], Hook | None]] = {}

    def add(self, hook: Hook) -> None:
        if isinstance(hook, MethodType):
            key = id(hook.__self__), hook.__func__
            self._hooks[key] = weakref.WeakMethod(hook, lambda _: self._hooks.pop(key, None))
        else:
            self._hooks[hook] = lambda: hook

    def remove(self, owner: object) -> None:
        for key, reference in self._hooks.copy().items():
            if getattr(reference(), "__self__", None) is owner:
                self._hooks.pop(key, None)

    def run(self) -> None:
        for reference in self._hooks.copy().values():
            try:
                if hook := reference():
                    hook()
            except Exception:
                log.exception("Tailstop failed at a fork or an exit")


_in_child = _Hooks()
_at_exit = {stage: _Hooks() for stage in ExitStage}
_import_lock = threading.Lock()
_collecting_thread: int | None = None


def after_fork(hook: Hook) -> None:
    """Calls `hook` in each forked child, to drop the parent's threads, locks, sockets and open calls."""
    _in_child.add(hook)


def before_fork(hook: Hook, after_in_parent: Hook = lambda: None) -> None:
    """For a module's lock, which a fork must not copy while another thread holds it. It cannot be undone."""
    os.register_at_fork(before=hook, after_in_parent=after_in_parent)


def at_exit(stage: ExitStage, hook: Hook) -> None:
    """Calls `hook` at each `flush`, which may happen more than once. Adding it again changes nothing."""
    _at_exit[stage].add(hook)


def forget(owner: object) -> None:
    """Removes the fork and exit hooks of an object that has been closed."""
    for hooks in (_in_child, *_at_exit.values()):
        hooks.remove(owner)


def flush() -> None:
    """Runs the exit stages."""
    for hooks in _at_exit.values():
        hooks.run()


def flush_and_exit(original: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    """Wraps `os._exit`, which skips atexit and is how forked workers end."""
    try:
        flush()
    finally:
        original(*args, **kwargs)


def in_garbage_collector() -> bool:
    """Whether a finaliser is running on this thread, which may have been interrupted while it held any lock."""
    return _collecting_thread == threading.get_ident()


@contextmanager
def importing() -> Iterator[None]:
    """For the late imports of our own threads. A fork waits, since a child could never finish a half-done import."""
    with _import_lock:
        import encodings.idna  # noqa: F401  # else the first connection imports it

        yield


def _note_collection(phase: str, _: object) -> None:
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


before_fork(_import_lock.acquire, after_in_parent=_import_lock.release)
after_fork(lambda: _import_lock.release())
os.register_at_fork(after_in_child=_in_child.run)
atexit.register(flush)
gc.callbacks.append(_note_collection)
