"""Runs a coding CLI through a gateway against a model that never finishes, and prints what came of it as JSON.

`python -m tests.gateway.coding_clis NAME PROGRAM FOLDER`, in a network namespace that has only loopback.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tailstop.ledger import Figures
from tests.support.gateway import Books, Gateway
from tests.support.provider import Provider, Reply
from tests.support.socket_provider import SocketProvider

PROMPT = "Make the tests pass."
CODEX_CONFIG = """
model = "gpt-4.1"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
"""
CODEX_OVER_HTTP = """
model_provider = "tailstop"

[model_providers.tailstop]
name = "Tailstop"
base_url = "{url}/t/task=coding/openai/v1"
env_key = "OPENAI_API_KEY"
"""
CODEX_BUILT_IN = 'openai_base_url = "{url}/t/task=coding/openai/v1"'
GEMINI_SETTINGS = {
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "security": {"auth": {"selectedType": "gemini-api-key"}},
}


def claude(url, home):
    env = {
        "ANTHROPIC_BASE_URL": f"{url}/t/task=coding/anthropic",
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return ["--model", "claude-sonnet-4-5", "-p", PROMPT], env, ("Read", {"file_path": f"{home}/work/notes.txt"})


def codex(url, home, provider=CODEX_OVER_HTTP):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_CONFIG + provider.format(url=url))
    arguments = ["exec", "--skip-git-repo-check", PROMPT]
    return arguments, {"OPENAI_API_KEY": "dummy", "CODEX_API_KEY": "dummy"}, ("exec_command", {"cmd": "cat notes.txt"})


def codex_socket(url, home):
    return codex(url, home, CODEX_BUILT_IN)


def gemini(url, home):
    (home / ".gemini").mkdir()
    (home / ".gemini/settings.json").write_text(json.dumps(GEMINI_SETTINGS))
    env = {"GOOGLE_GEMINI_BASE_URL": f"{url}/t/task=coding/gemini", "GEMINI_API_KEY": "dummy"}
    arguments = ["--skip-trust", "--model", "gemini-2.5-flash", "-p", PROMPT]
    return arguments, env, ("read_file", {"file_path": "notes.txt"})


CLIS = {cli.__name__: cli for cli in (claude, codex, codex_socket, gemini)}


def main(name, program, folder):
    assert socket.if_nameindex() == [(1, "lo")], "this must not be able to reach anything"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home, work = Path(folder), Path(folder, "work")
    work.mkdir()
    (work / "notes.txt").write_text("Nothing to see.\n")
    budget = "budgets:\n  - {name: three-steps, task: coding, max_steps: 3}\n"
    fake = SocketProvider() if name == "codex_socket" else Provider(max_output=128_000)
    with fake as provider, Gateway(home, provider.config + budget) as gateway:
        arguments, env, tool_call = CLIS[name](gateway.url, home)
        provider.script = Reply(text="", tool_calls=[tool_call])
        done = subprocess.run(
            [program, *arguments],
            env={"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(work), **env},
            cwd=work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
    with Books(home) as books:
        counts = {"calls": provider.calls, "refusals": books.ledger.do(Figures()).refusals}
    print(json.dumps({"status": done.returncode, "output": done.stdout + done.stderr, **counts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
