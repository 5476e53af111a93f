"""Bedrock through botocore. A request that the guard edits is made and signed again."""

from functools import partial
from typing import Any

from botocore.awsrequest import AWSResponse
from botocore.exceptions import (
    ConnectTimeoutError,
    EndpointConnectionError,
    ProxyConnectionError,
    ResponseStreamingError,
)

from tailstop.integrations import around
from tailstop.integrations.urllib3 import Urllib3Transport, error_as_raw
from tailstop.sdk import outgoing
from tailstop.sdk.runtime import drive


def hook(endpoint: Any) -> None:
    @around(endpoint.Endpoint, "create_request")
    def create(original: Any, self: Any, params: dict[str, Any], operation_model: Any = None) -> Any:
        request = original(self, params, operation_model)
        if operation_model and operation_model.service_model.service_name == "bedrock-runtime":
            request.tailstop_recipe = params, partial(original, self, operation_model=operation_model)
        return request

    @around(endpoint.Endpoint, "_send")
    def send(original: Any, self: Any, request: Any) -> Any:
        if hasattr(request, "tailstop_recipe") and outgoing.watches(request.method, request.url):
            unsigned = {name.lower(): value for name, value in request.tailstop_recipe[0]["headers"].items()}
            if call := outgoing.begin(request.method, request.url, unsigned, _read_body(request), api="bedrock"):
                return drive(call.run(BotocoreTransport(request, partial(original, self))))
        return original(self, request)


class BotocoreTransport(Urllib3Transport):
    decodes = False

    def __init__(self, request: Any, send: Any) -> None:
        self._request, self._send = request, send
        self._body = _read_body(request)

    def send(self, edits: Any, seconds: float | None) -> Any:
        """Always made anew: a signature expires while a call waits for room."""
        params, create = self._request.tailstop_recipe
        context = dict(params["context"])
        if seconds is not None:
            own = context.get("read_timeout") or context["client_config"].read_timeout
            context["read_timeout"] = min(own or seconds, seconds + 0.01)
        changes = {
            "url": edits.url(params["url"]),
            "body": edits.body or self._body,
            "headers": {**params["headers"], **edits.headers},
        }
        return self._send(create({**params, **changes, "context": context}))

    def never_sent(self, error: BaseException) -> bool:
        return isinstance(error, EndpointConnectionError | ConnectTimeoutError | ProxyConnectionError)

    def refuse(self, error: Any) -> Any:
        return AWSResponse(self._request.url, error.status, error.headers, error_as_raw(error))

    def broken(self, reason: str) -> Any:
        return ResponseStreamingError(error=reason)


def _read_body(request: Any) -> bytes:
    body = request.body or b""
    if hasattr(body, "read"):
        body = body.read()
        request.reset_stream()
    return body.encode() if isinstance(body, str) else bytes(body)
