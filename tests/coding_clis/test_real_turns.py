"""A loop in a real CLI ends its turn. The next prompt goes on, and its loop is stopped too."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.coding_clis.two_loops import CLIS, MOST_CALLS
from tests.gateway.test_npm_clients import PROGRAMS
from tests.support import needs


def two_loops(name, folder, way):
    program = needs.program(PROGRAMS / name)  # the pinned one, never the user's own
    script = [sys.executable, "-m", "tests.coding_clis.two_loops", name, program, folder, way]
    done = subprocess.run([*needs.no_network(), *script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    for turn in seen["turns"]:
        assert 3 < turn["ran"] < MOST_CALLS - 1, turn
        assert turn["nudged"]
        shown = turn["told" if (name, way) == ("codex", "hook") else "output"]  # there the model must pass it on
        assert "Send another prompt to go on" in shown
        assert "http://dashboard.test/run?id=" in shown
    return seen


@pytest.mark.parametrize("name", CLIS)
def test_by_the_hook_with_an_agents_token_and_no_proxy(tmp_path, name):
    seen = two_loops(name, tmp_path, "hook")
    (run,) = seen["runs"]
    assert (run["status"], run["kill"]["rule"], run["kill"]["enforced"]) == ("killed", "loop", True)
    assert run["cost_usd"] == pytest.approx(seen["bill_usd"])
    if name != "codex":
        assert [turn["calls"] <= turn["ran"] + 1 for turn in seen["turns"]] == [True, True]


@pytest.mark.parametrize("name", CLIS)
def test_through_the_gateway(tmp_path, name):
    two_loops(name, tmp_path, "gateway")
