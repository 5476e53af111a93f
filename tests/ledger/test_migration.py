"""The frozen format-1 ledgers are opened by a process that is killed at the migration's last statement."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import psycopg
import pytest

from tailstop.ledger import GetRuns, open_ledger
from tailstop.ledger.database import FORMAT
from tests.collector.store.test_released_formats import unpack

KILLED_HALFWAY = """
import os, signal
from tailstop.ledger import database, open_ledger, postgres, sqlite

class Fatal(list):
    def __iter__(self):
        yield from self[:]
        for session in sessions:
            session.rows("SELECT 1")  # sends what was put off
        os.kill(os.getpid(), signal.SIGKILL)

sessions, prepare = [], postgres._prepare
postgres._prepare = lambda session, place: (sessions.append(session), prepare(session, place))
sqlite.migration = postgres.migration = lambda *given: Fatal(database.migration(*given))
open_ledger()
"""


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_migration_that_is_killed_halfway_changes_nothing_and_is_done_again(kind, home, request, monkeypatch):
    unpack("home-format-1.tar.xz" if kind == "sqlite" else "fleet-format-1.tar.xz", home)
    if kind == "postgres":
        server = request.getfixturevalue("postgres")
        monkeypatch.setenv("TAILSTOP_LEDGER", url := server.new_database())
        server.execute((home / "postgres.sql").read_text(), urlsplit(url).path.strip("/"))

    def stored():
        database = sqlite3.connect(home / "ledger.sqlite") if kind == "sqlite" else psycopg.connect(url)
        schema = "main" if kind == "sqlite" else "tailstop"
        with closing(database):
            [(found,)] = database.execute(f"SELECT format FROM {schema}.published")
            tables = ("runs", "accounts", "memory", "alerts", "outbox", "journal", "counters")
            return found, [database.execute(f"SELECT * FROM {schema}.{name} ORDER BY 1").fetchall() for name in tables]

    _, rows = stored()
    assert subprocess.run([sys.executable, "-c", KILLED_HALFWAY], check=False).returncode == -signal.SIGKILL
    assert stored() == (1, rows)
    with closing(open_ledger()) as ledger:
        assert stored() == (FORMAT, rows)
        assert ledger.do(GetRuns(["guarded"]))["guarded"].kill.reason.startswith("enough")
