"""A function that takes its submitter's place in a run with it, to another thread or, pickled, another process."""

from collections.abc import Callable
from typing import Any

from tailstop.sdk import context
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.runtime import switch_on


class Job:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._frame = context.entered()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with context.inside(self._frame):
                return self.__wrapped__(*args, **kwargs)
        except KillSignal as stop:
            return self.stopped(stop)

    def stopped(self, stop: KillSignal) -> None:
        raise stop

    def __getstate__(self) -> tuple[Any, ...]:
        frame = self._frame
        return self.__wrapped__, frame and (context.encode(frame.scope), frame.stops)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__wrapped__, place = state
        self._frame = place and context.Frame(context.decode(place[0]), place[1])
        switch_on()
