"""A real PostgreSQL server in a temporary folder."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.waiting import eventually, free_port


class Postgres:
    def __init__(self, *settings):
        self.programs = Path(needs.program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin")))).parent
        self.settings, self.port = settings, free_port()
        self.numbers = itertools.count()

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="tailstop-postgres-")
        self.options = {"cwd": self.folder, "stdout": subprocess.DEVNULL, "env": {**os.environ, "LC_ALL": "C"}}
        if os.geteuid() == 0:  # it refuses to run as root
            self.options["user"] = "nobody"
            shutil.chown(self.folder, "nobody")
        command = [self.programs / "initdb", "--no-sync", "-E", "UTF8", "-A", "trust", "-U", "tailstop", "data"]
        subprocess.run(command, check=True, **self.options)
        return self.start()

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", f"port={self.port}", *self.settings]
        command = [self.programs / "postgres", "-D", "data", *(f"--{setting}" for setting in settings)]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self.options)
        eventually(self._ready, seconds=60)
        return self

    def crash(self):
        """Stops with no checkpoint, so that the next start has to recover."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, database="postgres"):
        return f"postgresql://tailstop@127.0.0.1:{self.port}/{database}"

    def execute(self, sql, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        """The address of an empty one."""
        name = f"ledger{next(self.numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def _ready(self):
        import psycopg

        assert self.process.poll() is None, "PostgreSQL exited"
        try:
            return self.execute("SELECT 1")
        except psycopg.OperationalError:
            return False


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    with Postgres("fsync=off") as server:
        yield server
