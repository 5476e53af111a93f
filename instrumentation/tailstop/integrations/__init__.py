"""A file here has a `hook` that takes a library's module. `tailstop.sdk.libraries` calls it when that is imported."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from tailstop.errors import report_own_fault
from tailstop.sdk.runtime import is_on


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function or method with the decorated one, which gets the original first, while Tailstop is on."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if is_on() else original(*args, **kwargs)

        async def hooked_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await hooked(*args, **kwargs)

        # Frameworks look at a method to decide whether to await it.
        chosen = hooked_coroutine if inspect.iscoroutinefunction(original) else hooked
        setattr(owner, name, functools.wraps(original)(chosen))

    return replace


def adapt(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """As `around`, for a framework's inner workings. A release that has changed them loses its names, not its calls."""
    drift = (AttributeError, LookupError, TypeError)

    def attempt(original: Any, reached: list[bool], args: Any, kwargs: Any) -> Any:
        def tracked(*args: Any, **kwargs: Any) -> Any:
            reached.append(True)
            return original(*args, **kwargs)

        return wrapper(tracked, *args, **kwargs)

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        reached: list[bool] = []
        try:
            return attempt(original, reached, args, kwargs)
        except drift:
            if reached:
                raise
            report_own_fault(f"following {name}")
        return original(*args, **kwargs)

    async def acall(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        reached: list[bool] = []
        try:
            return await attempt(original, reached, args, kwargs)
        except drift:
            if reached:
                raise
            report_own_fault(f"following {name}")
        return await original(*args, **kwargs)

    around(owner, name)(acall if inspect.iscoroutinefunction(getattr(owner, name)) else call)
