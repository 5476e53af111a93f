import asyncio

import pytest
from pydantic_ai import Agent, capture_run_messages
from pydantic_ai.models.fallback import FallbackModel

import tailstop
from tests.sdk.harness import values
from tests.sdk.scripts import calling, search, searches_for_ever, searches_then_answers
from tests.support.provider import Reply

MODEL = "openai-chat:gpt-4.1"


async def streamed(agent):
    async with agent.run_stream("Hi") as result:
        return await result.get_output()


WAYS = {
    "run": lambda agent: asyncio.run(agent.run("Hi")).output,
    "sync": lambda agent: agent.run_sync("Hi").output,
    "streamed": lambda agent: asyncio.run(streamed(agent)),
    "streamed sync": lambda agent: agent.run_stream_sync("Hi").get_output(),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_agents_run_is_a_run(way, guarded, provider):
    provider.script = searches_then_answers()
    assert WAYS[way](Agent(MODEL, name="support", tools=[tailstop.tool(search)])) == "Refunded."
    (end,) = guarded.ends()
    assert not end["failed"]
    assert values(guarded.steps(), "tailstop.run.id") == [end["tailstop.run.id"]] * 3
    assert values(guarded.steps(), "gen_ai.agent.name") == ["support"] * 3
    assert len(guarded.tools()) == 2


@pytest.mark.parametrize("way", WAYS)
def test_a_budget_in_the_file_ends_an_unchanged_program_despite_a_fallback(way, guarded, provider):
    provider.script = searches_for_ever
    guarded.configure("budgets: [{name: short, max_steps: 3}]")
    with pytest.raises(tailstop.RunKilled, match="short"):
        WAYS[way](Agent(FallbackModel(MODEL, "anthropic:claude-haiku-4-5"), tools=[search], retries=5))
    assert provider.calls == 3


def test_a_kill_in_a_worker_ends_the_run_although_its_tool_swallows_errors(guarded, provider):
    provider.script = lambda request: searches_for_ever(request) if request.number else calling("delegate")
    boss, worker = Agent(MODEL), Agent(MODEL, tools=[search])

    @boss.tool_plain
    async def delegate() -> str:
        try:
            return (await worker.run("Go")).output
        except Exception as error:
            return str(error)

    async def main():
        async with boss.iter("Hi") as running:
            async for _ in running:
                pass

    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=3):
        asyncio.run(main())
    found = [(step["gen_ai.agent.name"], step["tailstop.depth"]) for step in guarded.steps()]
    assert found == [("boss", 1), ("worker", 2), ("worker", 2)]


def test_a_refused_tool_tells_the_model_why(guarded, provider):
    provider.script = searches_then_answers()
    guarded.configure("budgets: [{name: one-search, per: tool, max_steps: 1}]")
    assert WAYS["run"](Agent(MODEL, tools=[search])) == "Refunded."
    assert "budget" in provider.requests[-1].messages[-1]["content"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "config", ['rules: [{name: long, when: "steps > 1", then: kill}]', "budgets: [{name: few, max_tool_calls: 1}]"]
)
def test_the_messages_of_a_killed_run_take_a_next_turn(way, config, guarded, provider):
    provider.script, agent = searches_for_ever, Agent(MODEL, tools=[search])
    guarded.configure(config)
    with pytest.raises(tailstop.RunKilled), capture_run_messages() as messages:
        WAYS[way](agent)
    provider.script = Reply("Hello again.")
    assert agent.run_sync("Hello?", message_history=messages).output == "Hello again."
    assert "found order 0" in str(provider.requests[-1].messages)
