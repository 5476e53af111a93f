"""The ledger through a collector: both ends of `POST /api/v1/ledger`."""

import typing
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct, msgpack

from tailstop import process
from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.errors import TailstopError
from tailstop.home import authorization
from tailstop.ledger.engine import Engine
from tailstop.ledger.errors import LedgerUnreachable, NotAllowed, UnknownRun, WouldBlock
from tailstop.ledger.transaction import Operation, Result, decode_operation, encode

if typing.TYPE_CHECKING:
    import urllib3

ERRORS = {error.__name__: error for error in (UnknownRun, NotAllowed, LedgerUnreachable)}
MOST_BYTES = 8 * 1024 * 1024


class LedgerRequest(Struct, array_like=True):
    operation: Raw
    config: bytes = b""


class LedgerReply(Struct, array_like=True):
    result: Raw
    error: str | None = None
    kind: str = ""


def answer(engine: Engine, body: bytes, admin: bool) -> bytes:
    try:
        if len(body) > MOST_BYTES:
            raise TailstopError(f"the request is larger than the limit of {MOST_BYTES >> 20} MiB")
        request = msgpack.decode(body, type=LedgerRequest)
        operation = decode_operation(request.operation)
        if not admin and not operation.for_agents:
            raise NotAllowed(f"{type(operation).__name__} needs the admin's token")
        return encode((engine.apply(operation, request.config),))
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
        self.url = self.address = url
        self._own_limits = OwnLimits(config_file)
        self._headers = {**authorization(), "Content-Type": "application/msgpack"}
        self._pool: tuple[urllib3.HTTPConnectionPool, str] | None = None  # with the path to post to
        process.after_fork(self._drop_pool)

    def apply(self, operation: Operation[Result], added: bytes | None = None, wait: bool = True) -> Result:
        """`added` holds the limits of the process that the operation comes from, if that is not this one."""
        if not wait:
            raise WouldBlock
        reply = self._post(encode((operation, self._own_limits.encoded() if added is None else added)))
        if reply.error is not None:
            raise ERRORS.get(reply.kind, TailstopError)(reply.error)
        result: Result = _results(type(operation)).decode(reply.result)
        return result

    def deliver(self) -> None:
        """The collector delivers."""

    def flush(self, seconds: float) -> None:
        """The collector delivers."""

    def close(self) -> None:
        if self._pool:
            self._pool[0].close()
        self._drop_pool()

    def _drop_pool(self) -> None:
        self._pool = None

    def _post(self, body: bytes) -> LedgerReply:
        import urllib3

        if not self._pool:
            timeout = urllib3.Timeout(connect=2, read=10)
            pool = urllib3.connection_from_url(self.url, maxsize=64, timeout=timeout, retries=False)
            self._pool = pool, f"{urllib3.util.parse_url(self.url).path or ''}/api/v1/ledger"
        pool, path = self._pool
        try:
            try:
                response = pool.urlopen("POST", path, body, self._headers, redirect=False)
            except urllib3.exceptions.ProtocolError:  # the collector closed an idle connection as we wrote to it
                response = pool.urlopen("POST", path, body, self._headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            raise LedgerUnreachable(f"the collector at {self.url} does not answer") from error
        if response.status in (401, 403):
            raise NotAllowed(
                f"the collector at {self.url} refuses this process; set TAILSTOP_TOKEN to one of its tokens"
            )
        if response.status != 200:
            raise LedgerUnreachable(f"the collector at {self.url} answered {response.status}")
        try:
            return msgpack.decode(response.data, type=LedgerReply)
        except msgspec.DecodeError as error:
            raise LedgerUnreachable(f"what answers at {self.url} is not a Tailstop collector") from error


@cache
def _results(operation: type[Operation[Any]]) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(typing.get_args(operation.__orig_bases__[0])[0])  # type: ignore[attr-defined]
