"""A request read into records: the half of ingest's work that needs nothing from the store."""

import pyarrow as pa
from msgspec import Struct

from tailstop.core.config import Config
from tailstop.core.prices import Prices
from tailstop_collector.normalize.reading import read
from tailstop_collector.normalize.record import Record
from tailstop_collector.otlp.spans import Batch
from tailstop_collector.store.tables import DetailFrame, frames_of, span_rows


class ReadRequest(Struct):
    records: list[Record]
    rows: pa.RecordBatch  # of the records
    frames: list[DetailFrame]
    rejected: int
    fault: str  # why the first of them was rejected
    last_times: tuple[int, int] | None  # the start and end that the last span claims


class RequestReader:
    def __init__(self, config: Config) -> None:
        self.config, self.prices = config, Prices(config.prices)
        pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own clears huge pages anew for each batch

    def read(self, batch: Batch) -> ReadRequest:
        records, details = read(batch, self.config, self.prices)
        last_times = (batch.spans[-1].start_ns, batch.spans[-1].end_ns) if batch.spans else None
        return ReadRequest(records, span_rows(records, 0), frames_of(details), batch.rejected, batch.fault, last_times)
