"""A collector on ClickHouse answers as one on DuckDB does."""

import io
import os
import random
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import quote

import polars
import pytest

from tests.collector.ingest.test_order import mixed_spans
from tests.dashboard.conftest import scripted
from tests.support import needs
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.span_changes import http_call, unnamed, with_attributes
from tests.support.waiting import eventually

ODD = "É \\' ? $ids {x} %s"
CONFIG = """\
rules:
  - {name: tail, task: job, when: "steps > 9 * p99(steps)", then: alert, shadow: true}
  - {name: long, when: "steps > 40", then: alert}
  - {name: spend, over: 1d, per: team, labels: {team: "b*"}, when: "spend_usd > 0 and p95(steps) > 0", then: alert}
  - {name: spread, over: 1d, per: all, when: "cost_variance >= 0 and loop_rate >= 0", then: alert}
"""
QUESTIONS = [
    *("runs?limit=1000", "runs?order=-cost_usd&limit=5&offset=2", "runs?order=session", "runs?order=-outcome"),
    *("sessions", "sessions?order=-cost_usd", "tasks", "tail", "tail?task=none", "tail?status=killed"),
    *(f"tail?task=job&where=steps<={count}" for count in (1, 2, 19, 20, 21, 50)),
    *("runs?label=team=blue", "runs?label=team=", "runs?model=gpt-4.1&rule=long", "runs?since=90m&until=9999-01-01"),
    *(
        f"runs?search={quote(ODD.lower())}",
        "runs?where=steps>1.5*p50(steps)",
        "runs?where=not steps/errors>mean(steps)",
    ),
    *("runs/stuck", "runs/stuck/steps?limit=7&offset=3", "runs/run-3/steps", f"runs/{quote(ODD, safe='')}/steps"),
    *(f"charts/{name}" for name in ("choices", "trend", "spend", "models", "tools", "rules", "distribution")),
    *(f"charts/{name}?task=none" for name in ("trend", "spend", "models", "distribution")),
    *("charts/distribution?of=cost_usd", "charts/yardstick?id=job-3", "charts/yardstick?id=job-50"),
    *("charts/run?id=stuck", "runs/stuck/transcript", "rules/status", "limits?id=stuck&id=job-3"),
]


@contextmanager
def pair(tmp_path_factory, clickhouse, config=""):
    stores = "", clickhouse.new_database()
    collectors = [Collector(tmp_path_factory.mktemp("home"), config, env={"TAILSTOP_STORE": one}) for one in stores]
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(stack.enter_context, collectors))


@pytest.fixture(scope="module")
def both(tmp_path_factory, clickhouse):
    blue = {"tailstop.label.team": "blue", "tailstop.run.outcome": "success"}
    runs = [
        *(run_spans(f"job-{n}", n, age_seconds=200 * n, **blue, **{"session.id": f"s{n % 3}"}) for n in range(1, 51)),
        scripted("stuck", [("support", "lookup", {"id": 7}, "no such account")] * 30, ended=False),
        run_spans(ODD, 2, task=ODD, **{"tailstop.label.user": ODD}),
        mixed_spans(random.Random(0)),
    ]
    spans = [span for run in runs for span in run]
    with pair(tmp_path_factory, clickhouse, CONFIG) as collectors:
        for collector in collectors:
            send(collector, spans)
        yield collectors


def rounded(value):
    """Sums of floats differ in their last digits with the order of adding."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(each) for each in value]
    return f"{value:.11g}" if isinstance(value, float) else value


def same(both, ask):
    on_duckdb, on_clickhouse = (rounded(ask(collector)) for collector in both)
    assert on_clickhouse == on_duckdb
    return on_duckdb


@pytest.mark.parametrize("path", QUESTIONS)
def test_a_question(both, path):
    assert same(both, lambda collector: collector.get(path)) is not None


def test_backtests_and_suggestions(both):
    assert same(both, lambda collector: collector.post("rules/backtest"))
    assert same(both, lambda collector: collector.post("rules/suggest?task=job"))


def test_missing_labels(both):
    text = "budgets: [{name: teams, per: team, max_usd: 1}, {name: regions, per: region, max_usd: 1}]"
    found = same(both, lambda collector: collector.post("rules/missing-labels", text=text))["missing"]
    assert [each["missing_from"] for each in found] == ["all guarded calls", "all runs"]


def test_window_rules(both):
    def reasons(collector):
        eventually(lambda: {"spend", "spread"} <= {alert["rule"] for alert in collector.get("alerts")["alerts"]})
        return sorted((alert["rule"], alert["reason"]) for alert in collector.get("alerts")["alerts"])

    same(both, reasons)


@pytest.mark.parametrize("of", ["runs", "steps"])
def test_exports(both, of):
    def table(collector):
        frame = polars.read_parquet(io.BytesIO(collector.request("GET", f"/api/v1/export?of={of}").data))
        return str(frame.schema), frame.rows()

    assert same(both, table)[1]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT task, sum(steps) AS steps, avg(cost_usd), count(*) FROM runs GROUP BY task ORDER BY steps DESC, task;",
        "SELECT labels['team'] AS team, quantile_disc(steps, 0.5), median(steps) FROM runs GROUP BY ALL ORDER BY team",
        "WITH used AS (SELECT * FROM run_tools) SELECT tool, max(tool_uses) FROM used GROUP BY 1 ORDER BY 1",
        "SELECT id, count(*) FROM spans JOIN runs ON id = run_id WHERE id LIKE 'job-1%' GROUP BY id ORDER BY id",
        "SELECT date_trunc('hour', started_at) AS hour, count(DISTINCT session) FROM runs GROUP BY hour ORDER BY hour",
        r"SELECT 'a\', '$ids', steps / 2, steps // 2, length(id), models[1], steps > 1 FROM runs ORDER BY id",
    ],
)
def test_a_user_s_sql(both, sql):
    assert same(both, lambda collector: collector.post("sql", sql=sql))["rows"]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("DELETE FROM runs", "read-only"),
        ("SELECT stepz FROM runs", "stepz"),
        ("SELECT * FROM system.tables", "can only read"),
        ("SELECT * FROM span_rows", "can only read"),
        ("WITH a AS (WITH span_rows AS (SELECT 1) SELECT 1) SELECT * FROM span_rows", "span_rows"),
        ("SELECT * FROM file('private.csv')", "not allowed"),
        ("SELECT 'a' IN models FROM runs", "parentheses"),
        ("SELECT file('private.csv')", "file"),
        ('SELECT 1 AS "a\\"', "backslash"),
    ],
)
def test_sql_on_clickhouse_reads_only_the_tables(both, sql, cause):
    response = both[1].request("POST", "/api/v1/sql", json={"sql": sql})
    assert (response.status, cause in response.json()["error"]) == (400, True), response.data


def test_long_text_is_kept_until_delete_leaves_no_row_of_it(both, clickhouse):
    collector, name, text = both[1], secrets.token_hex(12), secrets.token_hex(15_000)
    step, tool, root = run_spans(name, 1, **{"session.id": name})
    plain = with_attributes(http_call(unnamed(run_spans("", 1))[0]), session__id=name)
    clickhouse.execute("SYSTEM STOP MERGES")  # or they would hide that the spans moved
    try:
        send(
            collector,
            [with_attributes(tool, gen_ai__tool__call__result=text, tailstop__run__id=None, session__id=None)],
        )
        send(collector, [step, root], [plain])
    finally:
        clickhouse.execute("SYSTEM START MERGES")
    assert collector.get(f"runs/{name}/spans/{tool['spanId']}")["output"] == text

    assert collector.post("delete", session=name) == {"runs": 1, "spans": 4}
    for table in ("span_rows", "run_rows", "trace_runs"):
        rows = clickhouse.execute(
            f"SELECT * FROM {table} SETTINGS apply_deleted_mask = 0 FORMAT JSONEachRow", collector.env["TAILSTOP_STORE"]
        )
        assert [word for word in (name, text, tool["traceId"]) if word in rows] == []
    assert "BACKUP" in collector.request("POST", "/api/v1/backup").json()["error"]


def test_real_runs_give_the_same_tails_and_kills(tmp_path_factory, clickhouse):
    """The largest families take half a minute more, so they are replayed only when ALL_TRAJECTORIES is set."""
    files = sorted(needs.shared("trajectories").glob("*.jsonl.gz"))
    files = [file for file in files if os.environ.get("ALL_TRAJECTORIES") or file.stat().st_size < 100_000]

    def replay(collector):
        sender = [sys.executable, needs.shared("tools") / "score_loops.py", f"--port={collector.port}", *files]
        subprocess.run(sender, check=True, capture_output=True)

    with pair(tmp_path_factory, clickhouse) as collectors, ThreadPoolExecutor() as pool:
        list(pool.map(replay, collectors))
        assert same(collectors, lambda one: one.get("tail"))["runs"] > 100
        same(collectors, lambda one: one.get("tasks"))
        sql = "SELECT id, kill_rule, kill_step, kill_reason FROM runs WHERE status = 'killed' ORDER BY id"
        assert same(collectors, lambda one: one.post("sql", sql=sql))["rows"]
