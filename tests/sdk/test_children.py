"""Programs in any language that a run starts."""

import asyncio
import os
import shlex
import subprocess
import sys

import anyio
import pytest
import uvloop

import tailstop
from tests.sdk.harness import ROOT, run_python, values
from tests.support.gateway import Gateway

# With -I it does not load Tailstop, so it stands for a program in another language.
CALLER = """
import json, os, urllib.request
for number in range(6):
    body = json.dumps({"model": "gpt-4.1", "messages": [{"role": "user", "content": str(number)}]}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})).read()
"""
FOREIGN = [sys.executable, "-I", "-c", CALLER]


async def on_the_loop():
    await (await asyncio.create_subprocess_exec(*FOREIGN)).wait()


STARTERS = {
    "subprocess": lambda: subprocess.run(FOREIGN),
    "system": lambda: os.system(shlex.join(FOREIGN)),
    "posix_spawn": lambda: os.waitpid(os.posix_spawn(FOREIGN[0], FOREIGN, os.environ), 0),
    "anyio": lambda: anyio.run(lambda: anyio.run_process(FOREIGN, check=False, env=dict(os.environ))),
    "uvloop": lambda: uvloop.run(on_the_loop()),
    "urllib in our python": lambda: subprocess.run([sys.executable, "-c", CALLER]),
    "grandchild": lambda: subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.run({FOREIGN!r})"]),
}


@pytest.mark.parametrize("start", STARTERS)
def test_a_child_stays_under_the_ceiling(start, guarded, provider):
    before = dict(os.environ)
    with pytest.raises(tailstop.RunKilled), tailstop.run("tidy", max_steps=3) as run:
        STARTERS[start]()
    assert (provider.calls, guarded.state(run.id).spent.steps) == (3, 3)
    assert dict(os.environ) == before


def test_a_child_whose_address_is_a_gateway_is_charged_once(guarded, provider, monkeypatch):
    with Gateway(guarded.home, provider.config) as gateway:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{gateway.url}/openai/v1")
        with tailstop.run("tidy", max_steps=6) as run:
            subprocess.run(FOREIGN, check=True)
    assert (provider.calls, guarded.state(run.id).spent.steps) == (6, 6)


def test_a_child_is_charged_to_the_outer_run_too(guarded, provider):
    with pytest.raises(tailstop.RunKilled), tailstop.run("batch", max_steps=2), tailstop.run("tidy"):
        subprocess.run(FOREIGN)
    assert provider.calls == 2


def test_a_python_child_calls_its_provider_itself_so_that_it_can_outlive_us(guarded, provider):
    program = "from tests.sdk.jobs import *; print(os.environ['OPENAI_BASE_URL'], call())"
    with tailstop.run("tidy") as run:
        printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert printed.split() == [os.environ["OPENAI_BASE_URL"], "200"]
    assert guarded.state(run.id).spent.steps == 1


def test_a_command_keeps_its_meaning_and_its_status(guarded, tmp_path):
    with tailstop.run("it's; $(exit 1)", labels={"note": "'\n`exit 2`"}):
        assert os.waitstatus_to_exitcode(os.system(f"echo one > {tmp_path}/out\nexit 7")) == 7
    assert (tmp_path / "out").read_text() == "one\n"
    assert values(guarded.ends(), "failed") == [False]


def test_what_cannot_be_followed_is_told_and_loads_no_gateway(home, provider, tmp_path):
    source = """
        import os, subprocess, sys, tailstop
        with tailstop.run("tidy", max_usd=1):
            odd = {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BASE_URL": "http://user:secret@localhost"}
            print(subprocess.check_output("echo $ANTHROPIC_BASE_URL", shell=True, env=odd, text=True))
            survivor = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        assert "aiohttp" not in sys.modules
    """
    done = run_python(source, tmp_path)
    assert done.stdout.strip() == "http://user:secret@localhost"
    assert all(word in done.stderr for word in ("CLAUDE_CODE_USE_BEDROCK", "ANTHROPIC_BASE_URL", "outlives"))
    assert "secret" not in done.stderr


def test_greenlets_and_their_children_stay_in_the_run(home, provider, tmp_path):
    source = f"""
        from gevent import monkey; monkey.patch_all()
        import contextlib, gevent, gevent.pool, greenlet, os, subprocess, tailstop
        from tests.sdk.jobs import call
        for work in (
            lambda: gevent.joinall([gevent.spawn(call, number) for number in range(6)]),
            lambda: gevent.pool.Pool(2).map(call, range(6)),
            lambda: [greenlet.greenlet(call).switch(number) for number in range(6)],
            lambda: os.system({shlex.join(FOREIGN)!r} + " 2>&1"),
            lambda: subprocess.run({FOREIGN!r}, capture_output=True),
        ):
            with contextlib.suppress(tailstop.RunKilled), tailstop.run("tasting", max_steps=2):
                work()
    """
    assert run_python(source, tmp_path, env={"PYTHONPATH": str(ROOT)}).stderr == ""
    assert provider.calls == 10


def test_a_base_url_in_a_dotenv_file_is_not_overridden(guarded, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("OPENAI_BASE_URL")
    (tmp_path / ".env").write_text("# ANTHROPIC_BASE_URL=unused\nexport OPENAI_BASE_URL=https://models.example/v1\n")
    script = 'echo "${OPENAI_BASE_URL-unset} $ANTHROPIC_BASE_URL"'

    with tailstop.run("tidy", max_steps=3) as run:
        openai_url, anthropic_url = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).split()

    assert openai_url == "unset" and run.id in anthropic_url
    assert "sets OPENAI_BASE_URL. No ceiling holds" in caplog.text


def test_an_empty_entry_of_pythonpath_still_means_the_current_folder(guarded, tmp_path):
    (tmp_path / "beside.py").touch()
    with tailstop.run("tidy"):
        command, env = [sys.executable, "-P", "-c", "import beside"], os.environ | {"PYTHONPATH": ":/nowhere"}
        assert subprocess.run(command, cwd=tmp_path, env=env).returncode == 0


def test_a_program_started_by_exec_is_warned_of(home):
    program = "import os, tailstop\nwith tailstop.run('tidy'):\n    os.spawnlp(os.P_WAIT, 'true', 'true')"
    assert "starts by exec" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
