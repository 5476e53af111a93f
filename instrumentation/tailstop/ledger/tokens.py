"""Personal tokens, which are kept by the hash of their secret, and the log of what their holders changed.

A token that has lapsed stays, so that its holder can be told why it is refused. Its name is free for a new token,
which then has its runs.
"""

from datetime import datetime
from typing import Any, ClassVar

from msgspec import Struct, field, msgpack, structs

from tailstop.core.accounts import RunInfo
from tailstop.core.tokens import SHARED, Token
from tailstop.errors import TailstopError
from tailstop.ledger.errors import NotAllowed
from tailstop.ledger.outbox import moment
from tailstop.ledger.records import key_of
from tailstop.ledger.transaction import Operation, Transaction, encode, new_request_id

_decode = msgpack.Decoder(Token).decode


class UnknownToken(TailstopError):
    pass


def permitted(operation: Operation[Any], caller: Token) -> Operation[Any]:
    """The operation as this caller may make it: in its name, and with its labels and task on the run."""
    if caller.role != "admin" and not (caller.role == "agent" and operation.for_agents):
        raise NotAllowed(f"{type(operation).__name__} needs the admin's token")
    if not caller.is_personal:
        return operation
    changes: dict[str, Any] = {}
    for name, value in structs.asdict(operation).items():
        if name == "by":
            changes[name] = caller.name
        elif isinstance(value, RunInfo) and caller.owner:
            changes[name] = caller.confined(value)
        elif isinstance(value, Operation):
            changes[name] = permitted(value, caller)
    return structs.replace(operation, **changes)


def _stored(tx: Transaction) -> dict[bytes, Token]:
    locks = [key_of("tokens\n")] if tx.writes else []
    return {key: _decode(record) for key, record in tx.rows("SELECT key, record FROM tokens", (), locks)}


class AddToken(Operation[Token]):
    digest: bytes
    token: Token

    def apply(self, tx: Transaction) -> Token:
        stored, name, now = _stored(tx), self.token.name, moment(tx.now)
        if self.digest in stored:
            return stored[self.digest]
        self.token.check()
        if name in SHARED:
            raise TailstopError(f'"{name}" is the name of a shared token; choose another')
        if any(token.name == name and not token.lapse(now) for token in stored.values()):
            raise TailstopError(f'there is a token "{name}" already; revoke it first, or choose another name')
        if (expires_at := self.token.expires_at) and expires_at <= now:
            raise TailstopError(f"the time of expiry, {expires_at.isoformat()}, is not in the future")
        token = structs.replace(self.token, created_at=now, revoked_at=None, others_labels=frozenset())
        tx.write("INSERT INTO tokens VALUES (?, ?)", (self.digest, encode(token)))
        tx.durable = True
        return token


class RevokeToken(Operation[None]):
    name: str
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> None:
        tx.once(self.request_id, type(None), lambda: self._revoke(tx))  # a second copy must spare a successor

    def _revoke(self, tx: Transaction) -> None:
        named = {key: token for key, token in _stored(tx).items() if token.name == self.name}
        if not named:
            raise UnknownToken(f'there is no token "{self.name}"')
        for key, token in named.items():
            revoked = structs.replace(token, revoked_at=token.revoked_at or moment(tx.now))
            tx.write("UPDATE tokens SET record = ? WHERE key = ?", (encode(revoked), key))
        tx.durable = True


class Tokens(Operation[list[Token]]):
    """The latest of each name, by name."""

    reads_only: ClassVar[bool] = True

    def apply(self, tx: Transaction) -> list[Token]:
        now = moment(tx.now)
        ordered = sorted(_stored(tx).values(), key=lambda token: (token.name, not token.lapse(now), token.created_at))
        return list({token.name: token for token in ordered}.values())


class FindToken(Operation[Token | None]):
    """It may have lapsed. A gateway asks this about its callers, and a guard about itself."""

    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    digest: bytes

    def apply(self, tx: Transaction) -> Token | None:
        stored, now = _stored(tx), moment(tx.now)
        if not (token := stored.get(self.digest)) or not token.owner:
            return token
        fixed = {label for other in stored.values() if not other.lapse(now) for label in other.labels.items()}
        return structs.replace(token, others_labels=frozenset(fixed - token.labels.items()))


class Own(Operation[dict[str, str]]):
    """Claims run ids, sessions and traces. Gives those that are another's, each with the name to use instead."""

    for_agents: ClassVar[bool] = True
    owner: str
    names: list[str]

    def apply(self, tx: Transaction) -> dict[str, str]:
        return tx.own(tx.owner or self.owner, self.names)


class Edit(Struct):
    at: datetime
    by: str
    request: str  # the method and the route, with no run's id, which would outlast the run's erasure


class NoteEdit(Operation[None]):
    by: str
    request: str
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> None:
        record = encode(Edit(moment(tx.now), self.by, self.request))
        tx.write("INSERT INTO edits VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (self.request_id, tx.now, record))


class Edits(Operation[list[Edit]]):
    """The newest first."""

    reads_only: ClassVar[bool] = True
    limit: int = 100

    def apply(self, tx: Transaction) -> list[Edit]:
        rows = tx.rows("SELECT record FROM edits ORDER BY at_ns DESC LIMIT ?", (self.limit,))
        return [msgpack.decode(record, type=Edit) for (record,) in rows]
