import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import needs


def services(*options):
    command = [needs.program("docker-compose"), *options, "config", "--format=json"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    return json.loads(printed.replace("$$", "$"))["services"]


def run(command, folder, home):
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}/bin", "TAILSTOP_HOME": str(home)}
    return subprocess.check_output(command, cwd=folder, env=env, text=True)


def settings(service, folder, home):
    lines = run([*service["entrypoint"], "env"], folder, home).splitlines()
    return dict(line.split("=", 1) for line in lines if line.startswith("TAILSTOP_") and "_HOME" not in line)


def test_one_machine_is_the_default(home):
    [service] = services().values()
    assert settings(service, home, home).keys() == {"TAILSTOP_AGENT_TOKEN", "TAILSTOP_ADMIN_TOKEN"}


def test_a_fleet_s_collectors_share_tokens_and_passwords_that_are_made_once(home):
    fleet = services("--profile=fleet")
    run(fleet["fleet-setup"]["command"], home, home)
    first = settings(fleet["tailstop"], home, home)
    run(fleet["fleet-setup"]["command"], home, home)
    assert settings(fleet["tailstop-2"], home, home / "second") == first

    for variable, name in ("TAILSTOP_LEDGER", "postgres"), ("TAILSTOP_STORE", "clickhouse"):
        address, file = urlsplit(first[variable]), home / f"{name}.password"
        assert (address.hostname, address.password) == (name, file.read_text().strip())
        assert (len(address.password), file.stat().st_mode & 0o777) == (48, 0o600)
        assert file.name in json.dumps(fleet[name]) and "ports" not in fleet[name]
    assert {port["host_ip"] for port in fleet["tailstop-2"]["ports"]} == {"127.0.0.1"}
