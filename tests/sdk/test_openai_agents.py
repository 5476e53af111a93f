import asyncio

import openai
import pytest
from agents import Agent, OpenAIResponsesModel, Runner, function_tool

import tailstop
from tests.sdk.harness import values
from tests.sdk.scripts import calling, search, searches_for_ever, searches_then_answers
from tests.support.provider import Reply, in_turn


async def streamed(agent):
    result = Runner.run_streamed(agent, "Hi", max_turns=50)
    async for _ in result.stream_events():
        pass
    return result


WAYS = {
    "run": lambda agent: asyncio.run(Runner.run(agent, "Hi", max_turns=50)),
    "sync": lambda agent: Runner.run_sync(agent, "Hi", max_turns=50),
    "streamed": lambda agent: asyncio.run(streamed(agent)),
}


@pytest.fixture
def agent(provider):
    model = OpenAIResponsesModel("gpt-4.1", openai.AsyncOpenAI(default_headers={"Connection": "close"}))
    return lambda name, **options: Agent(name, model=model, **options)


@pytest.mark.parametrize("way", WAYS)
def test_steps_carry_the_agent_that_was_handed_to(way, guarded, provider, agent):
    provider.script = in_turn(calling("transfer_to_billing"), calling("search", query="a"), Reply("Refunded."))
    billing = agent("billing", tools=[function_tool(tailstop.tool(search))])
    assert WAYS[way](agent("triage", handoffs=[billing])).final_output == "Refunded."
    (end,) = guarded.ends()
    assert values(guarded.steps(), "gen_ai.agent.name") == ["triage", "billing", "billing"]
    assert values(guarded.steps(), "tailstop.run.id") == [end["tailstop.run.id"]] * 3
    assert guarded.marks("handoff") == ["billing"]
    assert values(guarded.tools(), "gen_ai.tool.name") == ["transfer_to_billing", "search"]


@pytest.mark.parametrize("way", WAYS)
def test_a_kill_in_a_worker_is_not_turned_into_a_tool_error(way, guarded, provider, agent):
    provider.script = lambda request: searches_for_ever(request) if request.number else calling("delegate", input="Go")
    worker = agent("worker", tools=[function_tool(search)])
    boss = agent("boss", tools=[worker.as_tool("delegate", "Does the work.")])
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=3):
        WAYS[way](boss)
    found = [(step["gen_ai.agent.name"], step["tailstop.depth"]) for step in guarded.steps()]
    assert found == [("boss", 1), ("worker", 2), ("worker", 2)]
    assert provider.calls == 3


@pytest.mark.parametrize("way", WAYS)
def test_a_budget_in_the_file_ends_an_unchanged_program(way, guarded, provider, agent):
    provider.script = searches_for_ever
    guarded.configure("budgets: [{name: short, max_steps: 3}]")
    with pytest.raises(tailstop.RunKilled, match="short"):
        WAYS[way](agent("support", tools=[function_tool(search)]))
    assert provider.calls == 3


def test_a_refused_tool_tells_the_model_why(guarded, provider, agent):
    provider.script = searches_then_answers()
    guarded.configure("budgets: [{name: one-search, per: tool, max_steps: 1}]")
    assert WAYS["run"](agent("support", tools=[function_tool(search)])).final_output == "Refunded."
    assert "budget" in provider.requests[-1].messages[-1]["output"]
