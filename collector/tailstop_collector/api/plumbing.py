"""What every route needs: the collector's parts, the runs asked about, and Structs in and out."""

from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Request, Response

from tailstop.errors import TailstopError
from tailstop_collector.analytics.selection import Selection

if TYPE_CHECKING:
    from tailstop_collector.collector import Collector

Shape = TypeVar("Shape")

MAX_BODY_BYTES = 8 * 1024 * 1024
SCHEMAS: dict[str, Any] = {}


class NotFound(TailstopError):
    pass


class TooLarge(TailstopError):
    pass


async def _collector(request: Request) -> Any:
    return request.app.state.collector


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise TooLarge(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(body)


if TYPE_CHECKING:
    Parts = Collector
else:
    Parts = Annotated[Any, Depends(_collector)]
Selected = Annotated[Selection, Depends()]
RawBody = Annotated[bytes, Depends(read_body)]


def body_of(shape: type[Shape]) -> Any:
    """For a parameter written `body: Annotated[MyStruct, body_of(MyStruct)]`. No body counts as `{}`."""

    async def decode(raw: RawBody) -> Shape:
        try:
            return msgspec.json.decode(raw or b"{}", type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise TailstopError(f"the request's body is not valid: {error}") from error

    return Depends(decode)


def answer(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def returns(shape: object, takes: object = None) -> dict[str, Any]:
    """A route's `openapi_extra`, since FastAPI cannot describe Structs."""
    (given, taken), schemas = msgspec.json.schema_components([shape, takes], ref_template="#/components/schemas/{name}")
    SCHEMAS.update(schemas)
    extra: dict[str, Any] = {"responses": {"200": {"content": {"application/json": {"schema": given}}}}}
    if takes:
        extra["requestBody"] = {"content": {"application/json": {"schema": taken}}}
    return extra
