"""ClickHouse's own HTTP server, with users and grants, as a process. It comes out of the `chdb-core` wheel."""

import itertools
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest
import urllib3

from tests.support.waiting import eventually, free_port

DUCKDB_ONLY = pytest.mark.parametrize("new_store", ["duckdb"], indirect=True, scope="module")
PASSWORD = "p@ss/word"
# `tailstop` has the grants that docs/fleet.md asks for, on the databases store0, store1 and so on.
GRANTS = {
    "tailstop": ["GRANT ALL ON store*.*", "GRANT TABLE ENGINE ON ReplacingMergeTree"],
    "without_engine": ["GRANT ALL ON store*.*"],
}
ACCOUNT = "<networks><ip>127.0.0.1</ip></networks><profile>default</profile><quota>default</quota>"
# The low-level `query` is clickhouse-local, which can listen and reads ./config.xml. Its SELECT keeps it up.
SERVER = """
import os, sys, threading
from chdb import _chdb
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
sql = "SYSTEM START LISTEN HTTP; SELECT sleepEachRow(1) FROM system.numbers SETTINGS max_block_size = 1 FORMAT Null"
sys.exit(_chdb.query(sql, "TabSeparated", path="data").error_message())
"""


class ClickHouse:
    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.numbers = itertools.count()
        users = "".join(
            f"<{name}><password>{PASSWORD}</password>{ACCOUNT}"
            f"<grants>{''.join(f'<query>{grant}</query>' for grant in grants)}</grants></{name}>"
            for name, grants in GRANTS.items()
        )
        (self.folder / "users.xml").write_text(
            "<clickhouse><profiles><default/></profiles><quotas><default/></quotas>"
            f"<users><default><password/>{ACCOUNT}</default>{users}</users></clickhouse>"
        )
        (self.folder / "config.xml").write_text(
            f"<clickhouse><listen_host>127.0.0.1</listen_host><http_port>{self.port}</http_port>"
            f"<users_config>{self.folder}/users.xml</users_config></clickhouse>"
        )

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.crash()

    def start(self):
        self.process = subprocess.Popen([sys.executable, "-c", SERVER], cwd=self.folder, stdin=subprocess.PIPE)
        eventually(self._ready, seconds=60)
        return self

    def crash(self):
        self.process.kill()
        self.process.communicate()

    def new_database(self, user="tailstop"):
        """The address of one that does not exist yet."""
        return f"clickhouse://{user}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/store{next(self.numbers)}"

    def execute(self, sql, address=""):
        """As the server's administrator."""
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
