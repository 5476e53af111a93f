"""LiteLLM's calls pass the HTTP hooks, except the few that its Rust core sends. Those cannot be metered."""

from typing import Any

from tailstop.integrations import adapt
from tailstop.sdk import outgoing

REASON = "LiteLLM sends this call from Rust, where it cannot be metered, and this run has a ceiling; use completion()"


def hook(dispatch: Any) -> None:
    adapt(dispatch.PublicDispatch, "run", _dispatch)
    adapt(dispatch.PublicDispatch, "arun", _adispatch)


def _dispatch(original: Any, *args: Any, native: Any, **options: Any) -> Any:
    def checked(*arguments: Any) -> Any:
        outgoing.refuse_unmetered("wss://litellm/", api="anthropic", reason=REASON)
        return native(*arguments)

    return original(*args, native=checked, **options)


def _adispatch(original: Any, *args: Any, native: Any, **options: Any) -> Any:
    async def checked(*arguments: Any) -> Any:
        await outgoing.arefuse_unmetered("wss://litellm/", api="anthropic", reason=REASON)
        return await native(*arguments)

    return original(*args, native=checked, **options)
