"""Run by test_crewai.py, in CrewAI's environment."""

import asyncio

import crewai.telemetry.telemetry
import crewai_core.telemetry
import pytest
from crewai import LLM, Agent, Crew, Task
from crewai.tools import tool

import tailstop
from tests.sdk.harness import values
from tests.sdk.scripts import calling, search, searches_for_ever, searches_then_answers
from tests.support.provider import Reply, in_turn

WAYS = {"kickoff": lambda crew: crew.kickoff(), "akickoff": lambda crew: asyncio.run(crew.akickoff())}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILSTOP_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture(scope="module", autouse=True)
def telemetry(shared_provider):
    """CrewAI's telemetry is on, as it is by default, once its address is the fake's. It was off for the import."""
    with pytest.MonkeyPatch.context() as patch:
        modules = crewai.telemetry.telemetry, crewai_core.telemetry
        for module in modules:
            patch.setattr(module, "CREWAI_TELEMETRY_BASE_URL", f"{shared_provider.url}/crewai")
        patch.setenv("CREWAI_PLUS_URL", f"{shared_provider.url}/crewai")
        patch.delenv("CREWAI_DISABLE_TELEMETRY", raising=False)
        patch.delenv("CREWAI_DISABLE_TRACKING", raising=False)
        sender = crewai.telemetry.telemetry.Telemetry()
        sender._initialized = False
        sender.__init__()
        yield sender.provider.force_flush
        sender.provider.force_flush()


def agent(role, **options):
    return Agent(role=role, goal="Help", backstory="Helpful", llm=LLM(model="openai/gpt-4.1"), **options)


def crew(*agents, idle=()):
    tasks = [Task(description="Refund it", expected_output="An answer", agent=one) for one in agents]
    return Crew(agents=[*agents, *idle], tasks=tasks)


@pytest.mark.parametrize("way", WAYS)
def test_a_kickoff_is_one_run_with_its_agents_names(way, guarded, provider):
    provider.script = searches_then_answers()
    assert WAYS[way](crew(agent("clerk", tools=[tool(tailstop.tool(search))]), agent("writer"))).raw == "Refunded."
    (end,) = guarded.ends()
    assert values(guarded.steps(), "gen_ai.agent.name") == ["clerk"] * 3 + ["writer"]
    assert values(guarded.steps(), "tailstop.run.id") == [end["tailstop.run.id"]] * provider.calls
    assert guarded.marks("agent") == ["clerk", "writer"]
    assert len(guarded.tools()) == 2


@pytest.mark.parametrize("way", WAYS)
def test_a_kill_passes_task_retries(way, guarded, provider):
    provider.script = searches_for_ever
    guarded.configure("budgets: [{name: short, max_steps: 3}]")
    with pytest.raises(tailstop.RunKilled, match="short"):
        WAYS[way](crew(agent("clerk", tools=[tool(search)], max_retry_limit=5), agent("writer")))
    assert provider.calls == 3


def test_a_coworker_is_one_deeper_and_its_kill_is_no_tool_error(guarded, provider):
    delegating = calling("delegate_work_to_coworker", task="Find it", context="None", coworker="clerk")
    provider.script = lambda request: searches_for_ever(request) if request.number else delegating
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=3):
        crew(agent("boss", allow_delegation=True), idle=[agent("clerk", tools=[tool(search)])]).kickoff()
    found = [(step["gen_ai.agent.name"], step["tailstop.depth"]) for step in guarded.steps()]
    assert found == [("boss", 1), ("clerk", 2), ("clerk", 2)]


def test_a_kill_in_a_task_on_its_own_thread_ends_the_crew(guarded, provider):
    provider.script = searches_for_ever
    team = crew(agent("clerk", tools=[tool(search)]), agent("writer"))
    team.tasks[0].async_execution = True
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=3):
        team.kickoff()
    assert provider.calls == 3


def test_a_write_is_applied_once(guarded, provider):
    applied = []

    @tailstop.tool(writes=True)
    def refund(order: str) -> str:
        """Pays an order back."""
        applied.append(tailstop.operation_id())
        return "refunded"

    provider.script = in_turn(calling("refund", order="A"), Reply("Done."), calling("refund", order="A"), Reply())
    for _ in range(2):
        with tailstop.run("support", id="ticket"):
            agent("clerk", tools=[tool(refund)]).kickoff("Hi")
    assert len(applied) == 1 and applied[0]
    assert [message["content"] for message in provider.requests[-1].messages if message["role"] == "tool"] == [
        "refunded"
    ]


def test_a_refused_tool_tells_the_model_why(guarded, provider):
    provider.script = in_turn(calling("search", query="a"), calling("search", query="b"), Reply("Refunded."))
    guarded.configure("budgets: [{name: one-search, per: tool, max_steps: 1}]")
    assert agent("clerk", tools=[tool(search)]).kickoff("Hi").raw == "Refunded."
    assert any(
        "budget" in message["content"] for message in provider.requests[-1].messages if message["role"] == "tool"
    )
    assert guarded.marks("agent") == ["clerk"]


@pytest.mark.parametrize("way", WAYS)
def test_a_crew_works_again_after_a_kill(way, guarded, provider):
    provider.script, clerks = searches_for_ever, crew(agent("clerk", tools=[tool(search)]))
    guarded.configure("budgets: [{name: few, task: first, max_tool_calls: 1}]")
    with pytest.raises(tailstop.RunKilled), tailstop.run("first"):
        WAYS[way](clerks)
    provider.script = Reply("Hello again.")
    assert WAYS[way](clerks).raw == "Hello again."


def test_its_telemetry_is_no_step(guarded, provider, telemetry):
    with tailstop.run("support", id="job", max_usd=0.05):
        crew(agent("clerk")).kickoff()
        telemetry()
    assert provider.uploads
    assert guarded.state("job").spent.nanos == round(provider.bill_usd * 1e9)
