"""The libraries that Tailstop hooks. Each integration is a plug-in, loaded by name when its library is imported."""

import functools
import importlib
import json
import os
from collections.abc import MutableMapping
from types import ModuleType

from tailstop.errors import report_own_fault

REPLACED_VARIABLE = "TAILSTOP_CHILD_ENVIRONMENT"  # JSON: for each base URL that we set, [ours, the one before or null]
HTTP_CLIENTS = ("httpx", "httpx2", "aiohttp", "requests")

# The module to wait for, and the file in `tailstop.integrations` that hooks it.
LIBRARIES = {
    "threading": "concurrency",
    "concurrent.futures.thread": "concurrency",
    "concurrent.futures.process": "concurrency",
    "multiprocessing.process": "concurrency",
    "multiprocessing.pool": "concurrency",
    "asyncio.base_events": "concurrency",
    "anyio.to_thread": "concurrency",
    "uvloop": "concurrency",
    "gevent": "concurrency",
    "gevent.threadpool": "concurrency",
    "gevent.subprocess": "concurrency",
    "subprocess": "concurrency",
    "os": "concurrency",
    "starlette.responses": "web",
    "fastapi.routing": "web",
    "starlette.background": "web",
    "sse_starlette.sse": "web",
    "werkzeug.wrappers.response": "web",
    "flask.app": "web",
    "django.http.response": "web",
    "socket": "servers",
    "opentelemetry.sdk.trace": "opentelemetry",
    "httpx": "httpx",
    "httpx2": "httpx",
    "aiohttp": "aiohttp",
    "requests": "requests",
    "botocore.endpoint": "botocore",
    "websockets.client": "websockets",
    "websockets.asyncio.client": "websockets",
    "websockets.sync.client": "websockets",
    "websockets.trio.client": "websockets",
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
    import wrapt  # the command line imports this module, and hooks nothing

    for library, file in LIBRARIES.items():
        wrapt.register_post_import_hook(functools.partial(_hook_library, file), library)


def restore_base_urls(variables: MutableMapping[str, str]) -> None:
    """Undoes `children.through_gateway`, but for an address that the program has set since."""
    for name, (ours, before) in json.loads(variables.pop(REPLACED_VARIABLE, "{}")).items():
        if variables.get(name) == ours:
            del variables[name]
            if before is not None:
                variables[name] = before


def _hook_library(file: str, module: ModuleType) -> None:
    try:
        importlib.import_module(f"tailstop.integrations.{file}").hook(module)
        if module.__name__ in HTTP_CLIENTS:  # a child that guards its own calls need not depend on its parent's gateway
            restore_base_urls(os.environ)
    except Exception:
        report_own_fault(f"hooking {module.__name__}")
