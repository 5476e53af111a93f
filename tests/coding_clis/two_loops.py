"""Prompts a real coding CLI twice in one session, with a model that loops each time, and prints what came of it.

`python -m tests.coding_clis.two_loops NAME PROGRAM FOLDER WAY`, in a network namespace that has only loopback.
WAY is `hook`, where the CLI calls the provider itself, or `gateway`.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.gateway import coding_clis
from tests.support.collector import Collector
from tests.support.gateway import Gateway
from tests.support.provider import Provider, Reply
from tests.support.waiting import eventually

TOKENS = {"TAILSTOP_ADMIN_TOKEN": "admin-0123456789abcdef", "TAILSTOP_AGENT_TOKEN": "agent-0123456789abcdef"}
COMMAND = "echo >> ran; echo the quokka is broken; exit 1"
MOST_CALLS = 12  # in a turn
CLAUDE = ["--model", "claude-sonnet-4-5", "--allowedTools", "Bash", "--output-format", "stream-json", "--verbose"]
CODEX = ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "--dangerously-bypass-hook-trust"]
GEMINI = ["--skip-trust", "--yolo", "--model", "gemini-2.5-flash"]
CLIS = {  # the arguments of the first turn and the second, and the tool call
    "claude": ([*CLAUDE, "-p"], [*CLAUDE, "--continue", "-p"], ("Bash", {"command": COMMAND})),
    "codex": (CODEX, [*CODEX, "resume", "--last"], ("exec_command", {"cmd": COMMAND})),
    "gemini": ([*GEMINI, "-p"], [*GEMINI, "--resume", "latest", "-p"], ("run_shell_command", {"command": COMMAND})),
}


def settings(name, url, home, *, direct):
    _, env, _ = getattr(coding_clis, name)(url, home)
    if name == "gemini":
        own = coding_clis.GEMINI_SETTINGS | {"model": {"disableLoopDetection": True}}
        (home / ".gemini/settings.json").write_text(json.dumps(own))
    if direct:
        env = {key: url if value.startswith(url) else value for key, value in env.items()}
        for config in home.glob(".codex/config.toml"):
            config.write_text(config.read_text().replace("/t/task=coding/openai", ""))
    return env | {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}


def connect(name, env, collector):
    token = TOKENS["TAILSTOP_AGENT_TOKEN"]
    command = [sys.executable, "-m", "tailstop_cli", "connect", name, "--write"]
    subprocess.run(command, env=env | {"TAILSTOP_URL": collector.url, "TAILSTOP_TOKEN": token}, stdout=2, check=True)
    if name == "gemini":
        env["OTEL_EXPORTER_OTLP_HEADERS"] = f"Authorization=Bearer {token}"


def take_turn(command, env, work, provider, call):
    before = provider.calls
    provider.script = lambda _: Reply(text="", tool_calls=[call]) if provider.calls - before < MOST_CALLS else Reply()
    (work / "ran").write_text("")
    options = {"env": env, "cwd": work, "stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command, **options, timeout=120, check=False)
    requests = provider.requests[before:]
    return {
        "ran": len((work / "ran").read_text()),
        "calls": len(requests),
        "nudged": any(b"Change your approach" in request.body for request in requests),
        # The last tool result that Codex gave the model.
        "told": json.dumps(json.loads(requests[-1].body).get("input", [])[-1:]),
        "output": done.stdout + done.stderr,
    }


def main(name, program, folder, way):
    assert socket.if_nameindex() == [(1, "lo")], "this must not be able to reach anything"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home, work, own = (Path(folder, part) for part in ("home", "shop", "tailstop"))
    for made in (home, work, own):
        made.mkdir()
    first, second, call = CLIS[name]
    with Provider(max_output=128_000) as provider, ExitStack() as stack:
        config = provider.config + "dashboard_url: http://dashboard.test\n"
        if way == "hook":
            collector = stack.enter_context(Collector(own, config, env=TOKENS))
            collector.http.headers = {"Authorization": f"Bearer {TOKENS['TAILSTOP_ADMIN_TOKEN']}"}
            connect(name, env := settings(name, provider.url, home, direct=True), collector)
        else:
            env = settings(name, stack.enter_context(Gateway(own, config)).url, home, direct=False)
        prompts = [*first, "Make the tests pass."], [*second, "Now try the other way."]
        seen = {"turns": [take_turn([program, *prompt], env, work, provider, call) for prompt in prompts]}
        if way == "hook":
            eventually(lambda: sum(run["steps"] for run in collector.get("runs")["runs"]) >= provider.calls)
            seen |= {"runs": collector.get("runs")["runs"], "bill_usd": provider.bill_usd}
    print(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
