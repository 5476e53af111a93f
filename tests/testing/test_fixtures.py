import asyncio
import re
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

import tailstop
from tailstop.testing import ScriptedModel, ScriptedReply, judge, step, tool_call

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "Hello"}]
LOOKUP = ScriptedReply("Looking.", tool="find", arguments={"id": 7}, input_tokens=1000, output_tokens=100)

MORE_TESTS = """

def test_again(tailstop_sandbox, scripted_model):
    test_a_runaway_is_killed(tailstop_sandbox, scripted_model)


def test_the_projects_file_is_not_read_unless_asked_for(tailstop_sandbox):
    with tailstop.run("refund"):
        pass
    tailstop_sandbox.configure(__import__("pathlib").Path("tailstop.yaml"))
    with pytest.raises(tailstop.RunKilled), tailstop.run("refund"):
        tailstop.tool(lambda: None, name="find")()
    assert [event["data"]["rule"] for event in tailstop_sandbox.webhooks] == ["never"]
"""


def test_the_manuals_test_passes_twice_and_touches_nothing_of_the_users(home, receiver, tmp_path, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/testing.md").read_text(), re.S)[1]
    (tmp_path / "test_agent.py").write_text(example + MORE_TESTS)
    (tmp_path / "tailstop.yaml").write_text(receiver.config + "\nbudgets: [{name: never, max_tool_calls: 0}]\n")
    monkeypatch.setenv("TAILSTOP_URL", receiver.url)

    command = [sys.executable, "-m", "pytest", "-q", "-p", "tailstop.testing.plugin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "3 passed" in done.stdout, done.stdout
    assert (list(home.iterdir()), receiver.events) == ([], [])


def chat(model, stream):
    chats = openai.OpenAI(base_url=model.base_url).chat.completions
    if stream:
        with chats.stream(model="gpt-4.1", messages=HELLO) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = chats.create(model="gpt-4.1", messages=HELLO).choices[0].message
    return message.content, message.tool_calls[0].function.name


def responses(model, stream):
    client = openai.OpenAI(base_url=model.base_url).responses
    if stream:
        with client.stream(model="gpt-4.1", input="Hello") as events:
            response = events.get_final_response()
    else:
        response = client.create(model="gpt-4.1", input="Hello")
    return response.output_text, response.output[-1].name


def messages(model, stream):
    async def ask():
        async with anthropic.AsyncAnthropic(base_url=model.url) as client:
            request = {"model": "claude-sonnet-4-6", "max_tokens": 500, "messages": HELLO}
            if not stream:
                return await client.messages.create(**request)
            async with client.messages.stream(**request) as events:
                return await events.get_final_message()

    text, call = asyncio.run(ask()).content
    assert call.input == {"id": 7}
    return text.text, call.name


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("ask", "usd"), [(chat, 0.0028), (responses, 0.0028), (messages, 0.0045)])
def test_the_real_sdks_read_the_scripted_model_and_the_run_shows_its_cost(home, ask, usd, stream):
    tailstop.init()
    with ScriptedModel(lambda request: LOOKUP) as model, tailstop.run("refund") as run:
        assert run.steps == 0
        assert ask(model, stream) == ("Looking.", "find")
        assert (run.steps, run.tokens, run.cost_usd) == (1, 1100, usd)
    tailstop.shutdown()


def test_a_scripted_error_is_the_providers_error():
    with ScriptedModel() as model, pytest.raises(openai.BadRequestError, match="no such order"):
        model.replies(ScriptedReply("no such order", status=400))
        chat(model, stream=False)


def test_a_kill_can_be_made():
    kill = tailstop.RunKilled("too dear", rule="max_usd", run_id="job", last_answer="So far")

    assert (kill.reason, kill.last_answer, kill.snapshot) == ("too dear", "So far", None)
    assert str(kill) == "run job was killed by max_usd: too dear"


def test_a_made_up_run_meets_budgets_and_the_built_in_rules():
    budget = "budgets: [{name: blue, labels: {team: blue}, max_usd: 0.25}]"
    steps = [step(cost_usd=0.1)] * 5
    loop = [step(), tool_call("find", {"id": 7}, "No such order")] * 30

    assert [(verdict.rule, verdict.step) for verdict in judge(budget, steps, labels={"team": "blue"})] == [("blue", 3)]
    assert judge(budget, steps) == []
    assert [verdict.action for verdict in judge("", loop)] == ["nudge", "kill"]
