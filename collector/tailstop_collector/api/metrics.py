"""Prometheus metrics: of the collector itself, and of the agents' runs."""

from collections.abc import Iterator, Sequence

import prometheus_client
from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector as Metrics

from tailstop.core.events import NANOS_PER_USD
from tailstop.ledger import Figures
from tailstop_collector.api.plumbing import Parts
from tailstop_collector.collector import Collector
from tailstop_collector.runs.tally import STEP_BOUNDS, USD_BOUNDS, Key

router = APIRouter(tags=["operating"])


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
        yield from _of_runs(writer.tally.read())


def _of_runs(totals: dict[Key, int]) -> Iterator[Metric]:
    tokens = CounterMetricFamily("tailstop_tokens", "Tokens of model calls.", labels=["task", "model", "type"])
    cost = CounterMetricFamily("tailstop_cost_usd", "Dollars, estimates included.", labels=["task", "model"])
    loops = CounterMetricFamily("tailstop_runs_looped", "Runs that looped.", labels=["task"])
    kills = CounterMetricFamily("tailstop_runs_killed", "Runs that were killed.", labels=["task"])
    steps = HistogramMetricFamily("tailstop_run_steps", "Steps of the runs that are over.", labels=["task"])
    costs = HistogramMetricFamily("tailstop_run_cost_usd", "Cost of the runs that are over.", labels=["task"])

    def buckets(name: str, task: str, bounds: Sequence[float]) -> list[tuple[str, float]]:
        limits = [*(str(float(bound)) for bound in bounds), "+Inf"]
        return [(limit, totals.get((name, task, index), 0)) for index, limit in enumerate(limits)]

    for (name, task, model), total in totals.items():
        if name == "nanos":
            cost.add_metric([task, str(model)], total / NANOS_PER_USD)
            for kind in ("input", "output"):
                tokens.add_metric([task, str(model), kind], totals[f"{kind}_tokens", task, model])
        elif name == "loops":  # every task has this, once
            loops.add_metric([task], total)
            kills.add_metric([task], totals["kills", task, ""])
            step_sum, cost_sum = (totals.get((figure, task, ""), 0) for figure in ("steps_sum", "cost_sum"))
            steps.add_metric([task], buckets("steps_bucket", task, STEP_BOUNDS), step_sum)
            costs.add_metric([task], buckets("cost_bucket", task, USD_BOUNDS), cost_sum / NANOS_PER_USD)
    yield from (tokens, cost, loops, kills, steps, costs)
