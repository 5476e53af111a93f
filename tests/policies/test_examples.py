import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tests.sdk.harness import ROOT
from tests.support.provider import Reply
from tests.support.waiting import eventually

REFUND = {"order": "A-1001", "usd": 25}


def clerk(request):
    """It tries the refund too early, and asks for it twice."""
    results = [message["content"] for message in request.messages if message["role"] == "tool"]
    calls = [("refund", REFUND), ("lookup_account", {"customer": 42}), ("refund", REFUND), ("refund", REFUND)]
    return Reply("", tool_calls=[calls[len(results)]]) if len(results) < len(calls) else Reply(" | ".join(results))


@pytest.mark.parametrize("example", ["plain_loop", "graph"])
def test_killed_at_every_point_a_refund_is_applied_once_and_only_if_approved(example, provider, tmp_path):
    provider.script = clerk
    command = [sys.executable, ROOT / "tests/policies/crashes.py", example]
    done = subprocess.run(command, env=os.environ | provider.environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    trials = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(trials) > 25
    for trial in trials:
        assert [payment["usd"] for payment in trial["payments"]] == [25], trial
        assert trial["asked"][0] == {"cause": "approval", "arguments": json.dumps(REFUND), "paid": 0}, trial
        assert [asked["cause"] for asked in trial["asked"]] in (["approval"], ["approval", "unfinished"]), trial
        assert "cannot be used in the state triage" in trial["answer"]
        assert trial["steps"] in (5, 6), trial  # one budget across both processes, and at most one step done again
    paid_when_in_doubt = {trial["asked"][-1]["paid"] for trial in trials if len(trial["asked"]) == 2}
    assert paid_when_in_doubt == {0, 1}


def test_the_example_runs_as_its_heading_says(provider, home, tmp_path):
    provider.script = clerk
    command = [sys.executable, ROOT / "examples/support_agent/plain_loop.py", "ticket-1"]
    environment = os.environ | provider.environment
    with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as agent:
        try:
            eventually(lambda: json.dumps(REFUND) in CliRunner().invoke(main, ["approvals"]).output, seconds=60)
            assert CliRunner().invoke(main, ["approve", "ticket-1"]).output.startswith("Approved apr_")
            assert agent.communicate(timeout=60)[0].count("refunded_usd") == 2
        finally:
            agent.kill()
    assert len((tmp_path / "refunds.jsonl").read_text().splitlines()) == 1
