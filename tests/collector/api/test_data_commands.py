"""export, sql, delete and backup, as a user runs them against a collector."""

import csv
import io
import json
import secrets
import sqlite3
import tarfile
from contextlib import closing

import polars
import pytest
from click.testing import CliRunner

from tailstop import frames
from tailstop.errors import TailstopError
from tailstop.ledger import GetRuns, open_ledger
from tailstop_cli.main import main
from tailstop_collector.store import open_store
from tailstop_collector.store.duckdb.details import FILE
from tailstop_collector.store.tables import DetailFrame
from tests.support.agent_spans import STEP_USD, run_spans, send
from tests.support.clickhouse import DUCKDB_ONLY
from tests.support.collector import Collector
from tests.support.span_changes import http_call, unnamed, with_attributes

FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1"]


@pytest.fixture(scope="module")
def collector(tmp_path_factory, new_store):
    with Collector(tmp_path_factory.mktemp("home"), env={"TAILSTOP_STORE": new_store()}) as started:
        send(started, run_spans("short", 2, task="known"), run_spans("long", 3, task="known"))
        send(started, run_spans("looping", 20, loop=True, ended=False))
        yield started


@pytest.fixture
def tailstop(collector, monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", collector.url)

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status else result.stdout

    return run


def test_export_writes_runs_and_steps(tailstop, tmp_path):
    tailstop("export", tmp_path / "runs.parquet", "--task", "known")
    tailstop("export", tmp_path / "steps.parquet", "--task", "known", "--steps")
    tailstop("export", tmp_path / "none.parquet", "--task", "unknown", "--steps")

    runs, steps = polars.read_parquet(tmp_path / "runs.parquet"), polars.read_parquet(tmp_path / "steps.parquet")
    assert sorted(runs.select("id", "steps").rows()) == [("long", 3), ("short", 2)]
    assert (len(steps), steps["cost_usd"].sum()) == (12, pytest.approx(5 * STEP_USD))
    assert polars.read_parquet(tmp_path / "none.parquet").schema == steps.schema
    assert "name one with --format" in tailstop("export", tmp_path / "runs.xlsx", status=2)
    assert "cannot write" in tailstop("export", tmp_path / "missing" / "runs.csv", status=1)


@pytest.mark.parametrize("options", [[], ["--steps"]])
def test_text_in_a_csv_is_never_a_formula(tailstop, collector, options):
    send(collector, *(run_spans(task, 1, task=task, **{"session.id": "sheet"}) for task in FORMULAS))
    rows = list(csv.DictReader(io.StringIO(tailstop("export", "--session", "sheet", *options))))
    assert {row["task"] for row in rows} == {f"'{task}" for task in FORMULAS}
    answer = tailstop("sql", """SELECT ' =A1' AS "=name", -1 AS number, ['a'] AS names""", "--format=csv")
    assert list(csv.reader(io.StringIO(answer))) == [["'=name", "number", "names"], ["' =A1", "-1", '["a"]']]


def test_sql_answers_as_a_table_json_or_a_frame(tailstop):
    question = "SELECT task, sum(steps) AS steps FROM runs WHERE task = 'known' GROUP BY task;"
    assert tailstop("sql", question).split() == ["task", "steps", "known", "5"]
    assert json.loads(tailstop("sql", question, "--json")) == [{"task": "known", "steps": 5}]
    assert frames.query(question).rows() == [("known", 5)]
    for table in ("runs", "spans", "run_models", "run_tools"):
        assert json.loads(tailstop("sql", f"SELECT * FROM {table} LIMIT 1", "--json"))
        assert tailstop("sql", f"SELECT * FROM {table} LIMIT 1", "--format=csv")
    assert "stepz" in tailstop("sql", "SELECT stepz FROM runs", status=1)
    assert "syntax error" in tailstop("sql", "SELEC 1", status=1).lower()


@pytest.mark.parametrize(
    "question",
    [
        "DELETE FROM runs",
        "SELECT 1; DELETE FROM runs",
        "WITH gone AS (DELETE FROM runs RETURNING id) SELECT * FROM gone",
        "SET enable_external_access = true",
        "COPY runs TO '{file}'",
        "ATTACH '{file}.db'",
        "SELECT * FROM '{file}'",
        "SELECT (SELECT content FROM read_text('{file}'))",
        "SELECT * FROM read_csv('{url}/metrics')",
        "SELECT * FROM query('SELECT 1')",
        "SELECT * FROM checkpoint()",
    ],
)
def test_sql_changes_nothing_and_reads_no_file(tailstop, collector, tmp_path, question):
    file = tmp_path / "private.csv"
    file.write_text("word\nhidden\n")
    assert "hidden" not in tailstop("sql", question.format(file=file, url=collector.url), status=1)
    assert (collector.get("runs/short")["steps"], file.read_text()) == (2, "word\nhidden\n")


def test_a_slow_question_is_stopped(home):
    store = open_store(home)
    with (
        pytest.raises(TailstopError, match="stopped after"),
        store.ask("SELECT sum(range) FROM range(1e13::BIGINT)", 0.1) as rows,
    ):
        rows.read_all()
    assert store.count() == 0
    store.close()


@pytest.mark.parametrize(
    "value",
    [
        "repeat('x', 1500000000)",
        "repeat(repeat('x', 9000), 9000)",
        "lpad('x', 100000000, 'x')",
        "range(100000000)",
        "generate_series(DATE '2000-01-01', DATE '2002-01-01', INTERVAL 1 SECOND)",
        "list_resize([1], 100000000)",
        "replace(repeat('x', 9000), 'x', repeat('y', 9000))",
        "printf('%100000000d', 1)",
    ],
)
@DUCKDB_ONLY
def test_sql_makes_no_huge_value_from_a_small_one(tailstop, value):
    assert "at most 10,000" in tailstop("sql", f"SELECT len({value}) FROM runs", status=1)


def test_sql_gives_small_values_and_brings_no_huge_one_into_the_collector(tailstop):
    refusal = tailstop("sql", "SELECT repeat(repeat('x', 9000), 9000) FROM runs LIMIT 2", status=1)
    assert "at most 10,000" in refusal or "ask for shorter values" in refusal
    small = "SELECT repeat('#', steps) AS bar, replace(id, 'o', '00') AS name FROM runs WHERE id = 'long'"
    assert json.loads(tailstop("sql", small, "--json")) == [{"bar": "###", "name": "l00ng"}]


def test_a_question_that_swells_step_by_step_is_stopped(home):
    doubled = "SELECT 'xxxxxxxx' || range AS text FROM range(64)"
    for _ in range(18):
        doubled = f"SELECT text || text || random() AS text FROM ({doubled})"
    with (
        closing(open_store(home)) as store,
        pytest.raises(TailstopError, match=r"(?i)memory"),
        store.ask(f"SELECT max(len(text || text)) FROM (SELECT text || text AS text FROM ({doubled}))", 30) as rows,
    ):
        rows.read_all()


@pytest.mark.parametrize("by", ["id", "--session", "--label"])
def test_delete_leaves_nothing_of_a_run_in_any_file(tailstop, collector, request, by):
    name, text = secrets.token_hex(12), secrets.token_hex(20)
    spans = list(
        run_spans(name, 20, loop=True, ended=False, text=text, **{"session.id": name, "tailstop.label.user": name})
    )
    plain = with_attributes(http_call(unnamed(run_spans("", 1))[0]), session__id=name, tailstop__label__user=name)
    neighbour = list(run_spans(f"beside-{by}", 1))
    send(collector, spans, neighbour, [] if by == "id" else [plain])
    send(collector, spans, run_spans("resent-beside", 1))
    (collector.home / "snapshots").mkdir(exist_ok=True)
    (collector.home / f"snapshots/{name}.json").write_text(json.dumps({"run_id": name}))
    selection = {"id": [name], "--session": [by, name], "--label": [by, f"user={name}"]}[by]

    assert "Would delete 1 run and 40 spans" in tailstop("delete", *selection, "--dry-run")
    assert f"Deleted 1 run and {40 + (by != 'id')} spans" in tailstop("delete", *selection)

    assert collector.get(f"runs/{name}") is None
    assert collector.get(f"runs/beside-{by}/spans/{neighbour[1]['spanId']}")["output"] == "page 0"
    files = [file for file in collector.home.rglob("*") if file.is_file()]
    assert [file for file in files if name.encode() in file.read_bytes()] == []
    if address := collector.env["TAILSTOP_STORE"]:
        for table in ("span_rows", "run_rows", "trace_runs"):
            left = request.getfixturevalue("clickhouse").execute(
                f"SELECT * FROM {table} SETTINGS apply_deleted_mask = 0", address
            )
            assert name not in left and text not in left
    else:
        assert not any(text.encode() in detail for detail in all_details(collector.home / "store"))


def all_details(folder):
    with closing(sqlite3.connect(folder / FILE)) as connection:
        return [
            d for row in connection.execute("SELECT spans, size, data FROM frames") for d in DetailFrame(*row).details()
        ]


def test_delete_by_age_and_its_refusals(tailstop, collector):
    send(collector, run_spans("ancient", 1, age_seconds=40 * 86_400))
    assert "Deleted 1 run and 3 spans" in tailstop("delete", "--older-than", "30d")
    assert "say what to delete" in tailstop("delete", status=2)
    assert "no such run" in tailstop("delete", "ancient", status=1)
    assert "neither a time" in tailstop("delete", "--older-than", "soon", status=1)
    assert collector.request("POST", "/api/v1/delete", json={}).status == 400
    assert collector.get("runs/short")


def test_a_backup_unpacks_into_a_working_home(tailstop, collector, home, tmp_path):
    if collector.env["TAILSTOP_STORE"]:
        assert "ClickHouse's own BACKUP" in tailstop("backup", tmp_path / "backup.tar", status=1)
        return
    tailstop("backup", tmp_path / "backup.tar")
    with tarfile.open(tmp_path / "backup.tar") as archive:
        archive.extractall(home, filter="data")

    store, ledger = open_store(home), open_ledger(collector=True)
    assert store.count() == collector.get("runs")["total"]
    assert store.span("short", store.trajectory("short")[2].span_id).output == "page 0"
    assert ledger.do(GetRuns(["looping"]))["looping"].kill.rule == "loop"
    store.close()
    ledger.close()
