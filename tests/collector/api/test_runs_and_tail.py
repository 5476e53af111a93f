import gzip
import json
import math
import statistics
import subprocess
import sys
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import needs
from tests.support.agent_spans import STEP_USD, run_spans, send
from tests.support.collector import Collector

ODD_ID = "a/b c?d#'e"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("home")) as collector:
        send(collector, *(run_spans(f"even-{steps}", steps, task="even") for steps in range(1, 101)))
        labelled = {"tailstop.label.team": "blue", "session.id": "chat-1"}
        send(
            collector,
            run_spans("old", 3, task="few", age_seconds=7200, **labelled),
            run_spans("handed-over", 1, task="few", **labelled, **{"tailstop.run.escalated": "angry"}),
            run_spans("stuck", 30, task="few", ended=False, loop=True),
            run_spans(ODD_ID, 2, task="few", ended=False),
        )
        yield collector


def ids(collector, **query):
    return [run["id"] for run in collector.get("runs", **query)["runs"]]


def nearest_ranks(values):
    ordered = sorted(values)
    ranks = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
    return {name: ordered[math.ceil(rank * len(ordered) / 100) - 1] for name, rank in ranks.items()}


@pytest.mark.parametrize("count", [1, 2, 19, 20, 21, 60, 99, 100])
def test_percentiles_are_nearest_rank_and_variance_is_the_samples(filled, count):
    tail = filled.get("tail", task="even", where=f"steps <= {count}")
    costs = [steps * STEP_USD for steps in range(1, count + 1)]
    variance = statistics.variance(costs) if count > 1 else 0
    assert tail["runs"] == count
    assert tail["steps"] == nearest_ranks(range(1, count + 1))
    spread = {"total": sum(costs), "mean": statistics.mean(costs), "variance": variance}
    assert tail["cost_usd"] == pytest.approx(nearest_ranks(costs) | spread)


def test_rates_are_shares_of_the_matching_runs(filled):
    tail = filled.get("tail", task="few")
    assert (tail["loop_rate"], tail["ceiling_rate"], tail["escalation_rate"]) == (0.25, 0, 0.5)
    assert [(task["task"], task["runs"]) for task in filled.get("tasks")["tasks"]] == [("even", 100), ("few", 4)]


def test_no_matching_run_gives_no_percentile(filled):
    tail = filled.get("tail", task="none")
    assert (tail["runs"], tail["steps"]["p99"], tail["cost_usd"]["total"]) == (0, None, 0)


def test_runs_are_filtered_ordered_and_paged(filled):
    assert ids(filled, order="-cost_usd", limit=2, offset=1) == ["even-99", "even-98"]
    assert filled.get("runs", limit=1)["total"] == 104
    assert ids(filled, status="killed") == ["stuck"]
    assert ids(filled, label="team=blue", since="1h") == ["handed-over"]
    assert ids(filled, session="chat-1", until="1h") == ["old"]
    assert ids(filled, search="C?D#'") == [ODD_ID]
    assert ids(filled, task="' OR true --") == []
    assert [(found["session"], found["steps"]) for found in filled.get("sessions")["sessions"]] == [("chat-1", 4)]


def test_a_run_with_any_id_is_read_marked_killed_and_resumed(filled):
    path = f"runs/{quote(ODD_ID, safe='')}"
    page = filled.get(f"{path}/steps", limit=2, offset=1)
    assert (page["total"], [entry["kind"] for entry in page["steps"]]) == (4, ["tool", "step"])
    assert filled.get(f"{path}/spans/{page['steps'][0]['span_id']}")["attributes"]["gen_ai.tool.name"] == "read"
    assert filled.post(f"{path}/outcome", outcome="failure")["outcome"] == "failure"
    kill = filled.post(f"{path}/kill", reason="enough", by="ops")["kill"]
    assert kill == {"rule": "manual", "reason": "enough (by ops)", "step": 2, "enforced": False}
    resumed = filled.post(f"{path}/resume")
    assert (resumed["status"], resumed["kill"]) == ("running", None)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("GET", "runs?limit=1001", None, 400, "limit"),
        ("GET", "runs?status=dead", None, 400, "status"),
        ("GET", "runs?order=1;drop", None, 400, "cannot order by"),
        ("GET", "runs?since=yesterday", None, 400, "neither a time"),
        ("GET", "runs?label=team", None, 400, "name=value"),
        ("GET", "tail?where=step>1", None, 400, 'did you mean "steps"'),
        ("GET", "runs/nobody", None, 404, 'no run "nobody"'),
        ("POST", "runs/nobody/kill", b"", 404, 'no run "nobody"'),
        ("POST", "runs/stuck/resume", b"{", 400, "body is not valid"),
        ("POST", "runs/stuck/resume", b'{"max_usd": -1}', 400, "max_usd"),
        ("PUT", "config", b'{"text": "rulez: []", "version": ""}', 400, 'tailstop.yaml:1: unknown key "rulez"'),
        ("PUT", "config", b'{"text": "", "version": "stale"}', 409, "has changed"),
    ],
)
def test_a_bad_request_names_its_cause(filled, method, path, body, status, cause):
    response = filled.request(method, f"/api/v1/{path}", body=body)
    assert response.status == status
    assert cause in response.json()["error"]


def test_metrics_count_spans_kills_and_spending(filled):
    families = text_string_to_metric_families(filled.request("GET", "/metrics").data.decode())
    totals = {family.name: sum(sample.value for sample in family.samples) for family in families}
    tail = filled.get("tail")
    assert totals["tailstop_spans"] == tail["spans"]
    assert totals["tailstop_spend_usd"] == pytest.approx(tail["cost_usd"]["total"])
    assert totals["tailstop_kills"] >= 1


def test_the_api_page_needs_no_other_host(filled):
    page = filled.request("GET", "/docs").data.decode()
    assert "swagger-ui" in page
    assert "https://" not in page
    document = filled.request("GET", "/openapi.json").json()
    assert "cost_usd" in document["components"]["schemas"]["RunSummary"]["properties"]
    assert "/api/v1/runs/{run_id}/kill" in document["paths"]


def test_real_runs_give_the_figures_of_their_files(collector):
    files = sorted(needs.shared("trajectories").glob("*.jsonl.gz"))
    sender = [sys.executable, needs.shared("tools") / "score_loops.py", "--history", f"--port={collector.port}"]
    subprocess.run([*sender, *files], check=True, capture_output=True)
    lines = [line for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]
    runs = [json.loads(line)["steps"] for line in lines]
    costs = [sum(step["input_tokens"] * 0.4e-6 + step["output_tokens"] * 1.6e-6 for step in run) for run in runs]
    spread = {"total": sum(costs), "mean": statistics.mean(costs), "variance": statistics.variance(costs)}
    tail = collector.get("tail")
    assert tail["runs"] == 3036
    assert tail["steps"] == nearest_ranks(map(len, runs))
    assert tail["cost_usd"] == pytest.approx(nearest_ranks(costs) | spread)
