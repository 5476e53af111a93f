import asyncio

import openai
import pytest
from agents import Agent, OpenAIResponsesModel, Runner, SQLiteSession, function_tool, set_tracing_disabled, tracing
from agents.tracing.processors import default_exporter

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


@pytest.fixture(autouse=True)
def upload_traces(provider):
    """Tracing is on, as it is by default. The address stays the fake's, for a batch that leaves late."""
    default_exporter().endpoint = f"{provider.url}/v1/traces/ingest"
    set_tracing_disabled(False)
    yield tracing.get_trace_provider().force_flush
    set_tracing_disabled(True)
    tracing.get_trace_provider().force_flush()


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


def test_trace_uploads_are_no_steps(guarded, provider, agent, upload_traces):
    with tailstop.run("support", id="job", max_usd=0.05):
        WAYS["run"](agent("support"))
        upload_traces()
    assert provider.uploads
    assert guarded.state("job").spent.nanos == round(provider.bill_usd * 1e9)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kept", ["session", "conversation_id"])
@pytest.mark.parametrize("ceiling", ["max_steps: 2", "max_tool_calls: 1"])
def test_a_conversation_takes_its_next_turn_after_a_kill(guarded, provider, agent, ceiling, kept, streams):
    support = agent("support", tools=[function_tool(search)])
    history = {kept: SQLiteSession("visitor") if kept == "session" else "conv_1"}

    async def turn(text):
        if not streams:
            return await Runner.run(support, text, **history)
        result = Runner.run_streamed(support, text, **history)
        async for _ in result.stream_events():
            pass
        return result

    provider.script = searches_for_ever
    guarded.configure(f"budgets: [{{name: few, {ceiling}}}]")
    with pytest.raises(tailstop.RunKilled):
        asyncio.run(turn("Find it"))
    provider.script = Reply("Hello again.")
    assert asyncio.run(turn("Hello?")).final_output == "Hello again."
