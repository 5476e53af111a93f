"""Hooks each library once it is imported. A file here has a `hook` that takes the library's module."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from tailstop.faults import report_own_fault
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
    import inspect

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


def _hook_library(file: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"{__name__}.{file}").hook(module)
    except Exception:
        report_own_fault(f"hooking {module.__name__}")
