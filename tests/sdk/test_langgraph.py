import asyncio
import contextlib
from typing import TypedDict

import langsmith
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, RetryPolicy, interrupt

import tailstop
from tests.sdk.harness import QUESTION, values
from tests.sdk.scripts import calling, search, searches_for_ever, searches_then_answers
from tests.support.provider import Reply, in_turn

INPUT = {"messages": QUESTION}


class Ticket(TypedDict, total=False):
    note: str


def graph_of(name, checkpointer=None, retry=None, **nodes):
    builder = StateGraph(Ticket)
    for node, action in nodes.items():
        builder.add_node(node, action, retry_policy=retry)
    for before, after in zip([START, *nodes], [*nodes, END], strict=True):
        builder.add_edge(before, after)
    return builder.compile(name=name, checkpointer=checkpointer)


async def read_events(agent):
    return [event async for event in agent.astream_events(INPUT, version="v2")]


WAYS = {
    "invoke": lambda agent: agent.invoke(INPUT),
    "stream": lambda agent: list(agent.stream(INPUT, stream_mode="messages")),
    "ainvoke": lambda agent: asyncio.run(agent.ainvoke(INPUT)),
    "events": lambda agent: asyncio.run(read_events(agent)),
}


@pytest.fixture(scope="module")
def langsmith_client(shared_provider):
    return langsmith.Client(api_url=f"{shared_provider.url}/langsmith", api_key="dummy")


@pytest.fixture(autouse=True)
def langsmith_traces(provider, langsmith_client):
    with langsmith.tracing_context(enabled=True, client=langsmith_client):
        yield
    langsmith_client.flush()


@pytest.fixture
def model(provider):
    import openai

    # LangChain shares one async client across event loops, and each test has its own.
    return ChatOpenAI(
        model="gpt-4.1", http_async_client=openai.DefaultAsyncHttpxClient(headers={"Connection": "close"})
    )


@pytest.mark.parametrize("way", WAYS)
def test_an_invocation_is_a_run_with_no_change_to_the_program(way, guarded, provider, model):
    provider.script = searches_then_answers()
    WAYS[way](create_agent(model, [tailstop.tool(search)], name="support"))
    (end,) = guarded.ends()
    assert not end["failed"]
    assert values(guarded.steps(), "tailstop.run.id") == [end["tailstop.run.id"]] * 3
    assert values(guarded.steps(), "gen_ai.agent.name") == ["support"] * 3
    assert values(guarded.tools(), "tailstop.state") == ["tools"] * 2
    assert guarded.marks("state") == ["model", "tools", "model", "tools", "model"]


@pytest.mark.parametrize("way", WAYS)
def test_a_budget_in_the_file_ends_an_unchanged_program(way, guarded, provider, model):
    provider.script = searches_for_ever
    guarded.configure("budgets: [{name: short, max_steps: 3}]")
    with pytest.raises(tailstop.RunKilled, match="short"):
        WAYS[way](create_agent(model, [search]))
    assert provider.calls == 3


def test_a_kill_passes_retries_fallbacks_and_handlers(guarded, provider, model):
    stubborn = model.with_retry(stop_after_attempt=5).with_fallbacks([ChatAnthropic(model="claude-haiku-4-5")])

    def work(ticket):
        for number in range(10):
            with contextlib.suppress(Exception):
                stubborn.invoke(f"Try {number}")

    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=2):
        graph_of("desk", retry=RetryPolicy(retry_on=Exception), work=work).invoke({})
    assert provider.calls == 2


def test_nodes_name_states_and_a_nested_agent_is_one_deeper(guarded, provider, model):
    provider.script = in_turn(Reply(), calling("search", query="a"), Reply())
    clerk = create_agent(model, [search], name="clerk")
    desk = graph_of(
        "desk",
        triage=lambda ticket: {"note": model.invoke("Sort this").text},
        billing=lambda ticket: {"note": clerk.invoke(INPUT)["messages"][-1].text},
    )
    with tailstop.run("support"):
        desk.invoke({})
    found = [(step["gen_ai.agent.name"], step["tailstop.state"], step["tailstop.depth"]) for step in guarded.steps()]
    assert found == [("desk", "triage", 1), ("clerk", "billing", 2), ("clerk", "billing", 2)]
    assert len(guarded.ends()) == 1


def test_a_command_to_the_parent_graph_is_a_handoff(guarded):
    builder = StateGraph(Ticket)
    builder.add_node("sales", graph_of("sales", pass_on=lambda _: Command(goto="billing", graph=Command.PARENT)))
    builder.add_node("billing", graph_of("billing", pay=lambda _: {"note": "paid"}))
    assert builder.add_edge(START, "sales").compile().invoke({}) == {"note": "paid"}
    assert guarded.marks("handoff") == ["billing"]
    assert not any(values(guarded.spans(), "failed"))


def test_a_thread_is_a_session_and_an_interrupt_is_no_failure(guarded):
    desk = graph_of("desk", InMemorySaver(), confirm=lambda _: {"note": interrupt("Sure?")})
    thread = {"configurable": {"thread_id": 7}}
    desk.invoke({}, thread)
    assert desk.invoke(Command(resume="yes"), thread) == {"note": "yes"}
    assert [(end["gen_ai.conversation.id"], end["failed"]) for end in guarded.ends()] == [("7", False)] * 2


def test_a_refused_tool_tells_the_model_why(guarded, provider, model):
    provider.script = searches_then_answers()
    guarded.configure("budgets: [{name: one-search, per: tool, max_steps: 1}]")
    messages = create_agent(model, [tool(search)]).invoke(INPUT)["messages"]
    assert [message.status for message in messages if message.type == "tool"] == ["success", "error"]
    assert "search" in messages[-2].text
    assert messages[-1].text == "Refunded."


def test_langsmiths_uploads_are_no_steps(guarded, provider, model, langsmith_client):
    with tailstop.run("support", id="job", max_usd=0.05):
        create_agent(model).invoke(INPUT)
        langsmith_client.flush()
    assert any(upload.method == "POST" for upload in provider.uploads)
    assert guarded.state("job").spent.nanos == round(provider.bill_usd * 1e9)


class TestAThreadAfterAKill:
    THREAD = {"configurable": {"thread_id": "visitor"}}
    RULE = 'rules: [{name: long, when: "steps > 1", then: kill}]'

    def turn(self, graph, text, asynchronous=False):
        given = text and {"messages": [("user", text)]}
        state = asyncio.run(graph.ainvoke(given, self.THREAD)) if asynchronous else graph.invoke(given, self.THREAD)
        return state["messages"]

    def prebuilt(self, model, work=search):
        return create_agent(model, [work], checkpointer=InMemorySaver())

    def by_hand(self, model, work=search):
        builder = StateGraph(MessagesState)
        builder.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
        builder.add_node("act", ToolNode([work]))
        builder.add_edge(START, "think").add_edge("act", "think")
        builder.add_conditional_edges("think", lambda state: "act" if state["messages"][-1].tool_calls else END)
        return builder.compile(checkpointer=InMemorySaver())

    @pytest.mark.parametrize("asynchronous", [False, True])
    @pytest.mark.parametrize("build", ["prebuilt", "by_hand"])
    @pytest.mark.parametrize("config", [RULE, "budgets: [{name: few, max_tool_calls: 3}]"])
    def test_takes_its_next_turn(self, guarded, provider, model, config, build, asynchronous):
        provider.script = lambda request: Reply("", [("search", {"query": f"{request.number}{x}"}) for x in "ab"])
        guarded.configure(config)
        graph = getattr(self, build)(model)
        with pytest.raises(tailstop.RunKilled):
            self.turn(graph, "Find it", asynchronous)
        provider.script = Reply("Hello again.")

        messages = self.turn(graph, "Hello?", asynchronous)

        assert [message.type for message in messages] == ["human", *["ai", "tool", "tool"] * 2, "human", "ai"]
        assert any("Tailstop stopped" in message.content for message in messages)

    def test_takes_its_next_turn_after_a_deadline(self, guarded, provider, model):
        async def search(query: str) -> str:
            """Never ends."""
            await asyncio.Future()

        async def in_time():
            async with tailstop.run("support", max_seconds=2):
                await graph.ainvoke(INPUT, self.THREAD)

        provider.script, graph = searches_then_answers(1), self.prebuilt(model, search)
        with pytest.raises(tailstop.RunKilled):
            asyncio.run(in_time())
        assert self.turn(graph, "Hello?")[-1].content == "Refunded."

    @pytest.mark.parametrize("build", ["prebuilt", "by_hand"])
    def test_still_carries_out_its_tools_when_it_is_resumed(self, guarded, provider, model, build):
        provider.script, graph = searches_then_answers(), getattr(self, build)(model)
        guarded.configure("budgets: [{name: few, task: first, max_tool_calls: 1}]")
        with pytest.raises(tailstop.RunKilled), tailstop.run("first"):
            self.turn(graph, "Find it")

        with tailstop.run("second"):
            messages = self.turn(graph, None)

        assert [message.content for message in messages[2::2]] == ["found order 0", "found order 1"]
        assert (messages[-1].content, provider.calls) == ("Refunded.", 3)
