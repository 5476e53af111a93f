import re
import subprocess
from pathlib import Path

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agent_spans import MODEL, STEP_USD, run_spans, send
from tests.support.collector import Collector
from tests.support.needs import program
from tests.support.waiting import eventually, free_port

MANUAL = Path(__file__).parents[3] / "docs" / "deployment.md"


def samples(collector):
    families = text_string_to_metric_families(collector.request("GET", "/metrics").data.decode())
    return [sample for family in families for sample in family.samples]


def total(collector, name, **labels):
    return sum(one.value for one in samples(collector) if one.name == name and labels.items() <= one.labels.items())


def test_each_run_counts_once_however_its_spans_arrive(home):
    with Collector(home, "abandon_after_seconds: 2") as collector:
        in_pieces = list(run_spans("pieces", 4))
        send(collector, in_pieces[:3])
        send(collector, in_pieces, run_spans("loop", 30, loop=True, ended=False))
        send(collector, in_pieces, run_spans("silent", 2, ended=False), run_spans("elsewhere", 1, task="other"))
        eventually(lambda: total(collector, "tailstop_run_steps_count", task="job") == 3)

        assert total(collector, "tailstop_run_steps_sum", task="job") == 36
        assert total(collector, "tailstop_run_steps_bucket", task="job", le="5.0") == 2
        assert total(collector, "tailstop_run_cost_usd_sum", task="job") == pytest.approx(36 * STEP_USD)
        assert total(collector, "tailstop_cost_usd_total", model=MODEL) == pytest.approx(37 * STEP_USD)
        assert total(collector, "tailstop_tokens_total", task="job", type="input") == 36_000
        assert total(collector, "tailstop_runs_looped_total") == total(collector, "tailstop_runs_killed_total") == 1


def test_names_past_the_limit_count_as_other(collector):
    send(collector, *(run_spans(f"run-{number}", 1, task=f'task "{number}"\n') for number in range(130)))
    counts = {one.labels["task"]: one.value for one in samples(collector) if one.name == "tailstop_run_steps_count"}
    assert (len(counts), counts["(other)"]) == (101, 30)


def test_prometheus_scrapes_it_and_answers_the_manuals_queries(collector, tmp_path):
    port, settings = free_port(), tmp_path / "prometheus.yml"
    target = f"static_configs: [{{targets: ['127.0.0.1:{collector.port}']}}]"
    settings.write_text(f"scrape_configs: [{{job_name: tailstop, scrape_interval: 200ms, {target}}}]")
    options = [f"--config.file={settings}", f"--storage.tsdb.path={tmp_path}/data"]
    command = [program("prometheus"), *options, f"--web.listen-address=127.0.0.1:{port}"]

    def value(query):
        try:
            reply = urllib3.request("GET", f"http://127.0.0.1:{port}/api/v1/query", fields={"query": query})
        except urllib3.exceptions.HTTPError:
            return None
        found = reply.json()["data"]["result"] if reply.status == 200 else []
        return float(found[0]["value"][1]) if found else None

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as prometheus:
        try:
            send(collector, run_spans("first", 3))
            eventually(lambda: value("tailstop_run_steps_count") == 1, seconds=60)
            send(collector, *(run_spans(f"usual-{n}", 3) for n in range(9)), run_spans("long", 40, loop=True))
            eventually(lambda: value("tailstop_run_steps_count") == 11)
            p99, loop_rate, dollars = map(
                value, re.search(r"```promql\n(.*?)\n```", MANUAL.read_text(), re.S)[1].split("\n")
            )
        finally:
            prometheus.kill()
    assert 30 < p99 <= 50
    assert loop_rate == pytest.approx(0.1, rel=0.2)  # Prometheus extrapolates
    assert dollars > 0
