"""Needs `npm install --prefix tests/gateway/npm`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tailstop.gateway.addresses import base_urls
from tests.support import needs
from tests.support.provider import Reply

NPM = Path(__file__).with_name("npm")
PROGRAMS = NPM / "node_modules/.bin"


def output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_openai_package_is_refused_in_one_request(gateway, provider, books, run_id):
    needs.program(PROGRAMS / "codex")  # `openai` installs no program, but comes with this one
    env = os.environ | base_urls(gateway.url, run=run_id, task="short")
    seen = output_of([needs.program("node"), NPM / "agent.js"], env=env)
    assert (seen["answers"], seen["requests"], seen["code"]) == ([Reply().text] * 2, 3, "insufficient_quota")
    assert "two-steps" in seen["message"]
    assert books.run(run_id).spent.nanos == round(provider.bill_usd * 1e9)


def test_the_vercel_ai_sdk_is_refused_in_one_request(gateway, provider, run_id):
    needs.package(NPM / "node_modules/ai")
    env = os.environ | base_urls(gateway.url, run=run_id, task="short")
    seen = output_of([needs.program("node"), NPM / "vercel.js"], env=env)
    assert (seen["requests"], seen["status"]) == (3, 402)
    assert "rule=two-steps" in seen["refusal"]


@pytest.mark.parametrize("name", ["claude", "codex", "codex_socket", "gemini"])
def test_a_coding_cli_stops_at_its_ceiling(tmp_path, name):
    program = needs.program(PROGRAMS / name.partition("_")[0])  # the pinned one, never the user's own
    needs.program("ip")
    isolated = [needs.program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace")
    script = [sys.executable, "-m", "tests.gateway.coding_clis", name, program, tmp_path]
    seen = output_of([*isolated, *script], cwd=Path(__file__).parents[2])
    assert (seen["calls"], seen["refusals"]) == (3, 1), seen
    assert seen["status"] != 0
    assert "three-steps" in seen["output"]
