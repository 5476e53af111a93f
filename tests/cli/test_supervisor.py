import os
import pty
import signal
import sys
import termios

import pytest

from tailstop.ledger import GetRuns, open_ledger
from tailstop.sdk.children import is_our_python
from tests.support import needs
from tests.support.collector import Collector
from tests.support.commands import TAILSTOP, has_ended, started, tailstop
from tests.support.provider import Reply, looping
from tests.support.waiting import eventually

STUBBORN = """
import openai
client, messages = openai.OpenAI(), [{"role": "user", "content": "Refund order 7"}]
while True:
    try:
        message = client.chat.completions.create(model="gpt-4.1", messages=messages).choices[0].message
        messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "not found"}]
    except BaseException:
        pass
"""
CURL_FOR_EVER = """
while true; do
  curl -s --noproxy '*' -o /dev/null "$OPENAI_BASE_URL/chat/completions" -H 'content-type: application/json' \\
    -d '{"model": "gpt-4.1", "messages": [{"role": "user", "content": "hello"}]}'
done
"""
# One child stays, one leaves the session and ignores SIGTERM, and one has no environment to be known by.
FAMILY = """
sleep 100 & echo $!
( trap '' TERM; setsid sleep 100 & echo $! )
env -i sleep 100 & echo $!
echo $$
"""


def test_an_unmodified_script_that_loops_and_swallows_everything_is_ended(home, provider, receiver):
    provider.script = looping("lookup", {"order": 7})
    with Collector(home, receiver.config) as collector:
        ended = tailstop(
            "run", "--id=job", "--max-usd=5", "--", sys.executable, "-c", STUBBORN, env=provider.environment
        )
        assert ended.returncode == 3
        assert 3 < provider.calls <= 15
        killed = receiver.wait_for("run.killed")
        assert (killed["run_id"], killed["rule"], killed["enforced"]) == ("job", "loop", True)
        run = collector.get("runs/job")
        assert (run["status"], run["steps"]) == ("killed", provider.calls)
        assert run["cost_usd"] == pytest.approx(provider.bill_usd)
    first, last = ended.stderr.splitlines()
    assert "max_usd 5" in first
    assert f"{provider.calls} steps" in last
    assert "killed by loop" in last


@pytest.mark.parametrize("started_by_python", [False, True])
def test_another_program_is_held_to_its_ceiling_by_a_gateway(home, provider, started_by_python):
    needs.program("curl")
    program = ["sh", "-c", CURL_FOR_EVER]
    if started_by_python:
        program = [sys.executable, "-c", f"import subprocess; subprocess.run({program!r})"]
    ended = tailstop("run", "--id=job", "--max-steps=3", "--", *program, env=provider.environment)
    assert (ended.returncode, provider.calls) == (3, 3), ended.stderr
    assert tailstop("run", "--id=job", "--max-steps=30", "--", *program, env=provider.environment).returncode == 3
    assert provider.calls == 3


def test_a_program_whose_calls_were_not_seen_is_pointed_out(home):
    assert "no model call passed the guard" in tailstop("run", "--max-usd=1", "--", sys.executable, "-c", "").stderr


def test_it_needs_a_ceiling_from_a_flag_or_a_budget(home):
    refused = tailstop("run", "--", "true")
    assert refused.returncode == 1
    assert "--max-usd" in refused.stderr
    (home / "tailstop.yaml").write_text("budgets: [{name: jobs, task: 'job-*', max_usd: 2}]")
    ran = tailstop("run", "--task=job-1", "--", "sh", "-c", "cat; exit 7", input="typed")
    assert (ran.returncode, ran.stdout) == (7, "typed")
    assert "max_usd 2" in ran.stderr


def test_the_program_gets_neither_the_admins_token_nor_a_key_that_an_upstream_holds(home):
    upstream = "{name: openai, api: openai, url: 'http://127.0.0.1:9', api_key_env: OPENAI_API_KEY}"
    (home / "tailstop.yaml").write_text(f"upstreams: [{upstream}]")
    secrets = {"OPENAI_API_KEY": "secret-key", "TAILSTOP_ADMIN_TOKEN": "secret-token"}
    seen = tailstop("run", "--max-usd=1", "--", "env", env=secrets).stdout
    assert "OPENAI_BASE_URL=" in seen
    assert "secret-" not in seen


@pytest.mark.parametrize("ending", ["kill", signal.SIGHUP, signal.SIGKILL])
def test_the_whole_tree_ends_and_its_holds_settle(home, provider, ending):
    needs.program("curl")
    provider.script = Reply(delay=100)
    program = ["sh", "-c", FAMILY + CURL_FOR_EVER]
    with started("run", "--id=job", "--max-usd=1", "--", *program, env=provider.environment) as supervisor:
        pids = [int(supervisor.stdout.readline()) for _ in range(4)]
        eventually(lambda: provider.calls)
        if ending == "kill":
            assert tailstop("kill", "job").stdout == "Killed job.\n"
            assert supervisor.wait(30) == 3
        else:
            supervisor.send_signal(ending)
        eventually(lambda: all(map(has_ended, pids)))
    ledger = open_ledger()
    eventually(lambda: ledger.do(GetRuns(["job"]))["job"].open_calls == 0)
    assert ledger.do(GetRuns(["job"]))["job"].spent.nanos > 0
    ledger.close()


def in_terminal(script, ceiling, typed=b""):
    """The exit status, and whether the terminal echoes afterwards."""
    main, side = pty.openpty()
    command = [*TAILSTOP, "run", ceiling, "--", "sh", "-c", script]
    opens = [(os.POSIX_SPAWN_OPEN, number, os.ttyname(side), os.O_RDWR, 0) for number in range(3)]
    pid = os.posix_spawn(command[0], command, os.environ, file_actions=opens, setsid=True, setsigdef=[signal.SIGINT])
    shown = b""
    while b"ready" not in shown:
        shown += os.read(main, 1000)
    os.write(main, typed)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), bool(termios.tcgetattr(side)[3] & termios.ECHO)


def test_an_interactive_program_keeps_its_terminal_ctrl_c_and_status(home):
    script = "trap 'exit 42' INT; test -t 0 && echo ready; while true; do sleep 0.1; done"
    assert in_terminal(script, "--max-usd=1", typed=b"\x03") == (42, True)


def test_the_terminal_is_put_back_after_a_kill(home):
    assert in_terminal("stty -echo; echo ready; sleep 100", "--max-seconds=1") == (3, True)


def test_only_a_python_that_can_load_the_guard_is_trusted_to_hold_it(tmp_path):
    (tmp_path / "tool").write_text(f"#!{sys.executable}\n")
    assert is_our_python([sys.executable, "-u", "job.py", "-I"])
    assert is_our_python([str(tmp_path / "tool")])
    assert not is_our_python([sys.executable, "-uI", "job.py"])
    assert not is_our_python([str(tmp_path / "python")])
    assert not is_our_python(["sh", "-c", "python job.py"])
