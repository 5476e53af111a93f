"""A real PostgreSQL server in a temporary folder."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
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

    @contextmanager
    def frozen(self):
        """Its connections stay open, and nothing answers."""
        parent = psutil.Process(self.process.pid)
        parent.suspend()
        family = [parent, *parent.children()]
        try:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.suspend()
            yield
        finally:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.resume()

    @contextmanager
    def pooler(self):
        """The port of a PgBouncer in transaction mode, with so few server connections that its clients share them."""
        port, folder = free_port(), Path(self.folder)
        (folder / "users").write_text('"tailstop" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        command = [needs.program("pgbouncer", Path("/usr/sbin")), "pgbouncer.ini"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **self.options) as process:
            try:
                eventually(lambda: _listens(port))
                yield port
            finally:
                process.kill()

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


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def pooler_port(postgres):
    with postgres.pooler() as port:
        yield port


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg")
    with Postgres("fsync=off") as server:
        yield server
