"""ClickHouse's own engine (chdb) behind as much of its HTTP interface as the real client uses, as a process."""

import itertools
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import urllib3

from tests.support.waiting import eventually, free_port

DUCKDB_ONLY = pytest.mark.parametrize("new_store", ["duckdb"], indirect=True, scope="module")
NOT_SETTINGS = {"database", "query", "query_id", "wait_end_of_query", "client_protocol_version"}
INSERT = re.compile(rb"(INSERT INTO \w+ \([^)]*\)) (FORMAT \w+)\n")


class ClickHouse:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.numbers = itertools.count()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.crash()

    def start(self):
        command = [sys.executable, "-m", __name__, str(self.port), str(self.folder)]
        self.process = subprocess.Popen(command, cwd=Path(__file__).parents[2])
        eventually(self._ready, seconds=60)
        return self

    def crash(self):
        self.process.kill()
        self.process.wait()

    def new_database(self):
        """The address of one that does not exist yet."""
        return f"clickhouse://127.0.0.1:{self.port}/store{next(self.numbers)}"

    def execute(self, sql, address=""):
        database = urlsplit(address).path.strip("/") or "default"
        url = f"http://127.0.0.1:{self.port}/?database={database}"
        response = urllib3.request("POST", url, body=sql, retries=False, timeout=3600)
        assert response.status == 200, response.data
        return response.data.decode(errors="replace")

    def _ready(self):
        assert self.process.poll() is None, "ClickHouse exited"
        try:
            return self.execute("SELECT 1")
        except urllib3.exceptions.HTTPError:
            return False


@pytest.fixture(scope="session")
def clickhouse(tmp_path_factory):
    with ClickHouse(tmp_path_factory.mktemp("clickhouse")) as server:
        yield server


@pytest.fixture(scope="module", params=["duckdb", "clickhouse"])
def new_store(request):
    """Runs a test on both stores. Each call gives a TAILSTOP_STORE for an empty one."""
    return request.getfixturevalue("clickhouse").new_database if request.param == "clickhouse" else lambda: ""


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        options = dict(parse_qsl(urlsplit(self.path).query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, answer = 200, self.run(options.get("query", "").encode() + body, options)
        except RuntimeError as error:
            status, answer = 500, str(error).encode(errors="replace")
        self.send_response(status)
        if status != 200:
            self.send_header("X-ClickHouse-Exception-Code", "".join(re.findall(r"Code: (\d+)", answer.decode())[:1]))
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST

    def run(self, sql, options):
        with closing(self.server.connect()) as session:
            session.query(f'USE "{options.get("database", "default")}"')
            if settings := [f"{name} = '{value}'" for name, value in options.items() if name not in NOT_SETTINGS]:
                session.query(f"SET {', '.join(settings)}")
            if insert := INSERT.match(sql):
                with tempfile.NamedTemporaryFile() as data:
                    data.write(sql[insert.end() :])
                    data.flush()
                    return session.query(f"{insert[1].decode()} FROM INFILE '{data.name}' {insert[2].decode()}").bytes()
            return session.query(sql.decode(), "TabSeparated").bytes()

    def log_message(self, *_):
        pass


def serve(port, folder):
    import chdb

    with closing(chdb.connect(folder)), ThreadingHTTPServer(("127.0.0.1", port), Front) as server:
        server.connect = lambda: chdb.connect(folder)
        server.serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
