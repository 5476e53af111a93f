"""Getting data out, and getting rid of it."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from msgspec import Meta, Struct
from starlette.types import Receive, Scope, Send

from tailstop.core.events import NS_PER_SECOND
from tailstop.errors import TailstopError
from tailstop_collector.analytics.selection import moment
from tailstop_collector.api.plumbing import Parts, Selected, answer, body_of, on_bulk_threads, on_sql_threads, returns
from tailstop_collector.backup import write_backup
from tailstop_collector.collector import Collector
from tailstop_collector.ingest.erase import Erased, Erasure
from tailstop_collector.ingest.reprice import Repriced, reprice
from tailstop_collector.store import Overloaded, exports
from tailstop_collector.store.exports import MEDIA_TYPES, Format

router = APIRouter(tags=["data"])

Name = Annotated[str, Meta(min_length=1)]


class SqlQuestion(Struct, forbid_unknown_fields=True):
    sql: Annotated[str, Meta(min_length=1, max_length=100_000)]
    format: Format = "json"


class Deletion(Struct, forbid_unknown_fields=True):
    runs: list[Name] = []
    session: Name | None = None
    labels: dict[str, str] = {}
    before: Name | None = None  # an ISO time, or an age such as 30d
    dry_run: bool = False


class Download(FileResponse):
    """Its folder is removed once it has been sent, or the client has left."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            shutil.rmtree(Path(self.path).parent)


def download(parts: Collector, name: str, media_type: str, write: Callable[[Path], None]) -> Response:
    """The file is whole before its first byte leaves, so that a fault is an error and never a short file."""
    parts.store.reserve.make_room()
    try:
        folder = Path(tempfile.mkdtemp(dir=parts.store.scratch))
    except OSError as error:
        raise Overloaded(f"the collector cannot write {name}: {error}") from error
    try:
        write(folder / name)
    except BaseException as error:
        shutil.rmtree(folder)
        if isinstance(error, OSError):
            raise TailstopError(f"the collector cannot write {name}: {error}") from error
        raise
    return Download(folder / name, media_type=media_type, filename=name)


@router.get("/export")
@on_bulk_threads
def export(
    parts: Parts, selection: Selected, of: Literal["runs", "steps"] = "runs", format: Format = "parquet"
) -> Response:
    """The matching runs, or their trajectories, as a file."""
    parts.writer.sync_ledger()
    write = exports.export_runs if of == "runs" else exports.export_steps
    where, params = selection.where()
    return download(
        parts, f"{of}.{format}", MEDIA_TYPES[format], lambda path: write(parts.store, where, params, path, format)
    )


@router.post("/sql", openapi_extra=returns(dict[str, list[Any]], takes=SqlQuestion))
@on_sql_threads
def ask(parts: Parts, body: Annotated[SqlQuestion, body_of(SqlQuestion)]) -> Response:
    """Answer one SELECT over `runs`, `run_models`, `run_tools` and `spans`."""
    parts.writer.sync_ledger()
    return download(
        parts,
        f"answer.{body.format}",
        MEDIA_TYPES[body.format],
        lambda path: exports.answer_question(parts.store, body.sql, path, body.format),
    )


@router.post("/delete", openapi_extra=returns(Erased, takes=Deletion))
def delete(parts: Parts, body: Annotated[Deletion, body_of(Deletion)]) -> Response:
    """Erase the runs that meet all of the conditions, with their text."""
    if not (body.runs or body.session or body.labels or body.before):
        raise TailstopError("say what to delete: runs, a session, labels or an age")
    before_ns = min(max(0, int(moment(body.before).timestamp() * NS_PER_SECOND)), 2**63 - 1) if body.before else None
    erasure = Erasure(ids=body.runs, session=body.session, labels=body.labels, before_ns=before_ns)
    with suppress(Overloaded):  # a full store takes no spans, but can still erase
        parts.take_spooled()
    return answer(erasure.extent(parts.store) if body.dry_run else parts.eraser.erase(erasure))


@router.post("/backup")
def backup(parts: Parts) -> Response:
    """A tar archive of the store, the ledger and the configuration, which unpacks into a home."""
    return download(parts, "tailstop.tar", "application/x-tar", lambda path: write_backup(parts, path))


@router.post("/reprice", openapi_extra=returns(Repriced))
def reprice_runs(parts: Parts, selection: Selected, dry_run: bool = False) -> Response:
    """Price the matching runs' model calls again, by today's `prices` and price list."""
    parts.take_spooled()
    return answer(reprice(parts.store, parts.writer, *selection.where(), dry_run=dry_run))


@router.post("/rebuild", openapi_extra=returns(dict[str, int]))
def rebuild(parts: Parts) -> Response:
    """Work out every run's figures again from its spans."""
    return answer({"runs": parts.writer.rebuild()})
