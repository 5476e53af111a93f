"""Where an import's pieces go: to the running collector, or straight into the home's store when none runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import msgspec

from tailstop.client import ApiError, Client, CollectorDown
from tailstop.config.file import ConfigFile
from tailstop.home import home, remote_url
from tailstop.ledger import open_ledger
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.files import Piece
from tailstop_collector.otlp.spans import BadRequest
from tailstop_collector.store import open_store

BUSY_TRIES = 60

Take = Callable[[Piece], tuple[int, str]]  # gives how many were rejected, and why the first was


@contextmanager
def destination() -> Iterator[Take]:
    if client := _running_collector():
        yield partial(_post, client)
        return
    config_file = ConfigFile()
    with ExitStack() as stack:
        store = stack.enter_context(closing(open_store(home())))
        ledger = stack.enter_context(closing(open_ledger(config_file, collector=True)))
        writer = stack.enter_context(closing(RunWriter(store, ledger, config_file)))
        yield partial(_store, stack.enter_context(closing(Ingest(writer.queue, config_file))))


def _running_collector() -> Client | None:
    try:
        client = Client()
        client.request("GET", "/healthz").drain_conn()
    except CollectorDown:
        if remote_url():
            raise
        return None
    except ApiError:
        pass  # it answers, though other parts of `up` may still be starting
    return client


def _store(ingest: Ingest, piece: Piece) -> tuple[int, str]:
    try:
        batch = decode(piece.body, piece.content_type, piece.signal)
    except BadRequest as error:
        return piece.items, str(error)
    ingest.submit(batch, live=False).result()
    return batch.rejected, batch.fault


def _post(client: Client, piece: Piece, tries: int = BUSY_TRIES) -> tuple[int, str]:
    try:
        answer = client.request("POST", f"/v1/{piece.signal}", piece.body, piece.content_type, **{"import": 1}).data
    except ApiError as error:
        if error.status in (400, 413):
            return piece.items, str(error)
        if error.status != 503 or tries == 1:
            raise
        time.sleep(1)
        return _post(client, piece, tries - 1)
    notice = msgspec.json.decode(answer).get("partialSuccess", {})
    return int(notice.get("rejectedSpans") or notice.get("rejectedLogRecords") or 0), notice.get("errorMessage", "")
