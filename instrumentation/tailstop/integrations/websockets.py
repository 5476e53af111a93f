"""The websockets library, which carries Realtime, Live and Responses connections that no HTTP hook sees."""

from typing import Any

from tailstop.integrations import around
from tailstop.sdk import outgoing


def hook(client: Any) -> None:
    @around(client.ClientProtocol, "__init__")
    def create(original: Any, protocol: Any, uri: Any, *args: Any, **options: Any) -> None:
        host = f"[{uri.host}]" if ":" in uri.host else uri.host
        port = "" if uri.port == (443 if uri.secure else 80) else f":{uri.port}"
        outgoing.refuse_unmetered(f"{'wss' if uri.secure else 'ws'}://{host}{port}{uri.resource_name}")
        original(protocol, uri, *args, **options)
