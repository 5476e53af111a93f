"""The ledger through a collector: both ends of `POST /api/v1/ledger`."""

import typing
from functools import cache, partial
from typing import Any

import msgspec
from msgspec import Raw, Struct, msgpack

from tailstop import process
from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.tokens import Forbidden, Token
from tailstop.errors import TailstopError
from tailstop.home import authorization, own_secret
from tailstop.ledger.engine import Engine
from tailstop.ledger.errors import LedgerUnreachable, NotAllowed, OperationFailed, TokenRefused, UnknownRun, WouldBlock
from tailstop.ledger.tokens import UnknownToken, permitted
from tailstop.ledger.transaction import Operation, Result, decode_operation, encode

if typing.TYPE_CHECKING:
    from tailstop.network import HttpClient

ERRORS = {
    error.__name__: error
    for error in (UnknownRun, UnknownToken, Forbidden, NotAllowed, LedgerUnreachable, OperationFailed)
}
TIMEOUT_SECONDS = 10.0
PATH = "/api/v1/ledger"
MOST_BYTES = 8 * 1024 * 1024


class LedgerRequest(Struct, array_like=True):
    operation: Raw
    config: bytes = b""


class LedgerReply(Struct, array_like=True):
    result: Raw
    error: str | None = None
    kind: str = ""


def answer(engine: Engine, body: bytes, caller: Token) -> bytes:
    try:
        if len(body) > MOST_BYTES:
            raise TailstopError(f"the request is larger than the limit of {MOST_BYTES >> 20} MiB")
        request = msgpack.decode(body, type=LedgerRequest)
        operation = permitted(decode_operation(request.operation), caller)
        return encode((engine.apply(operation, request.config, owner=caller.owner),))
    except (msgspec.DecodeError, RecursionError) as error:
        return encode((None, f"the ledger cannot read this request: {error}"))
    except TailstopError as error:
        return encode((None, str(error), type(error).__name__))


class OwnLimits:
    """The budgets and rules of this process's own file, which go along with its operations."""

    def __init__(self, config_file: ConfigFile | None) -> None:
        self._config_file = config_file
        self._latest: tuple[Config | None, bytes] = None, b""

    def encoded(self) -> bytes:
        own = self._config_file.current() if self._config_file else None
        latest = self._latest
        if own is not None and own is not latest[0]:
            limits = Config(budgets=own.budgets, rules=own.rules, require_ceiling=own.require_ceiling)
            latest = self._latest = own, b"" if limits == Config() else encode(limits)
        return latest[1]


class Remote:
    local = False

    def __init__(self, url: str, config_file: ConfigFile | None = None) -> None:
        from tailstop.network import HttpClient  # a process on a local ledger starts sooner without urllib3

        self.address = url
        self._own_limits = OwnLimits(config_file)
        self._new_client = partial(HttpClient, url, {**authorization(), "Content-Type": "application/msgpack"}, 64)
        self._drop_connections()
        self.url = self._http.url  # with no password
        process.after_fork(self._drop_connections)

    def apply(self, operation: Operation[Result], added: bytes | None = None, wait: bool = True) -> Result:
        """`added` holds the limits of the process that the operation comes from, if that is not this one."""
        if not wait:
            raise WouldBlock
        body = self._post(encode((operation, self._own_limits.encoded() if added is None else added)))
        try:
            reply = msgpack.decode(body, type=LedgerReply)
            if reply.error is not None:
                raise ERRORS.get(reply.kind, TailstopError)(reply.error)
            result: Result = _results(type(operation)).decode(reply.result)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise LedgerUnreachable(f"what answers at {self.url} is not a Tailstop collector") from error
        return result

    def deliver(self) -> None:
        """The collector delivers."""

    def flush(self, seconds: float) -> None:
        """The collector delivers."""

    def close(self) -> None:
        self._http.close()

    def _drop_connections(self) -> None:
        self._http: HttpClient = self._new_client()

    def _post(self, body: bytes) -> bytes:
        from urllib3.exceptions import HTTPError, ProtocolError

        from tailstop.network import cause_of

        try:
            try:
                response, data = self._http.post(PATH, body, TIMEOUT_SECONDS)
            except ProtocolError:  # the collector closed an idle connection as we wrote to it
                response, data = self._http.post(PATH, body, TIMEOUT_SECONDS)
        except HTTPError as error:
            raise LedgerUnreachable(f"the collector at {self.url} does not answer: {cause_of(error)}") from error
        if response.status in (401, 403) and own_secret() and (cause := _error_in(data)):
            raise TokenRefused(f"the collector at {self.url} refuses TAILSTOP_TOKEN: {cause}")
        if response.status in (401, 403):
            raise NotAllowed(
                f"the collector at {self.url} refuses this process; set TAILSTOP_TOKEN to one of its tokens"
            )
        if response.status != 200:
            kind = OperationFailed if response.status in (400, 413, 500) else LedgerUnreachable
            raise kind(f"the collector at {self.url} answered {response.status}")
        return data


def _error_in(data: bytes) -> str | None:
    try:
        return msgspec.json.decode(data, type=dict[str, str]).get("error")
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


@cache
def _results(operation: type[Operation[Any]]) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(typing.get_args(operation.__orig_bases__[0])[0])  # type: ignore[attr-defined]
