import json
import socket

import psutil
import urllib3

from tailstop.client import Client
from tailstop_cli.stack import is_healthy
from tests.support.collector import Collector
from tests.support.commands import free_ports, has_ended, started, tailstop
from tests.support.waiting import eventually


def test_up_restarts_a_part_that_dies_and_takes_all_with_it_when_killed(home):
    ports, options = free_ports()
    url = f"http://127.0.0.1:{ports['port']}"
    with started("up", "--no-dashboard", *options) as up:
        eventually(lambda: is_healthy(url), seconds=90)
        assert is_healthy(f"http://127.0.0.1:{ports['gateway-port']}")

        second = tailstop("up", *free_ports()[1])
        owner = json.loads((home / "collector.json").read_text())["pid"]
        assert second.returncode == 1
        assert f"{url} (process {owner})" in second.stderr

        psutil.Process(owner).kill()
        eventually(lambda: has_ended(owner) and is_healthy(url), seconds=90)
        parts = psutil.Process(up.pid).children()
    assert len(parts) == 2
    eventually(lambda: all(has_ended(part.pid) for part in parts))


def test_up_names_a_port_in_use_and_a_bad_file(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = tailstop("up", *free_ports()[1], f"--gateway-port={taken.getsockname()[1]}")
    assert refused.returncode == 1
    assert "already in use); choose another --gateway-port" in refused.stderr
    (home / "tailstop.yaml").write_text("rules:\n  - {name: a, when: steps >, then: kill}")
    assert 'tailstop.yaml:2: rule "a"' in tailstop("up", *free_ports()[1]).stderr


def test_the_demo_kills_each_runaway_spares_the_rest_and_leaves_nothing(home, tmp_path):
    ports, options = free_ports()
    client = Client(f"http://127.0.0.1:{ports['port']}")
    with started("demo", *options, env={"TMPDIR": str(tmp_path)}) as demo:
        eventually(lambda: is_healthy(client.url), seconds=90)
        assert urllib3.request("GET", f"http://127.0.0.1:{ports['dashboard-port']}/").status == 200

        def first_runs():
            runs = client.get("runs", since="20m", order="started_at", limit=11)["runs"]
            return len(runs) == 11 and all(run["status"] != "running" for run in runs) and runs

        runs = eventually(first_runs, seconds=90)
        rules = sorted(run["kill"]["rule"] for run in runs if run["kill"])
        assert rules == ["fan-out", "loop", "loop", "loop", "per-job"]
        assert [run["outcome"] for run in runs if not run["kill"]] == ["success"] * 6
        assert eventually(lambda: client.get("tail", until="20m")["runs"]) == 400
        demo.terminate()
        assert demo.wait(60) == 0
        assert "Killed refund-1 (loop)" in demo.stdout.read()
    assert list(home.iterdir()) == []
    assert list(tmp_path.glob("tailstop-demo-*")) == []


def test_spans_wait_for_their_own_collector_when_another_has_taken_its_port(home, tmp_path):
    with Collector(home) as crashed:
        pass
    (tmp_path / "other").mkdir()
    other = Collector(tmp_path / "other")
    other.port, other.url = crashed.port, crashed.url
    with other:
        assert tailstop("run", "--id=job", "--max-usd=1", "--", "true").returncode == 0
        assert other.get("runs/job") is None
    with crashed:
        eventually(lambda: crashed.get("runs/job"))
