import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import urllib3

from tailstop_cli.stack import is_healthy
from tests.support import needs
from tests.support.commands import free_ports
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel of the files that the image copies, unpacked away from the checkout."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in " ".join(re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE)).split():
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)
    return site


@pytest.fixture(scope="module")
def service():
    compose = [needs.program("docker-compose"), "config", "--format=json"]
    return json.loads(subprocess.run(compose, cwd=ROOT, check=True, capture_output=True).stdout)["services"]["tailstop"]


def test_the_wheel_holds_every_file_of_the_source_roots(installed):
    for package in ROOT.glob("*/tailstop*/"):
        files = [file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
        assert [file for file in files if not (installed / file.relative_to(package.parent)).exists()] == []


def test_importing_and_starting_load_no_server_library(installed, home):
    script = "import sys, tailstop\ntailstop.init()\nwith tailstop.run('job'): print(tailstop.__file__, *sys.modules)"
    env = os.environ | {"PYTHONPATH": str(installed)}
    where, *modules = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=home, text=True).split()
    assert where.startswith(str(installed))
    assert not {"duckdb", "polars", "pyarrow", "streamlit", "fastapi", "aiohttp", "grpc", "numpy"} & set(modules)


def test_compose_publishes_on_loopback_and_keeps_a_volume(service):
    assert {(port["host_ip"], port["target"]) for port in service["ports"]} == {
        ("127.0.0.1", port) for port in (4317, 4318, 4319, 8501)
    }
    assert [volume["target"] for volume in service["volumes"]] == ["/data"]
    assert "\nUSER tailstop\n" in DOCKERFILE


@pytest.mark.parametrize("tokens", ["exit 1", "exit 0"])
def test_a_container_without_tokens_stops_and_prints_no_secret(service, tmp_path, tokens):
    (tmp_path / "tailstop").write_text(f"#!/bin/sh\n{tokens}\n")
    (tmp_path / "tailstop").chmod(0o755)
    entrypoint = [word.replace("$$", "$") for word in service["entrypoint"]]
    for command in json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1]), [*entrypoint, "true"]:
        env = {"PATH": f"{tmp_path}:/bin", "ONCALL_SECRET": "hunter2"}
        ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert ended.returncode
        assert "hunter2" not in ended.stdout + ended.stderr


def test_the_images_start_command_makes_tokens_and_passes_the_health_check(installed, service, home):
    ports, options = free_ports()
    shell, flag, start = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.MULTILINE)[1])
    start = f"{start.replace('0.0.0.0', '127.0.0.1')} {' '.join(options)}"
    env = {"PATH": f"{Path(sys.executable).parent}:/bin", "PYTHONPATH": str(installed), "TAILSTOP_HOME": str(home)}
    url = f"http://127.0.0.1:{ports['port']}"
    with subprocess.Popen([shell, flag, start], env=env, cwd=home, stdout=subprocess.PIPE, text=True) as container:
        try:
            eventually(lambda: is_healthy(url), seconds=90)
            check = [word.replace("4318", str(ports["port"])) for word in service["healthcheck"]["test"][1:]]
            subprocess.run(check, env=env, check=True)
            printed = subprocess.check_output(["tailstop", "tokens"], env=env, text=True)
            tokens = [line.partition("=")[2] for line in printed.split()]
            asked = [{"Authorization": f"Bearer {token}"} for token in [*tokens, "none"]]
            assert [urllib3.request("GET", f"{url}/api/v1/tail", headers=one).status for one in asked] == [
                200,
                403,
                401,
            ]
        finally:
            container.terminate()
        assert not any(token in container.stdout.read() for token in tokens)
    assert container.returncode == 0
    assert (home / "tokens.env").stat().st_mode & 0o777 == 0o600
