import os
import subprocess
import sys

import pytest

from tests.support.collector import Collector
from tests.support.provider import Reply
from tests.support.waiting import eventually

CONFIG = """
capture_content: true
prices: [{model: team-chat, same_as: gpt-4.1}]
policies: [{task: job, routing: {model: team-chat}}]
"""
AGENT = """
import httpx2, os, tailstop
with tailstop.run("job", id="one"):
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": "a question"}]}
    httpx2.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=request)
"""


@pytest.mark.parametrize("remote", [False, True])
def test_a_guard_with_another_file_takes_the_collectors_prices_and_policies(home, provider, tmp_path, remote):
    provider.script = Reply(input_tokens=1000, output_tokens=100)
    (tmp_path / "tailstop.yaml").write_text("prices: [{model: team-chat, same_as: gpt-4.1-nano}]")
    with Collector(home, CONFIG) as collector:
        elsewhere = {"TAILSTOP_URL": collector.url, "TAILSTOP_HOME": str(tmp_path / "other")} if remote else {}
        env = os.environ | provider.environment | elsewhere
        subprocess.run([sys.executable, "-c", AGENT], env=env, cwd=tmp_path, check=True)
        eventually(lambda: (collector.get("runs/one") or {}).get("status") == "finished")
        (step,) = [entry for entry in collector.get("runs/one/steps")["steps"] if entry["kind"] == "step"]
        assert (step["model"], step["cost_usd"], step["cost_estimated"]) == ("team-chat", 0.0028, False)
        assert "a question" in collector.get(f"runs/one/spans/{step['span_id']}")["input"]
