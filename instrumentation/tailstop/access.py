"""Who may talk to a Tailstop server. The collector, the gateway and the dashboard all ask here."""

import asyncio
import hmac
import ipaddress
import os
import socket
import time
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from urllib.parse import urlsplit

from tailstop.core.lru import LruCache
from tailstop.core.tokens import PREFIX, SHARED, Role, Token, digest_of
from tailstop.deadline import Deadline
from tailstop.errors import TailstopError

TOKEN_VARIABLES: dict[Role, str] = {"admin": "TAILSTOP_ADMIN_TOKEN", "agent": "TAILSTOP_AGENT_TOKEN"}
MIN_TOKEN_LENGTH = 16
FRESH_SECONDS = 1.0  # that the ledger's word on a personal token is trusted
LOOKUP_SECONDS = 0.9
REMEMBERED_TOKENS = 10_000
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
    """With no tokens a server is for this machine's programs only. With them, each caller shows one.

    A personal token counts on either kind of server. It is looked up with `find`, which the server sets.
    """

    def __init__(self, listen_host: str, use_tokens: bool = True) -> None:
        given = dict(os.environ) if use_tokens else {}
        tokens = {role: given.get(name, "").strip() for role, name in TOKEN_VARIABLES.items()}
        self._tokens = {role: token.encode() for role, token in tokens.items() if token}
        self.find: Callable[[bytes], Token | None] = lambda digest: None
        self._found: LruCache[bytes, tuple[Token, float]] = LruCache(REMEMBERED_TOKENS)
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

    def caller(self, shown: str | None) -> Token:
        """Who shows this secret, bare or after `Bearer`. It may wait for the ledger."""
        return self._known(shown) or self._look_up(digest_of(_bare(shown)))

    async def acaller(self, shown: str | None) -> Token:
        """`caller` for an event loop."""
        return self._known(shown) or await asyncio.to_thread(self.caller, shown)

    def _known(self, shown: str | None) -> Token | None:
        """None for a personal token that must be looked up."""
        secret = _bare(shown)
        for role, known in self._tokens.items():
            if hmac.compare_digest(secret.encode(errors="replace"), known):
                return SHARED[role]
        if secret.startswith(PREFIX):
            found = self._found.get(digest_of(secret))
            return _in_force(found[0]) if found and time.monotonic() < found[1] else None
        if not self.needs_token:
            return SHARED["admin"]
        raise Denied(401, "this token is not known" if secret else "a token is needed; set TAILSTOP_TOKEN")

    def _look_up(self, digest: bytes) -> Token:
        """While the ledger is away, a token stays as it was last seen."""
        found, asked = self._found.get(digest), time.monotonic()
        try:
            with Deadline(LOOKUP_SECONDS) if found else nullcontext():
                token = self.find(digest)
        except TailstopError as error:
            if not found:
                raise Denied(503, "this token cannot be checked, since the ledger does not answer") from error
            token, asked = found[0], time.monotonic()
        if token is None:
            self._found.drop(digest)
            raise Denied(401, "this token is not known")
        self._found.put(digest, (token, asked + FRESH_SECONDS))
        return _in_force(token)


def _bare(shown: str | None) -> str:
    return (shown or "").strip().rpartition(" ")[2]


def _in_force(token: Token) -> Token:
    if lapse := token.lapse(datetime.now(UTC)):
        raise Denied(401, lapse)
    return token
