"""A job with plain HTTP and an agent's token, and the manual's TypeScript examples as they stand."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.gateway.test_npm_clients import NPM, PROGRAMS
from tests.support import needs
from tests.support.collector import Collector
from tests.support.gateway import Gateway, chat_body
from tests.support.provider import Reply
from tests.support.waiting import eventually

ADMIN, AGENT = "admin-0123456789abcdef", "agent-0123456789abcdef"
TOKENS = {"TAILSTOP_ADMIN_TOKEN": ADMIN, "TAILSTOP_AGENT_TOKEN": AGENT}
MANUAL = Path(__file__).parents[2] / "docs/other-languages.md"


@pytest.fixture(scope="module")
def servers(shared_provider, tmp_path_factory):
    home, config = tmp_path_factory.mktemp("jobs"), shared_provider.config
    with Collector(home, config, env=TOKENS) as collector:
        collector.http.headers = {"Authorization": f"Bearer {ADMIN}"}
        with Gateway(home, config, env=TOKENS | {"TAILSTOP_TOKEN": AGENT}) as gateway:
            yield collector, gateway


class Job:
    def __init__(self, servers, run_id):
        (self.collector, self.gateway), self.id = servers, run_id

    def call(self, text="Hello."):
        return self.gateway.chat(chat_body(text), run=self.id, task="job", token=AGENT)

    def say(self, route, method="POST", **body):
        path, headers = f"/api/v1/runs/{self.id}/{route}", {"Authorization": f"Bearer {AGENT}"}
        return self.collector.request(method, path, json=body or None, headers=headers)

    def stored(self, steps):
        return eventually(lambda: (run := self.collector.get(f"runs/{self.id}")) and run["steps"] == steps and run)


@pytest.fixture
def job(servers, provider, run_id):
    return Job(servers, run_id)


@pytest.mark.parametrize(("ending", "status"), [({}, "finished"), ({"error": "no order"}, "failed")])
def test_a_job_ends_its_run_and_reports_its_outcome(job, ending, status):
    assert job.say("end").status == 404
    job.call()
    assert job.say("outcome", outcome="failure").json()["steps"] == 1
    assert job.say("end", **ending).json()["kill"] is None
    run = job.stored(steps=1)
    assert (run["status"], run["outcome"], run["task"], run["errors"]) == (status, "failure", "job", 0)
    assert job.say("resume").status == job.say("steps", "GET").status == 403


def test_progress_that_stays_the_same_gets_the_run_killed(job):
    for number in range(40):
        if job.call(f"Try {number}.").status != 200:
            break
        job.say("progress", value={"done": 1})
    assert job.say("status", "GET").json()["kill"]["rule"] == "loop"


EXAMPLES = {"vercel": ("findOrder", {"id": "7"}), "claude": ("Read", {"file_path": "tailstop.ts"})}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_tells_success_a_kill_and_a_rate_limit_apart(servers, provider, run_id, tmp_path, name):
    tsx = needs.program(PROGRAMS / "tsx")
    for code, file in re.findall(r"```ts\n(// (\S+)\n.*?)```", MANUAL.read_text(), re.DOTALL):
        (tmp_path / file).write_text(code)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "node_modules").symlink_to(NPM / "node_modules")
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(tmp_path), "TAILSTOP_TOKEN": AGENT}
    env |= {"TAILSTOP_URL": servers[0].url, "GATEWAY_URL": servers[1].url}
    env |= {"OPENAI_API_KEY": "dummy", "ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_MAX_RETRIES": "0"}
    env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1", "DISABLE_AUTOUPDATER": "1"}
    cases = [
        (Reply(), Reply().text, "finished"),
        (Reply(text="", tool_calls=[EXAMPLES[name]]), "Stopped by Tailstop", "killed"),
        (Reply(status=429, headers={"retry-after-ms": "1"}), "Failed; try again later.", "failed"),
    ]
    for reply, printed, status in cases:
        provider.reset()
        provider.script, job = reply, Job(servers, f"{run_id}-{status}")
        done = subprocess.run([tsx, f"{name}.ts", job.id], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert printed in done.stdout, done.stderr
        run = job.stored(steps=len(provider.requests))
        assert (run["status"], run["outcome"]) == (status, "success" if status == "finished" else "failure")
