"""Has a real coding CLI work through a session, and keeps its logs, its telemetry, the gateway's spans and the bill.

`python -m tests.coding_clis.sessions NAME PROGRAM FOLDER`, in a network namespace that has only loopback.
The first turn has a command that fails and a subagent. The second resumes the session, or forks it if the CLI can.
"""

import itertools
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.gateway import coding_clis
from tests.support.gateway import Gateway
from tests.support.provider import Provider, Reply

FIRST, SECOND, SUBTASK = coding_clis.PROMPT, "Now try the other way.", "Review the quokka notes."
FAILING, LISTING, PRINTING = "echo quokka is broken; exit 1", "ls", "cat notes.txt"
AGENT_ID = re.compile(rb'agent_id\\":\\"([\w-]+)')


def claude(home, otlp):
    env = {
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_ENDPOINT": otlp,
        "OTEL_LOG_TOOL_DETAILS": "1",
    }
    common = ["--model", "claude-sonnet-4-5", "--allowedTools", "Bash,Agent", "-p"]
    turns = [[*common, FIRST], ["--continue", "--fork-session", *common, SECOND]]
    task = {"description": "Review", "prompt": SUBTASK, "subagent_type": "general-purpose", "run_in_background": False}
    return env, turns, lambda command: ("Bash", {"command": command}), [("Agent", task)], None


def codex(home, otlp):
    config = home / ".codex/config.toml"
    exporter = f'otel.exporter = {{ otlp-http = {{ endpoint = "{otlp}/v1/logs", protocol = "binary" }} }}\n'
    config.write_text(f'sandbox_mode = "danger-full-access"\n{exporter}{config.read_text()}')
    common = ["exec", "--skip-git-repo-check"]
    turns = [[*common, FIRST], [*common, "resume", "--last", SECOND]]
    delegating = [
        ("multi_agent_v1.spawn_agent", {"message": SUBTASK}),
        lambda request: ("multi_agent_v1.wait_agent", {"targets": [AGENT_ID.search(request.body)[1].decode()]}),
    ]
    return {}, turns, lambda command: ("exec_command", {"cmd": command}), delegating, None


def gemini(home, otlp):
    env = {
        "GEMINI_TELEMETRY_ENABLED": "true",
        "GEMINI_TELEMETRY_OTLP_ENDPOINT": otlp,
        "GEMINI_TELEMETRY_OTLP_PROTOCOL": "http",
    }
    common = ["--skip-trust", "--yolo", "--model", "gemini-2.5-flash", "-p"]
    turns = [[*common, FIRST], ["--resume", "latest", *common, SECOND]]
    delegating = [("invoke_agent", {"agent_name": "generalist", "request": SUBTASK, "prompt": SUBTASK})]
    ending = ("complete_task", {"result": {"response": "They are fine."}})
    return env, turns, lambda command: ("run_shell_command", {"command": command}), delegating, ending


def script(shell, delegating, ending, *, cache_writes):
    main = iter([shell(FAILING), *delegating, None, shell(LISTING)])
    subagent = iter([shell(PRINTING), ending])

    def reply(request):
        call = next(main if FIRST.encode() in request.body else subagent, None)
        calls = [call(request) if callable(call) else call] if call else []
        number = request.number
        return Reply(
            text="Looking." if calls else "The quokka is done.",
            tool_calls=calls,
            input_tokens=9000 + 500 * number,
            cache_read_tokens=1000 * number,
            cache_write_tokens=300 * cache_writes,
            output_tokens=90 + number,
            reasoning_tokens=20,
        )

    return reply


def recorder(folder):
    """An OTLP endpoint that keeps each request as a file, named for its signal."""
    folder.mkdir()
    numbers = itertools.count()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            while "Transfer-Encoding" in self.headers and (size := int(self.rfile.readline(), 16)):
                body += self.rfile.read(size + 2)[:-2]
            kind = self.headers["Content-Type"].rpartition("/")[2]
            (folder / f"{next(numbers):03}.{self.path.rpartition('/')[2]}.{kind}").write_bytes(body)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def main(name, program, folder):
    assert socket.if_nameindex() == [(1, "lo")], "this must not be able to reach anything"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    home, work, guard = (Path(folder, part) for part in ("home", "shop", "gateway"))
    for made in (home, work, guard):
        made.mkdir()
    (work / "notes.txt").write_text("A quokka was here.\n")
    with Provider(max_output=128_000) as provider, Gateway(guard, provider.config) as gateway:
        _, env, _ = getattr(coding_clis, name)(gateway.url, home)
        more, turns, *calls = globals()[name](home, recorder(Path(folder, "otlp")))
        provider.script = script(*calls, cache_writes=name == "claude")
        env |= more | {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
        for arguments in turns:
            options = {"env": env, "cwd": work, "stdin": subprocess.DEVNULL, "stdout": sys.stderr}
            subprocess.run([program, *arguments], **options, timeout=120, check=True)
    answers = [request.answer for request in provider.requests if request.answer]
    counts = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    bill = {count: sum(getattr(answer, count) for answer in answers) for count in counts}
    tool_calls = sum(len(answer.tool_calls) for answer in answers)
    print(json.dumps(bill | {"steps": len(answers), "tool_calls": tool_calls, "cost_usd": provider.bill_usd}))


if __name__ == "__main__":
    main(*sys.argv[1:])
