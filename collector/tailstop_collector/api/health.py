"""The health check and Prometheus metrics."""

from collections.abc import Iterator
from typing import Literal

import prometheus_client
from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector as Metrics

from tailstop.ledger import Figures
from tailstop_collector.api.plumbing import Parts, answer
from tailstop_collector.collector import Collector

router = APIRouter(tags=["operating"])


@router.get("/healthz")
async def health(parts: Parts, only: Literal["spans", "calls"] | None = None) -> Response:
    """200 when spans can be stored, guards' calls can be admitted, and all that was started with it is ready."""
    trouble = parts.trouble(spans=only != "calls", calls=only != "spans")
    return answer({"error": trouble}, 503) if trouble else answer({"status": "ok"})


@router.get("/metrics")
def metrics(parts: Parts) -> Response:
    """Prometheus text."""
    return Response(
        prometheus_client.generate_latest(CollectorMetrics(parts)), media_type=prometheus_client.CONTENT_TYPE_LATEST
    )


class CollectorMetrics(Metrics):
    def __init__(self, parts: Collector) -> None:
        self.parts = parts

    def collect(self) -> Iterator[Metric]:
        writer, ledger = self.parts.writer, self.parts.ledger.do(Figures())
        yield CounterMetricFamily("tailstop_spans", "Spans that this collector stored.", writer.stored_spans)
        yield CounterMetricFamily("tailstop_spans_resent", "Spans dropped as already stored.", writer.resent_spans)
        yield CounterMetricFamily(
            "tailstop_ingest_refusals", "Requests answered with 503.", self.parts.ingest.refused_requests
        )
        yield GaugeMetricFamily("tailstop_queued_spans", "Spans waiting to be stored.", writer.queue.queued_spans)
        yield CounterMetricFamily("tailstop_kills", "Runs killed.", ledger.kills)
        yield CounterMetricFamily("tailstop_refusals", "Calls that guards refused.", ledger.refusals)
        yield GaugeMetricFamily("tailstop_outbox_pending", "Webhooks not yet delivered.", ledger.outbox_pending)
        yield GaugeMetricFamily("tailstop_outbox_age_seconds", "Age of the oldest.", ledger.outbox_age_seconds)
        runs = GaugeMetricFamily("tailstop_runs", "Stored runs.", labels=["status"])
        spend = GaugeMetricFamily("tailstop_spend_usd", "Cost of the stored runs.", labels=["status"])
        sql = "SELECT status, count(*) AS run_count, sum(cost_usd) AS spend FROM runs GROUP BY status"
        for row in self.parts.store.query(sql).to_pylist():
            runs.add_metric([row["status"]], row["run_count"])
            spend.add_metric([row["status"]], row["spend"])
        yield from (runs, spend)
