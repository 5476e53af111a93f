"""The collector's HTTP API, for commands and scripts."""

from typing import Any
from urllib.parse import quote, urlencode

import msgspec
import urllib3

from tailstop.errors import TailstopError
from tailstop.home import authorization, collector_address, home
from tailstop.network import HttpClient, cause_of


class CollectorDown(TailstopError):
    pass


class ApiError(TailstopError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def run_path(run_id: str, *rest: str) -> str:
    return "/".join(["runs", quote(run_id, safe=""), *rest])


class Client:
    """Paths are under /api/v1 unless they start with a slash. Keyword arguments are the query."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        if url is None:
            address = collector_address()
            if address is None:
                raise CollectorDown(f"no collector runs on {home()}; start one with `tailstop up`, or set TAILSTOP_URL")
            url = address.url
        self._http = HttpClient(url, authorization(token))
        self.url = self._http.url

    def get(self, path: str, **query: Any) -> Any:
        return self._read(self.request("GET", path, **query))

    def post(self, path: str, body: object = None, **query: Any) -> Any:
        return self._read(self.request("POST", path, msgspec.json.encode(body or {}), **query))

    def put(self, path: str, body: object) -> Any:
        return self._read(self.request("PUT", path, msgspec.json.encode(body)))

    def request(
        self, method: str, path: str, body: bytes | None = None, content_type: str = "application/json", /, **query: Any
    ) -> urllib3.BaseHTTPResponse:
        """A successful answer whose body is still unread, so that a large one can be streamed."""
        given = urlencode({name: value for name, value in query.items() if value is not None}, doseq=True)
        target = (path if path.startswith("/") else f"/api/v1/{path}") + (given and f"?{given}")
        try:
            response = self._http.open(method, target, body, {"Content-Type": content_type})
        except (urllib3.exceptions.SSLError, urllib3.exceptions.ProxyError) as error:
            raise CollectorDown(f"the collector at {self.url} cannot be reached: {cause_of(error)}") from error
        except urllib3.exceptions.HTTPError as error:
            raise CollectorDown(f"the collector at {self.url} does not answer; start it with `tailstop up`") from error
        if response.status >= 300:
            raise ApiError(response.status, _cause(response) or self._stranger(response))
        if response.headers.get("Content-Type", "").startswith("text/html"):  # the dashboard, or a proxy's login page
            raise CollectorDown(self._stranger(response))
        return response

    def _read(self, response: urllib3.BaseHTTPResponse) -> Any:
        try:
            return msgspec.json.decode(response.data)
        except urllib3.exceptions.HTTPError as error:
            raise CollectorDown(f"the collector at {self.url} broke off its answer") from error
        except msgspec.DecodeError as error:
            raise CollectorDown(self._stranger(response)) from error

    def _stranger(self, response: urllib3.BaseHTTPResponse) -> str:
        return (
            f"{self.url} answered {response.status} {response.reason}, and not as a Tailstop collector does; "
            "TAILSTOP_URL takes the address of OTLP over HTTP, whose port is 4318 by default"
        )


def _cause(response: urllib3.BaseHTTPResponse) -> str | None:
    try:
        answer = response.json()
        cause = answer.get("error") or answer["message"]
    except (ValueError, KeyError, AttributeError, urllib3.exceptions.HTTPError):
        return None
    return cause if isinstance(cause, str) else None
