"""A machine or a setting that is wrong gets one line that names the cause."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import psutil
import pytest
from click.testing import CliRunner

from tailstop import frames
from tailstop.errors import TailstopError
from tailstop_cli.main import main
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.commands import has_ended, started
from tests.support.waiting import eventually


def ask(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("command", [["tokens"], ["budgets", "use"], ["kill", "job"], ["import", __file__]])
def test_a_home_that_cannot_be_made_is_named(tmp_path, monkeypatch, command):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TAILSTOP_HOME", str(tmp_path / "file" / "home"))
    failed = ask(*command)
    assert failed.exit_code == 1
    assert failed.output.startswith(f"Error: {tmp_path}/file/home") and "Not a directory" in failed.output


def test_tokens_that_a_full_disk_left_empty_are_made_again(home):
    (home / "tokens.env").touch()
    assert len(ask("tokens").output.split()) == 2


def test_a_damaged_ledger_says_what_to_do(home):
    (home / "ledger.sqlite").write_bytes(b"not a database" * 100)
    assert "restore a backup, or move it away" in ask("kill", "job").output


@pytest.mark.parametrize("url", ["127.0.0.1:4318", "http://127.0.0.1:4318/v1/traces"])
def test_a_url_that_is_no_base_address_is_refused(monkeypatch, url):
    monkeypatch.setenv("TAILSTOP_URL", url)
    assert "TAILSTOP_URL must be the collector's base address" in ask("runs").output


def test_a_server_that_is_no_collector_is_named(provider, monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", provider.url)
    assert f"{provider.url} answered 404 Not Found, and not as a Tailstop collector does" in ask("runs").output


def test_a_web_page_is_not_saved_as_an_export(monkeypatch, tmp_path):
    (page := tmp_path / "api/v1/export").parent.mkdir(parents=True)
    page.write_text("<html>Sign in</html>")

    class Pages(SimpleHTTPRequestHandler):
        extensions_map = {"": "text/html"}

    with HTTPServer(("127.0.0.1", 0), partial(Pages, directory=tmp_path)) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("TAILSTOP_URL", f"http://127.0.0.1:{server.server_port}")
        assert "answered 200 OK, and not as a Tailstop collector does" in ask("export", tmp_path / "runs.csv").output
    assert not (tmp_path / "runs.csv").exists()


def test_frames_name_the_extra_that_they_need(monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(TailstopError, match="`server` extra"):
        frames.query("SELECT 1")


def test_an_export_is_written_into_a_pipe_and_through_a_link(home, tmp_path):
    pipe, link, target = (tmp_path / f"{name}.csv" for name in ("pipe", "link", "target"))
    os.mkfifo(pipe)
    link.symlink_to(target)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with Collector(home) as collector:
        send(collector, run_spans("sound", 3))
        assert ask("export", pipe).exit_code == ask("export", link).exit_code == 0
    assert pipe.is_fifo() and link.is_symlink()
    assert b'"sound"' in os.read(reader, 65536) == target.read_bytes()
    os.close(reader)


def test_ctrl_c_ends_a_drill_with_no_verdict(home):
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def workers():
        members = psutil.Process(drill.pid).children(recursive=True)
        return any("hanging" in member.cmdline() for member in members) and members

    with started("drill", stderr=subprocess.PIPE, preexec_fn=hear_ctrl_c) as drill:
        members = eventually(workers, seconds=60)
        drill.send_signal(signal.SIGINT)
        assert drill.communicate() == ("", "\nAborted!\n")
    eventually(lambda: all(has_ended(member.pid) for member in members))


def test_the_health_check_fails_while_the_ledger_is_damaged(home):
    with Collector(home) as collector, closing(sqlite3.connect(home / "ledger.sqlite")) as ledger:
        ledger.execute("ALTER TABLE runs RENAME TO lost")
        eventually(lambda: b"the ledger has failed" in collector.request("GET", "/healthz").data)
        ledger.execute("ALTER TABLE lost RENAME TO runs")
        eventually(lambda: collector.request("GET", "/healthz").status == 200)
