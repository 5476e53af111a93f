"""Who may talk to a Tailstop server. The collector, the gateway and the dashboard all ask here."""

import hmac
import ipaddress
import os
import socket
from typing import Literal
from urllib.parse import urlsplit

from tailstop.errors import TailstopError

Role = Literal["agent", "admin"]

TOKEN_VARIABLES: dict[Role, str] = {"admin": "TAILSTOP_ADMIN_TOKEN", "agent": "TAILSTOP_AGENT_TOKEN"}
MIN_TOKEN_LENGTH = 16
EMBEDDED = ("iframe", "frame", "object", "embed")


class Denied(TailstopError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise TailstopError(f"cannot listen on {host}:{port} ({cause}); choose another {option}") from error


class Access:
    """With no tokens a server is for this machine's programs only. With them, each caller shows one."""

    def __init__(self, listen_host: str, use_tokens: bool = True) -> None:
        given = dict(os.environ) if use_tokens else {}
        tokens = {role: given.get(name, "").strip() for role, name in TOKEN_VARIABLES.items()}
        self._tokens = {role: token.encode() for role, token in tokens.items() if token}
        self.needs_token = bool(self._tokens)
        if not self.needs_token and is_loopback(listen_host):
            return
        if any(len(token) < MIN_TOKEN_LENGTH for token in tokens.values()) or tokens["admin"] == tokens["agent"]:
            raise TailstopError(
                f"listening on {listen_host}{' with tokens' if self.needs_token else ''} needs "
                f"{' and '.join(TOKEN_VARIABLES.values())}: two different secrets of at least "
                f"{MIN_TOKEN_LENGTH} characters. `tailstop tokens` makes them."
            )

    def check_page(self, host: str | None, origin: str | None, destination: str | None = None) -> None:
        """Refuses what a web page in the user's browser could send, given the Host and Origin headers.

        A page that frames ours sends no Origin. Pass Sec-Fetch-Dest to refuse that too.
        """
        try:
            named = urlsplit(f"//{host}").hostname if host else "localhost"
            foreign = origin is not None and urlsplit(origin).netloc != host
        except ValueError:
            raise Denied(400, "the Host or Origin header is malformed") from None
        if not self.needs_token and not is_loopback(named):
            raise Denied(403, "without tokens this server answers only as localhost or 127.0.0.1")
        if foreign or destination in EMBEDDED:
            raise Denied(403, "requests from other sites' pages are refused")

    def role(self, token: str | None) -> Role:
        """The role of a token, bare or after `Bearer`."""
        if not self.needs_token:
            return "admin"
        shown = (token or "").strip().rpartition(" ")[2].encode(errors="replace")
        for role, known in self._tokens.items():
            if hmac.compare_digest(shown, known):
                return role
        raise Denied(401, "this token is not known" if shown else "a token is needed; set TAILSTOP_TOKEN")
