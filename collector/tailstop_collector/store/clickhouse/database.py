"""A ClickHouse server that answers DuckDB's SQL, with the columns and types that DuckDB would give."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast
from urllib.parse import unquote, urlsplit

import clickhouse_connect
import duckdb
import pyarrow as pa
import urllib3
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError

from tailstop.core.lru import LruCache
from tailstop.errors import TailstopError
from tailstop_collector.runs.state import FORMAT_VERSION
from tailstop_collector.store import waiting
from tailstop_collector.store.clickhouse.liveness import Liveness, NoAnswer
from tailstop_collector.store.clickhouse.schema import SCHEMA, has_all_columns
from tailstop_collector.store.clickhouse.sql import bind, translate, translate_question
from tailstop_collector.store.duckdb.sandbox import check_question
from tailstop_collector.store.duckdb.schema import empty_store
from tailstop_collector.store.errors import Overloaded
from tailstop_collector.store.tables import Parameters, check_format

Result = TypeVar("Result")

SETTINGS = {
    # As in standard SQL.
    "join_use_nulls": 1,
    "prefer_column_name_to_alias": 1,
    "joined_subquery_requires_alias": 0,
    "use_variant_as_common_type": 0,
    "session_timezone": "UTC",
    "async_insert": 0,
    "max_query_size": 256 << 20,  # lists of ids are written into the query
    "output_format_arrow_compression_method": "none",
    "wait_end_of_query": 1,  # so that a fault is an error and never a short answer
}
ANSWER_SECONDS = 300  # of silence on a connection, after which an exchange that was given up ends too
CONNECT_SECONDS = 30
QUESTION_GRACE_SECONDS = 10  # for the server to stop a question by itself, and to send the answer
QUESTION_SETTINGS = {"readonly": 2, "max_block_size": 16_384}
MAX_BLOCK_BYTES = 128 << 20  # of a question's answer
ARROW_START = b"\xff" * 4
MOST_SHAPES = 512
_UNREACHED = (OperationalError, urllib3.exceptions.HTTPError, NoAnswer)
_FAULTS = (ClickHouseError, *_UNREACHED)


class ClickHouse:
    """Any thread may read, and any number of processes may write."""

    def __init__(self, address: str) -> None:
        options, name = _parse(address)
        self.place = f"ClickHouse at {options['host']}"
        self._empty, self._shaping = empty_store(), threading.Lock()
        self._shapes = LruCache[str, pa.Schema](MOST_SHAPES)
        connect = partial(
            clickhouse_connect.get_client,
            **options,
            autogenerate_session_id=False,  # a session serves one thread at a time
            connect_timeout=5,
            send_receive_timeout=ANSWER_SECONDS,
        )
        try:
            self._client = waiting.in_thread(connect).result(CONNECT_SECONDS)
        except Exception as error:  # the client fails in many ways on what is not ClickHouse
            raise self._outage(error) from error
        self._liveness = Liveness(self._client.ping)
        if not self.read("SELECT name FROM system.databases WHERE name = $name", {"name": name}):
            self.execute(f'CREATE DATABASE IF NOT EXISTS "{name}"')
        self._client.database = name
        self._migrate(name)

    def query(self, sql: str, parameters: Parameters = None) -> pa.Table:
        return _shaped(self.read(translate(sql), parameters), self._shape(sql, parameters))

    @contextmanager
    def stream(self, sql: str, parameters: Parameters = None) -> Iterator[pa.RecordBatchReader]:
        bound, shape = bind(translate(sql), parameters), self._shape(sql, parameters)
        with self._reaching(), self._stream(bound, shape, waiting.LONGEST_SECONDS) as rows:
            yield rows

    @contextmanager
    def ask(self, sql: str, seconds: float) -> Iterator[pa.RecordBatchReader]:
        try:
            with self._shaping:
                check_question(self._empty, sql)
            question, shape, patience = (
                translate_question(sql),
                self._shape(sql, None),
                seconds + QUESTION_GRACE_SECONDS,
            )
            with self._stream(
                question, shape, patience, MAX_BLOCK_BYTES, max_execution_time=seconds, **QUESTION_SETTINGS
            ) as rows:
                yield rows
        except _UNREACHED as error:
            raise self._outage(error) from error
        except (ClickHouseError, duckdb.Error, pa.ArrowException) as error:
            late = "TIMEOUT_EXCEEDED" in str(error)
            raise TailstopError(f"the query was stopped after {seconds:g} s" if late else str(error)) from error

    def read(self, sql: str, parameters: Parameters = None) -> pa.Table:
        """This and `execute` take ClickHouse's own SQL."""
        bound = bind(sql, parameters)
        answer = self._exchange(lambda: self._client.raw_query(bound, settings=SETTINGS, fmt="ArrowStream"))
        with self._reaching():
            return _parsed(lambda: pa.ipc.open_stream(answer).read_all())

    def execute(self, sql: str, parameters: Parameters = None) -> None:
        bound = bind(sql, parameters)
        self._exchange(lambda: self._client.raw_query(bound, settings=SETTINGS | {"mutations_sync": 2}))

    def insert(self, table: str, rows: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows.combine_chunks())  # one block, which is stored whole or not at all
        block = sink.getvalue().to_pybytes()
        self._exchange(lambda: self._client.raw_insert(table, rows.schema.names, block, SETTINGS, "ArrowStream"))

    def close(self) -> None:
        self._client.close()
        self._empty.close()

    def _migrate(self, database: str) -> None:
        """The format is written last, and shows that the rest is there."""
        sql = "SELECT table || '.' || name FROM system.columns WHERE database = $name"
        columns = set(self.read(sql, {"name": database})[0].to_pylist())
        found = self.read("SELECT format FROM meta")[0][0].as_py() if "meta.format" in columns else 0
        check_format(found, f"the store in {self.place}")
        if found < FORMAT_VERSION or not has_all_columns(columns):
            for statement in SCHEMA:
                self.execute(statement)

    def _shape(self, sql: str, parameters: Parameters) -> pa.Schema:
        """The names and types of the answer, from the same query on empty DuckDB tables."""
        with self._shaping:
            if (shape := self._shapes.get(sql)) is None:
                empty = self._empty.sql(sql, params=parameters or None).limit(0).to_arrow_table()
                shape = self._shapes.put(sql, empty.schema)
            return shape

    def _exchange(self, exchange: Callable[[], Result]) -> Result:
        with self._reaching():
            return self._liveness.wait_for(exchange, waiting.LONGEST_SECONDS)

    @contextmanager
    def _stream(
        self, sql: str, shape: pa.Schema, seconds: float, block_bytes: float = math.inf, **settings: float
    ) -> Iterator[pa.RecordBatchReader]:
        deadline = time.monotonic() + seconds

        def receive(step: Callable[[], Result]) -> Result:
            return self._liveness.wait_for(partial(_parsed, step), max(0, round(deadline - time.monotonic())))

        def shaped(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            while (batch := receive(lambda: next(batches, None))) is not None:
                yield _shaped(batch, shape)

        sent = receive(lambda: self._client.raw_stream(sql, settings=SETTINGS | settings, fmt="ArrowStream"))
        answer = cast(urllib3.HTTPResponse, sent)
        try:
            batches = receive(lambda: pa.ipc.open_stream(_Blocks(answer, block_bytes)))
            yield pa.RecordBatchReader.from_batches(shape, shaped(iter(batches)))
        finally:
            with suppress(OSError, RuntimeError, ValueError):  # it has been read to its end
                answer.shutdown()  # or `close` would wait for a read that was given up
            answer.close()

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            raise self._outage(error) from error

    def _outage(self, error: Exception) -> Overloaded:
        return Overloaded(f"the store in {self.place} cannot answer: {str(error)[:500] or 'timed out'}")


class _Blocks:
    """An answer as Arrow reads it, which is a whole block of rows at once."""

    closed = False

    def __init__(self, answer: urllib3.HTTPResponse, most_bytes: float) -> None:
        self._answer, self._most_bytes, self._is_arrow = answer, most_bytes, False

    def read(self, size: int) -> bytes:
        if size > self._most_bytes:
            raise TailstopError(
                f"the answer has over {MAX_BLOCK_BYTES >> 20} MiB in a few rows; ask for shorter values"
            )
        data = self._answer.read(size)
        if not (self._is_arrow or data.startswith(ARROW_START)):
            raise NoAnswer("what it sent is not an answer to the query")
        self._is_arrow = True
        return data


def _parsed(read: Callable[[], Result]) -> Result:
    try:
        return read()
    except (pa.ArrowException, OSError, MemoryError) as error:
        raise NoAnswer(f"what it sent is not an answer to the query ({error})") from error


def _shaped(rows: Any, shape: pa.Schema) -> Any:
    """A table or a batch."""
    return rows.rename_columns(shape.names).cast(shape)


def _parse(address: str) -> tuple[dict[str, Any], str]:
    """The client's options, and the database's name."""
    try:
        parts = urlsplit(address)
        name, port = parts.path.strip("/") or "tailstop", parts.port
        if parts.scheme not in ("clickhouse", "clickhouses") or not parts.hostname or not re.fullmatch(r"[\w-]+", name):
            raise ValueError
    except ValueError:
        raise TailstopError("TAILSTOP_STORE must look like clickhouse://user:password@host:8123/database") from None
    return {
        "host": f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname,
        "port": port,
        "interface": "https" if parts.scheme == "clickhouses" else "http",
        "username": unquote(parts.username or "default"),
        "password": unquote(parts.password or ""),
    }, name
