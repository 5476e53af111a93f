"""This process's guard, with its ledger and its exporter. The first call makes them, so starting is quick."""

import os
import threading
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tailstop import process
from tailstop.errors import TailstopError
from tailstop.home import home
from tailstop.sdk import libraries

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import TracerProvider

    from tailstop.config.file import ConfigFile
    from tailstop.export.copies import ApplicationCopier
    from tailstop.guard.driver import Flow

T = TypeVar("T")

WEBHOOK_SECONDS = 0.3  # with the exporter's wait, an exit takes under two seconds
PLACE_VARIABLES = ("TAILSTOP_HOME", "TAILSTOP_URL", "TAILSTOP_CONFIG", "TAILSTOP_LEDGER")


class Runtime:
    def __init__(self, config_file: "ConfigFile | None", copy_to: "str | SpanExporter | None") -> None:
        from tailstop.config.file import ConfigFile
        from tailstop.export import Exporter
        from tailstop.guard.guard import Guard
        from tailstop.guard.model_call import begin_call
        from tailstop.ledger import open_ledger

        self.config_file = config_file or ConfigFile()
        try:
            self.ledger = open_ledger(self.config_file)
        except OSError as error:
            raise TailstopError(f"Cannot keep a ledger in {home()} ({error.strerror}); set TAILSTOP_HOME") from error
        self.exporter = Exporter(copy_to)
        self.guard = Guard(self.ledger, self.config_file, self.exporter.emit, "sdk", proxy=False)
        self.begin_call = partial(begin_call, self.guard)

    def flush(self) -> None:
        self.guard.flush()
        self.ledger.flush(WEBHOOK_SECONDS)
        self.exporter.flush()

    def close(self) -> None:
        self.guard.close()
        self.exporter.close()
        self.ledger.close()


class Setup:
    """What `init` was given, and where it was called."""

    def __init__(self) -> None:
        self.place = _place()
        self.config_file: ConfigFile | None = None
        self.copy_to: str | SpanExporter | None = None
        self.copier: ApplicationCopier | None = None
        self.runtime: Runtime | None = None


_setup: Setup | None = None
_lock = threading.RLock()


def init(*, copy_to: "str | SpanExporter | None" = None, tracer_provider: "TracerProvider | None" = None) -> None:
    """Traces and guards this process's model calls, also those of clients that were made earlier.

    `copy_to` is the OTLP/HTTP address of another backend that gets every span too, or any OpenTelemetry exporter.
    `tracer_provider` is the application's own, and gets the spans of runs, agents and calls.
    """
    from tailstop.config.file import ConfigFile

    with _lock:
        copier = _setup.copier if _setup else None
        if _setup and (_setup.place != _place() or (copy_to and _setup.copy_to != copy_to)):
            shutdown()
        setup = switch_on()
        setup.config_file = setup.config_file or ConfigFile()
        setup.copier = copier
        if tracer_provider is not None:
            copy_to_application(tracer_provider, with_text=True)
        if copy_to:
            setup.copy_to = copy_to
            runtime()


def copy_to_application(provider: "TracerProvider", with_text: bool) -> None:
    from tailstop.export.copies import ApplicationCopier

    if not hasattr(provider, "get_tracer"):
        raise TailstopError(f"tracer_provider takes an OpenTelemetry TracerProvider, not {type(provider).__name__}")
    with _lock:
        setup = switch_on()
        setup.copier = ApplicationCopier(provider, with_text)
        if setup.runtime:
            setup.runtime.exporter.application = setup.copier


def shutdown() -> None:
    """Delivers what is waiting and stops guarding. A process need not call it before it exits."""
    global _setup
    with _lock:
        setup, _setup = _setup, None
    if setup and setup.runtime:
        setup.runtime.close()


def switch_on() -> Setup:
    """The part of `init` that cannot fail. A bad configuration then fails the first call, and lifts no ceiling."""
    global _setup
    with _lock:
        if _setup is None:
            _setup = Setup()
            libraries.hook()
        return _setup


def is_on() -> bool:
    return _setup is not None


def runtime() -> Runtime:
    if _setup and _setup.runtime:
        return _setup.runtime
    with _lock:
        setup = _setup or switch_on()
        if setup.runtime is None:
            made = Runtime(setup.config_file, setup.copy_to)
            made.exporter.application, setup.runtime = setup.copier, made
        return setup.runtime


def drive(flow: "Flow[T]") -> T:
    return runtime().guard.driver.run(flow)


def adrive(flow: "Flow[T]") -> Awaitable[T]:
    return runtime().guard.driver.arun(flow)


def started() -> Runtime | None:
    return _setup.runtime if _setup else None


def _place() -> list[str | None]:
    return [os.environ.get(name) for name in PLACE_VARIABLES]


def _before_fork() -> None:
    """Lets another thread finish making the runtime, unless that needs a lock which the fork has already taken."""
    if _lock.acquire(timeout=2):
        _lock.release()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


process.before_fork(_before_fork)
process.after_fork(_renew_lock)
