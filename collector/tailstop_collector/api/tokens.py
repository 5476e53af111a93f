"""Personal tokens: making, listing and revoking them, and what their holders have changed."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec import Meta, Struct, structs

from tailstop.core.tokens import Role, Token, digest_of, new_secret
from tailstop.ledger import AddToken, Edit, Edits, RevokeToken, Tokens
from tailstop_collector.api.plumbing import Asker, Parts, answer, body_of, on_ledger_threads, returns

router = APIRouter(tags=["tokens"])


class NewToken(Struct, forbid_unknown_fields=True):
    name: str
    role: Role
    labels: dict[str, str] = {}
    tasks: list[str] = []
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None


class MadeToken(Struct):
    secret: str
    token: Token


@router.post("/tokens", openapi_extra=returns(MadeToken, takes=NewToken))
@on_ledger_threads
def add_token(parts: Parts, body: Annotated[NewToken, body_of(NewToken)]) -> Response:
    """The secret is in this answer only."""
    secret = new_secret()
    return answer(MadeToken(secret, parts.ledger.do(AddToken(digest_of(secret), Token(**structs.asdict(body))))))


@router.get("/tokens", openapi_extra=returns(dict[str, list[Token]]))
@on_ledger_threads
def list_tokens(parts: Parts) -> Response:
    return answer({"tokens": parts.ledger.do(Tokens())})


@router.post("/tokens/{name:path}/revoke")
@on_ledger_threads
def revoke_token(parts: Parts, name: str) -> Response:
    parts.ledger.do(RevokeToken(name))
    return answer({"name": name})


@router.get("/me", openapi_extra=returns(Token))
async def get_caller(caller: Asker) -> Response:
    """The token that this request shows."""
    return answer(caller)


@router.get("/edits", openapi_extra=returns(dict[str, list[Edit]]))
@on_ledger_threads
def list_edits(parts: Parts, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Response:
    """The changes that were made with personal tokens, newest first."""
    return answer({"edits": parts.ledger.do(Edits(limit))})
