"""What the logs of earlier versions, forks and damage must come to."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tailstop_collector.store.duckdb import store as duckdb_store
from tests.coding_clis import written_logs as logs
from tests.coding_clis.written_logs import at, claude_line, claude_session, claude_step, codex_session, write
from tests.collector.normalize.building import BEGAN_NS, JSON, as_json, chat, guarded, log, new_trace
from tests.collector.normalize.conftest import Receiver
from tests.collector.normalize.test_import import stored
from tests.support.pipeline import Pipeline


def run_import(*paths, status=0):
    result = CliRunner().invoke(main, ["import", *map(str, paths)])
    assert result.exit_code == status, result.output
    return result.output


def steps_by_run(home):
    return {run.id: (run.steps, run.tool_calls) for run in stored(home)}


def test_a_reply_on_several_lines_is_one_step_with_its_last_count_and_its_hour_of_cache(home, tmp_path):
    lines = claude_session("talk", steps=1)
    lines[2]["message"]["usage"]["cache_creation"] = {"ephemeral_1h_input_tokens": 200, "ephemeral_5m_input_tokens": 0}
    assert run_import(write(tmp_path / "talk.jsonl", lines)) == "Imported 1 session log.\n"
    [run] = stored(home)
    assert (run.steps, run.input_tokens, run.cache_read_tokens, run.output_tokens) == (1, 9210, 9000, 80)
    assert run.cost_usd == pytest.approx((10 * 3 + 200 * 6 + 9000 * 0.3 + 80 * 15) / 1e6)
    assert (run.task, run.labels, run.status) == ("claude-code", {"project": "shop"}, "finished")


def test_a_reply_that_was_imported_half_written_is_replaced(home, tmp_path):
    lines = claude_session("talk", steps=1)
    for length in (2, 3, 4):
        run_import(write(tmp_path / "talk.jsonl", lines[:length]))
    [run] = stored(home)
    assert (run.steps, run.tool_calls, run.output_tokens) == (1, 1, 80)


@pytest.mark.parametrize("together", [True, False])
def test_a_fork_that_gives_its_copies_new_times_and_its_own_id_counts_only_its_own_calls(
    home, new_store, monkeypatch, tmp_path, together
):
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    parent = claude_session("parent", steps=3)
    copies = [line | {"sessionId": "fork", "timestamp": at(5000)} for line in parent]
    fork = [{"type": "summary", "summary": "Tests", "leafUuid": "x"}, *copies, *claude_session("fork", 2, 5001)]
    paths = [write(tmp_path / "logs/parent.jsonl", parent), write(tmp_path / "logs/fork.jsonl", fork)]
    for path in [tmp_path / "logs"] if together else paths:
        run_import(path)
    assert steps_by_run(home) == {"parent": (3, 3), "fork": (2, 2)}


def test_subagents_among_their_parents_lines_are_workers_and_the_clis_own_lines_are_no_calls(home, tmp_path):
    def subagent(name):
        task = claude_line("talk", 6, "user", name, {"content": "Look."}, isSidechain=True)
        lines = [task, *(line | {"sessionId": "talk"} for line in claude_step(name, 0, 7, isSidechain=True))]
        return [line | {"parentUuid": above.get("uuid")} for above, line in zip([{}, *lines], lines, strict=False)]

    main_agent = claude_session("talk", steps=1)
    error = {"model": "<synthetic>", "content": [{"type": "text", "text": "API Error"}], "usage": {"input_tokens": 0}}
    lines = [
        *main_agent,
        *(line for pair in zip(subagent("one"), subagent("two"), strict=True) for line in pair),
        claude_line("talk", 10, "assistant", "error", error),
        {"type": "system", "subtype": "compact_boundary", "sessionId": "talk", "timestamp": at(11)},
        claude_line("talk", 11, "user", "summary", {"content": "So far…"}, isCompactSummary=True),
        *main_agent[1:],
        {"type": "from-the-future", "message": 7, "timestamp": None},
    ]
    run_import(write(tmp_path / "talk.jsonl", lines))
    pipeline = Pipeline(home)
    rows = pipeline.rows("SELECT worker, depth, count(*) FROM spans WHERE counted GROUP BY ALL ORDER BY ALL")
    pipeline.close()
    assert rows == [("", 0, 2), ("one", 1, 2), ("two", 1, 2)]


def test_a_loop_in_a_log_is_flagged_and_not_killed(home, tmp_path):
    run_import(write(tmp_path / "talk.jsonl", claude_session("talk", 25, result="Exit code 1\nFAIL", failed=True)))
    [run] = stored(home)
    assert (run.looped, run.kill, run.errors) == (True, None, 25)


def test_a_command_that_is_exempt_by_its_arguments_is_no_loop(home, tmp_path):
    (home / "tailstop.yaml").write_text("loops: {exempt: [{tool: Bash, arguments: {command: 'gh pr checks*'}}]}")
    for session, command in {"exempt": "gh pr checks 7", "other": "make"}.items():
        lines = claude_session(session, 25, command=command, result="Exit code 8\npending", failed=True)
        run_import(write(tmp_path / f"{session}.jsonl", lines))
    assert {run.id: run.looped for run in stored(home)} == {"exempt": False, "other": True}


@pytest.mark.parametrize("count_first", [True, False])
def test_codexs_repeated_counts_and_a_forks_copies_are_no_calls(home, tmp_path, count_first):
    parent = codex_session("parent", 3, count_first=count_first)
    fork = [logs.codex_line(100, "session_meta", id="fork"), *(line | {"timestamp": at(100)} for line in parent)]
    write(tmp_path / "logs/rollout-2.jsonl", fork + logs.codex_step(3, 102, count_first=count_first))
    write(tmp_path / "logs/rollout-1.jsonl", parent)
    run_import(tmp_path / "logs")
    assert steps_by_run(home) == {"parent": (3, 3), "fork": (1, 1)}
    [run] = [run for run in stored(home) if run.id == "parent"]
    assert (run.input_tokens, run.cache_read_tokens, run.output_tokens, run.errors) == (27000, 24000, 240, 3)
    assert (run.models, run.labels) == (["gpt-5"], {"project": "shop"})


@pytest.mark.parametrize("telemetry_first", [True, False])
def test_a_call_of_five_minutes_counts_once_beside_the_event_at_its_end(home, tmp_path, collector, telemetry_first):
    path = write(tmp_path / "talk.jsonl", [*codex_session("talk", 0), logs.codex_count(300, 1)])
    counts = {"input_token_count": 9000, "cached_token_count": 8000, "output_token_count": 80}
    event = log(0, {"event.name": "codex.sse_event", "conversation.id": "talk", "model": "gpt-5", **counts})
    body = as_json([event | {"timeUnixNano": str((logs.BEGAN + 300) * 10**9)}])
    sends = [lambda: collector.send(body, JSON, "logs"), lambda: run_import(path)]
    for send in sends if telemetry_first else sends[::-1]:
        send()
    assert (collector.get("runs/talk")["steps"], collector.get("runs/talk")["spans"]) == (1, 2)


def test_calls_that_the_gateway_saw_long_ago_are_not_counted_again(home, new_store, monkeypatch, tmp_path):
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    monkeypatch.setattr(duckdb_store, "RECENT_SPANS", 1)
    began = logs.BEGAN - BEGAN_NS // 10**9
    receiver = Receiver(home)
    receiver.take(guarded("job", new_trace(), began + 0.3, began + 2.2, (9210, 80)))
    receiver.take(chat(new_trace(), 0, 1))
    receiver.close()
    run_import(write(tmp_path / "talk.jsonl", claude_session("talk", steps=1)))
    assert sorted(run.input_tokens for run in stored(home)) == [100, 9210]


def test_geminis_earlier_document_and_the_lines_that_it_became_count_once(home, tmp_path):
    document, chats = logs.gemini_document("talk"), tmp_path / "tmp" / ("ab" * 32) / "chats"
    document["messages"][1]["type"] = "a name from the future"
    header = {name: value for name, value in document.items() if name != "messages"}
    write(chats / "session-1.jsonl", [header, *document["messages"], {"$set": {"messages": document["messages"]}}])
    (chats / "session-1.json").write_text(json.dumps(document, indent=2, sort_keys=True))
    assert run_import(tmp_path / "tmp") == "Imported 2 session logs.\n"
    [run] = stored(home)
    assert (run.steps, run.tool_calls, run.errors, run.output_tokens) == (1, 1, 1, 80)
    assert run.labels == {"project": "abababababab"}


@pytest.mark.parametrize(
    "saved",
    [
        gzip.compress,
        lambda data: pa.compress(data, "zstd", asbytes=True),
        lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"notes.txt", b"cut \\ud83d and \xff"),
        lambda data: data + b'{"type":"assistant","message":{"id":"ms',
    ],
    ids=["gzip", "zstd", "UTF-16", "byte-order mark", "broken characters", "cut last line"],
)
def test_each_form_of_a_log_is_read_whole(home, tmp_path, saved):
    path = write(tmp_path / "talk.jsonl", claude_session("talk", steps=2))
    path.write_bytes(saved(path.read_bytes()))
    run_import(path)
    assert steps_by_run(home) == {"talk": (2, 2)}


def test_damage_is_named_and_skipped_and_other_files_are_passed_over(home, tmp_path):
    folder, lines = tmp_path / "logs", claude_session("talk", steps=3)
    del lines[4]["timestamp"]
    path = write(folder / "shop/talk.jsonl", lines)
    path.write_text("{oops\n" + path.read_text())
    (folder / "garbage.jsonl").write_bytes(b"\x00\x01 no log\n")
    (folder / "empty.jsonl").touch()
    (folder / "notes.md").write_text("# Notes")
    (folder / "index.json").write_text('{\n  "entries": []\n}')
    write(folder / "history.jsonl", [{"display": "ls", "sessionId": "talk"}])
    output = run_import(folder, status=1)
    assert "talk.jsonl: line 1 is not a JSON object" in output and "garbage.jsonl: it is not" in output
    assert "talk.jsonl: line 6 is not as Claude Code writes it: it lacks 'timestamp'" in output
    assert "2 files could not" in output and steps_by_run(home) == {"talk": (3, 3)}


def test_a_folder_without_logs_says_so(home, tmp_path):
    (tmp_path / "nothing").mkdir()
    assert "holds no session logs" in run_import(tmp_path / "nothing", status=1)


def test_the_package_imports_nothing_heavy():
    code = "import sys; before = set(sys.modules); import tailstop.coding_clis; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    packages = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert packages <= {"tailstop", "msgspec", "typing_extensions"}
