"""Imports OTLP files and session logs: to the running collector, or straight into the home's store when none runs."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from tailstop.client import ApiError, Client, CollectorDown
from tailstop.config.file import ConfigFile
from tailstop.home import home, remote_url
from tailstop.ledger import open_ledger
from tailstop_collector.ingest.pipeline import Ingest
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.files import Fault, Piece, pieces
from tailstop_collector.otlp.spans import BadRequest
from tailstop_collector.session_logs import Requests, SessionLog, calls_in, is_json, recognize
from tailstop_collector.store import open_store

BUSY_TRIES = 60
MAX_FAULTS = 10  # kept for each file

_IN_FOLDERS = re.compile(r"\.(jsonl|ndjson|json|binpb|pb)(\.gz|\.zst)?$", re.IGNORECASE)
_OTLP_FIELD = re.compile(rb'"resource(Spans|Logs)"')

Take = Callable[[Piece], tuple[int, str]]  # gives how many were rejected, and why the first was


class Outcome(Struct):
    spans: int = 0  # of OTLP files, as are the log records
    log_records: int = 0
    session_logs: int = 0
    faults: dict[str, list[str]] = {}  # by file


def import_paths(paths: Iterable[Path], *, with_content: bool, progress: Callable[[float], None]) -> Outcome:
    """`progress` is told the share of all the bytes that has been read."""
    with _destination() as take:
        return _Import(take, with_content, progress).run(paths)


class _Import:
    def __init__(self, take: Take, with_content: bool, progress: Callable[[float], None]) -> None:
        self._take, self._progress = take, progress
        self._requests = Requests(ConfigFile().current(), with_content=with_content)
        self._outcome = Outcome()
        self._done = self._total = 0  # bytes

    def run(self, paths: Iterable[Path]) -> Outcome:
        found = {path: log for given in paths for path, log in self._files(given)}
        self._total = sum(map(_size, found))
        for path in [path for path, log in found.items() if log is None]:
            self._import_otlp(path)
            self._done += _size(path)
        logs = sorted(filter(None, found.values()), key=lambda log: (log.began, _modified(log.path)))
        for log in logs:
            self._import_log(log)
            self._done += _size(log.path)
        if logs:
            self._send_calls(logs[-1].path)
        return self._outcome

    def _files(self, given: Path) -> Iterator[tuple[Path, SessionLog | None]]:
        """Each file with its session log, or with None to be read as OTLP. A folder's other files are passed over."""
        if not given.is_dir():
            yield given, recognize(given) if given.is_file() else None
            return
        empty = True
        for folder, _, names in os.walk(given, onerror=lambda error: self._fault(error.filename, error.strerror)):
            for path in (Path(folder, name) for name in sorted(names) if _IN_FOLDERS.search(name)):
                if path.is_file() and ((log := recognize(path)) or _is_otlp_or_damaged(path)):
                    empty = False
                    yield path, log
        if empty:
            self._fault(given, "it holds no session logs and no OTLP files")

    def _import_otlp(self, path: Path) -> None:
        empty = True
        try:
            for piece in pieces(path):
                empty = False
                if isinstance(piece, Fault):
                    self._fault(path, piece.cause)
                    continue
                taken = self._send(piece, path)
                self._outcome.spans += taken if piece.signal == "traces" else 0
                self._outcome.log_records += taken if piece.signal == "logs" else 0
                self._show(int(piece.done * _size(path)))
        except (PermissionError, FileNotFoundError) as error:
            self._fault(path, f"it cannot be read: {error.strerror}")
        else:
            if empty:
                self._fault(path, "it holds no OTLP spans or log records, and is no session log")

    def _import_log(self, log: SessionLog) -> None:
        self._outcome.session_logs += 1
        self._show(0)
        for call in calls_in(log, self._show):
            if isinstance(call, Fault):
                self._fault(log.path, call.cause)
            elif self._requests.add(call):
                self._send_calls(log.path)

    def _send_calls(self, path: Path) -> None:
        if piece := self._requests.take():
            self._send(piece, path)

    def _send(self, piece: Piece, path: Path) -> int:
        rejected, cause = self._take(piece)
        if rejected:
            self._fault(path, f"{rejected:,} of {piece.items:,} rejected: {cause}")
        return piece.items - rejected

    def _fault(self, path: Path | str, cause: str | None) -> None:
        faults = self._outcome.faults.setdefault(str(path), [])
        if len(faults) <= MAX_FAULTS:
            faults.append(cause or "it cannot be read" if len(faults) < MAX_FAULTS else "it has more faults")

    def _show(self, bytes_of_file: int) -> None:
        self._progress((self._done + bytes_of_file) / max(self._total, 1))


def _is_otlp_or_damaged(path: Path) -> bool:
    """For a file that is no session log. The CLIs keep settings and indexes in JSON beside their logs."""
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        return True
    try:
        with path.open("rb") as file:
            start = file.read(4096).replace(b"\0", b"").strip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    except OSError:
        return True
    if _OTLP_FIELD.search(start) or not start:
        return bool(start)
    with path.open("rb") as file:
        return not is_json(file.read() if path.suffix.lower() == ".json" else next(filter(bytes.strip, file)))


def _size(path: Path) -> int:
    """0 for a file that has gone since it was found."""
    return path.stat().st_size if path.exists() else 0


def _modified(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0


@contextmanager
def _destination() -> Iterator[Take]:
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
