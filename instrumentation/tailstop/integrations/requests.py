"""requests, which google-genai uses with mutual TLS and many small scripts use directly."""

from typing import Any

import requests
import urllib3

from tailstop.integrations import around
from tailstop.integrations.urllib3 import Urllib3Transport, error_as_raw
from tailstop.sdk import outgoing
from tailstop.sdk.runtime import drive


def hook(_: Any) -> None:
    @around(requests.adapters.HTTPAdapter, "send")
    def send(
        original: Any, adapter: Any, request: Any, stream: bool = False, timeout: Any = None, *args: Any, **options: Any
    ) -> Any:
        def transmit(request: Any, timeout: Any) -> Any:
            return original(adapter, request, stream, timeout, *args, **options)

        call = outgoing.watches(request.method, request.url) and outgoing.begin(
            request.method, request.url, request.headers, _read_body(request)
        )
        return (
            drive(call.run(RequestsTransport(adapter, request, timeout, transmit)))
            if call
            else transmit(request, timeout)
        )


class RequestsTransport(Urllib3Transport):
    decodes = True

    def __init__(self, adapter: Any, request: Any, timeout: Any, send: Any) -> None:
        self._adapter, self._request, self._timeout, self._send = adapter, request, timeout, send

    def send(self, edits: Any, seconds: float | None) -> Any:
        edited = self._request.copy()
        edited.url = edits.url(edited.url)
        edited.headers.update(edits.headers)
        if edits.body is not None:
            _set_body(edited, edits.body)
        response = self._send(edited, self._timeout if seconds is None else _within(self._timeout, seconds + 0.01))
        response.request = self._request
        return response

    def chunks(self, response: Any) -> Any:
        return _with_requests_errors(super().chunks(response))

    def never_sent(self, error: BaseException) -> bool:
        cause = getattr(error.args[0], "reason", None) if error.args else None
        return isinstance(cause, urllib3.exceptions.ConnectTimeoutError | urllib3.exceptions.ProxyError)

    def refuse(self, error: Any) -> Any:
        return self._adapter.build_response(self._request, error_as_raw(error))

    def broken(self, reason: str) -> Exception:
        return requests.exceptions.ChunkedEncodingError(reason)


def _with_requests_errors(chunks: Any) -> Any:
    """`iter_content` is where requests turns urllib3's errors into its own."""
    reader = requests.Response()
    reader.raw = type("Source", (), {"stream": lambda *_, **__: chunks})()
    return reader.iter_content(None)


def _read_body(request: Any) -> bytes:
    body = request.body or b""
    if isinstance(body, str | bytes):
        return body.encode() if isinstance(body, str) else body
    parts = [body.read()] if hasattr(body, "read") else body
    whole = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    _set_body(request, whole)
    return whole


def _set_body(request: Any, body: bytes) -> None:
    request.body = body
    request.headers.pop("Transfer-Encoding", None)
    request.headers["Content-Length"] = str(len(body))


def _within(timeout: Any, seconds: float) -> tuple[float, ...]:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout, timeout.read_timeout
    both = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    return tuple(min(own, seconds) if isinstance(own, int | float) else seconds for own in both)
