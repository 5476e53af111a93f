"""The real CLIs work through a session against the fake provider. Each record of it must give the provider's bill."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tailstop.core.events import Step, ToolCall
from tailstop.core.turns import Turns
from tailstop.export import otlp
from tailstop_cli.main import main
from tailstop_collector.otlp.decoding import decode
from tests.collector.normalize.conftest import Receiver
from tests.gateway.test_npm_clients import PROGRAMS
from tests.support import needs

LOGS = {"claude": ".claude/projects", "codex": ".codex/sessions", "gemini": ".gemini/tmp"}


class Session:
    def __init__(self, name, folder):
        program = needs.program(PROGRAMS / name)  # the pinned one, never the user's own
        needs.program("ip")
        isolated = [needs.program("unshare"), "--map-root-user", "--net"]
        if subprocess.run([*isolated, "true"]).returncode:
            pytest.skip("needs a network namespace")
        script = [sys.executable, "-m", "tests.coding_clis.sessions", name, program, folder]
        done = subprocess.run([*isolated, *script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.name, self.folder, self.bill = name, folder, json.loads(done.stdout)
        self.logs = folder / "home" / LOGS[name]

    def send(self, source, receiver):
        if source == "logs":
            receiver.close()
            result = CliRunner().invoke(main, ["import", str(self.logs)])
            receiver.open()
            assert result.exit_code == 0, result.output
        elif source == "gateway":
            for segment in sorted(path for path in (self.folder / "gateway/spool").rglob("*") if path.is_file()):
                receiver.ingest.submit(decode(otlp.encode(segment.read_bytes()))).result()
        else:
            for file in sorted((self.folder / "otlp").iterdir()):
                _, signal, encoding = file.name.split(".")
                if signal != "metrics":
                    receiver.ingest.submit(decode(file.read_bytes(), f"application/{encoding}", signal)).result()


@pytest.fixture(scope="module", params=LOGS)
def session(request, tmp_path_factory):
    return Session(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def receiver(home):
    opened = Receiver(home)
    yield opened
    opened.close()


def totals(runs, names):
    return {name: sum(getattr(run, name) for run in runs) for name in names}


def events_of(receiver):
    ids = [run.id for run in receiver.runs()]
    return receiver.writer.edit(lambda change: [event for run in change.stored(ids) for event in run.assembly.events])


@pytest.mark.parametrize("source", ["telemetry", "logs"])
def test_a_session_has_its_bill_its_turns_its_subagent_and_its_failure(session, receiver, source):
    session.send(source, receiver)
    runs, events = receiver.runs(), events_of(receiver)
    assert totals(runs, session.bill) == pytest.approx(session.bill)
    assert len(runs) == (2 if session.name == "claude" else 1), "a fork is a session of its own"
    assert not any(run.cost_estimated or run.looped for run in runs)
    assert [event.depth for event in events if isinstance(event, Step)].count(1) == 2
    calls = [event for event in events if isinstance(event, ToolCall)]
    assert [call.failed for call in calls] == [True] + [False] * (len(calls) - 1)
    assert all(call.arguments for call in calls)
    turns = Turns()
    assert sum(turns.begins(event) for event in events) == 1
    if source == "logs":
        assert all(call.result for call in calls)
        assert all(run.labels == {"project": "shop"} for run in runs)
    elif session.name == "gemini":
        assert "release" not in runs[0].labels


@pytest.mark.parametrize(
    "sources",
    [
        "logs logs",
        "logs telemetry",
        "telemetry logs",
        "logs gateway",
        "gateway telemetry",
        "gateway telemetry logs logs",
    ],
)
def test_a_session_counts_once_however_many_ways_it_came(session, receiver, sources):
    for source in sources.split():
        session.send(source, receiver)
    bill = dict(session.bill)
    if "gateway" in sources:  # it sees a tool call only if the result goes back to the model
        del bill["tool_calls"]
    assert totals(receiver.runs(), bill) == pytest.approx(bill)


@pytest.mark.parametrize("options", [[], ["--content"]])
def test_text_is_stored_only_when_asked_for(session, home, options):
    assert CliRunner().invoke(main, ["import", *options, str(session.logs)]).exit_code == 0
    receiver = Receiver(home)
    try:
        spans = [receiver.store.span(*ids) for ids in receiver.rows("SELECT run_id, span_id FROM spans")]
        assert totals(receiver.runs(), session.bill) == pytest.approx(session.bill)
    finally:
        receiver.close()
    for text in ("Make the tests pass", "quokka is broken", "quokka is done", "cat notes.txt"):
        assert (text in repr(spans)) == bool(options)
    assert str(session.folder) not in repr(spans)


def test_logs_that_are_imported_while_they_grow_add_up_to_the_bill(session, receiver, tmp_path):
    files = {path.relative_to(session.logs): path.read_bytes() for path in session.logs.rglob("*.jsonl")}
    receiver.close()
    for share in (0.3, 0.6, 0.8, 0.9, 1):
        for name, data in files.items():
            (tmp_path / "logs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "logs" / name).write_bytes(data[: int(share * len(data))])
        result = CliRunner().invoke(main, ["import", str(tmp_path / "logs")])
    receiver.open()
    assert result.exit_code == 0, result.output
    assert totals(receiver.runs(), session.bill) == pytest.approx(session.bill)
