import gzip
import json

import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tailstop_collector.otlp import files
from tailstop_collector.store import open_store
from tests.collector.normalize.building import as_json, as_protobuf, chat, log, new_trace, request, tool
from tests.support.collector import Collector

CALLS = [chat(new_trace(), n, n + 0.5, resource={"service.name": f"é{n % 2}"}) for n in range(5)]
LOGS = [log(0, {"event.name": "codex.sse_event", "conversation.id": "codex", "input_token_count": "100"})]


def prefixed(*messages):
    return b"".join(len(message).to_bytes(4) + message for message in messages)


def run_import(folder, *contents):
    paths = [folder / f"file-{number}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return CliRunner().invoke(main, ["import", *map(str, paths)])


def stored(home):
    store = open_store(home)
    try:
        return store.runs(limit=1000)
    finally:
        store.close()


LINES = b"\n".join([as_json(CALLS[:2]), b'{"resourceMetrics": []}', b"", as_json(LOGS), as_json(CALLS[2:])])
FORMS = {
    "protobuf": [as_protobuf(CALLS), as_protobuf(LOGS)],
    "length-prefixed": [prefixed(as_protobuf(CALLS[:2]), as_protobuf(LOGS), as_protobuf(CALLS[2:]))],
    "lines": [LINES],
    "gzipped": [gzip.compress(LINES), gzip.compress(as_protobuf(CALLS))],
    "indented": [b"\n" + "\n".join(json.dumps(request(items), indent=2) for items in (CALLS, LOGS)).encode()],
    "from Windows": [LINES.decode().replace("\n", "\r\n").encode("utf-16")],
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_file_is_imported_without_a_collector(home, tmp_path, monkeypatch, form):
    monkeypatch.setattr(files, "PIECE_ITEMS", 3)
    result = run_import(tmp_path, *FORMS[form])
    assert result.exit_code == 0, result.output
    runs = stored(home)
    assert sorted(run.task for run in runs) == ["cli", "é0", "é0", "é0", "é1", "é1"]
    assert sum(run.input_tokens for run in runs) == 600


def test_faults_are_named_and_the_rest_is_imported(home, tmp_path):
    lines = b"\n".join([as_json(CALLS[:1]), b"{oops", as_json([CALLS[1], chat("", 0, 1)]), as_json(CALLS[2:])[:90]])
    result = run_import(tmp_path, lines, b"", as_protobuf(CALLS)[:-9], b'{"data": []}')
    assert result.exit_code == 1 and "Imported 2 spans." in result.output
    for fault in (
        "0: line 2 is not valid JSON",
        "0: line 4 is",
        "0: 1 of 3 rejected",
        "1: it holds no",
        "2: it is not",
    ):
        assert f"file-{fault}" in result.output
    assert "file-3: line 1 is not an OTLP request" in result.output
    assert len(stored(home)) == 2


def test_an_import_through_a_collector_flags_a_loop_but_fires_no_webhook(home, tmp_path, receiver):
    def loop(trace):
        return [made(trace, n + late, n + late + 0.2) for n in range(30) for made, late in ((chat, 0), (tool, 0.5))]

    imported, live = new_trace(), new_trace()
    with Collector(home, receiver.config) as server:
        body = as_protobuf(loop(imported))
        assert run_import(tmp_path, body, body).exit_code == 0
        run = server.get(f"runs/{imported}")
        assert (run["steps"], run["kill"], run["looped"]) == (30, None, True)
        server.send(as_protobuf(loop(live)))
        receiver.wait_for("run.killed")
        assert [event["data"]["run_id"] for event in receiver.events] == [live]
