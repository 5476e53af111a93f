"""Hooks each library once it is imported. A file here has a `hook` that takes the library's module."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from tailstop.errors import report_own_fault
from tailstop.sdk.runtime import is_on

# The module to wait for, and the file that hooks it.
LIBRARIES = {
    "threading": "threading",
    "concurrent.futures.thread": "concurrent_futures",
    "concurrent.futures.process": "concurrent_futures",
    "multiprocessing.process": "multiprocessing",
    "multiprocessing.pool": "multiprocessing",
    "subprocess": "subprocess",
    "os": "os",
    "httpx": "httpx",
    "httpx2": "httpx",
    "aiohttp": "aiohttp",
    "requests": "requests",
    "botocore.endpoint": "botocore",
    "websockets.client": "websockets",
    "mcp.shared._otel": "mcp",
    "langchain_core.tools.base": "langchain",
    "langgraph.pregel.main": "langgraph",
    "agents.run": "openai_agents",
    "pydantic_ai.agent": "pydantic_ai",
    "crewai.crew": "crewai",
    "litellm.rust_bridge.dispatch": "litellm",
}


@functools.cache
def hook() -> None:
    for library, file in LIBRARIES.items():
        wrapt.register_post_import_hook(functools.partial(_hook_library, file), library)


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


def _hook_library(file: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{file}").hook(module)
    except Exception:
        report_own_fault(f"hooking {module.__name__}")
