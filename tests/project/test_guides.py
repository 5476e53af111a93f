"""Each guide's code does what the guide says."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import urllib3

from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.commands import tailstop
from tests.support.provider import Provider
from tests.support.waiting import eventually, free_port

GUIDES = Path(__file__).parents[2] / "docs" / "guides"


def example(guide, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (GUIDES / f"{guide}.md").read_text(), re.S)[1]


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def model(home, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with Provider(max_output=128_000) as provider:  # so that no call is rejected for its limit, and counted twice
        for name, value in provider.environment.items():
            monkeypatch.setenv(name, value)
        yield provider


def test_a_streaming_service_ends_a_killed_answer_and_refuses_a_spent_customer(model, home):
    Path("service.py").write_text(example("web-service"))
    port = free_port()

    def events(customer):
        query = {"city": "Oslo", "conversation": "c1", "customer": customer}
        try:
            response = urllib3.request("GET", f"http://127.0.0.1:{port}/plan", fields=query, retries=False, timeout=60)
        except urllib3.exceptions.NewConnectionError:
            return None
        return [event.split(":")[0] for event in response.data.decode().strip().split("\n\n")]

    (home / "tailstop.yaml").write_text(example("web-service", "yaml").replace("max_usd: 5", "max_steps: 10"))
    with subprocess.Popen([sys.executable, "-m", "uvicorn", "service:app", f"--port={port}"]) as server:
        try:
            assert eventually(lambda: events("acme"), seconds=60) == events("acme") == [*["data"] * 5, "event"]
            assert events("acme") == ["event"]
            assert events("another").count("data") == 5
        finally:
            server.kill()
    assert model.calls == 15


def test_a_workers_job_is_set_aside_and_goes_on_from_its_checkpoint(model):
    worker = example("queue-worker").rpartition('handle("41"')[0]
    long_job = worker + 'print(handle("41", [f"Page {number} of the report." for number in range(30)]))'
    assert python(long_job).endswith("set aside\n")
    assert python(long_job).endswith("set aside\n")
    assert model.calls == 20
    assert tailstop(*example("queue-worker", "sh").split()[1:5]).returncode == 0
    assert (python(long_job), model.calls) == ("done\n", 30)


def test_the_applications_backend_gets_the_call_under_its_own_span(model):
    printed = python(example("opentelemetry"))
    call, own = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    assert call["parent_id"] == own["context"]["span_id"]
    assert call["attributes"]["tailstop.task"] == "refund"
    assert call["attributes"]["gen_ai.usage.cost"] == pytest.approx(model.bill_usd)


def commands(guide):
    blocks = re.findall(r"```sh\n(.*?)```", (GUIDES / f"{guide}.md").read_text(), re.S)
    return [shlex.split(line)[1:] for block in blocks for line in block.splitlines() if line.startswith("tailstop")]


ONE_CALL = """
import openai, tailstop
with tailstop.run("refund", id="job-17", labels={"team": "another", "customer": "acme"}):
    try:
        openai.OpenAI().responses.create(model="gpt-4.1", input="Hello")
    except openai.APIError as error:
        print(tailstop.refusal_of(error).kind)
"""


def test_a_teams_agent_spends_its_own_teams_budget(model, home, tmp_path, monkeypatch):
    shared = dict(line.split("=") for line in tailstop("tokens").stdout.split())
    _, add_agent, add_reader, doctor = commands("team")
    with Collector(home, example("team", "yaml"), env=shared) as collector:
        monkeypatch.setenv("TAILSTOP_URL", collector.url)
        monkeypatch.setenv("TAILSTOP_HOME", str(tmp_path / "another-machine"))
        monkeypatch.setenv("TAILSTOP_TOKEN", shared["TAILSTOP_ADMIN_TOKEN"])
        agent, reader = (tailstop(*command).stdout.strip() for command in (add_agent, add_reader))
        monkeypatch.setenv("TAILSTOP_TOKEN", agent)
        assert tailstop(*doctor).returncode == 0
        python(ONE_CALL)
        use = tailstop("budgets", "use", env={"TAILSTOP_TOKEN": reader}).stdout
    assert "support" in use
    assert "another" not in use


def test_someone_on_call_finds_a_kill_and_pauses_its_customer(model, home):
    with Collector(home) as collector:
        send(collector, run_spans("job-17", 20, loop=True, ended=False))
        eventually(lambda: collector.get("runs/job-17")["kill"])
        *looks, pause = (tailstop(*command) for command in commands("on-call"))
        assert all("job" in look.stdout for look in looks), looks
        assert pause.returncode == 0
        assert python(ONE_CALL.replace("job-17", "job-18")) == "pause\n"
    assert model.calls == 0
