import asyncio
import operator
from typing import Annotated, TypedDict

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import tailstop
from tailstop import Policy, State
from tailstop.ledger import Resume
from tailstop.sdk.runtime import runtime
from tests.policies.people import answering
from tests.sdk.harness import QUESTION
from tests.sdk.scripts import calling
from tests.support.provider import Reply, in_turn


def with_langchain(function, name):
    tool = StructuredTool.from_function(function, name=name)
    create_agent(ChatOpenAI(model="gpt-4.1"), [tool]).invoke({"messages": QUESTION})


def with_openai_agents(function, name):
    model = agents.OpenAIChatCompletionsModel("gpt-4.1", openai.AsyncOpenAI(default_headers={"Connection": "close"}))
    agent = agents.Agent("clerk", model=model, tools=[agents.function_tool(function, name_override=name)])
    asyncio.run(agents.Runner.run(agent, "Hi"))


def with_pydantic_ai(function, name):
    asyncio.run(pydantic_ai.Agent("openai-chat:gpt-4.1", tools=[pydantic_ai.Tool(function, name=name)]).run("Hi"))


def told(provider):
    return [message["content"] for message in provider.requests[-1].messages if message["role"] == "tool"]


@pytest.fixture
def refund(paid):
    def refund(order: str) -> str:
        """Pays an order back."""
        paid.append(tailstop.operation_id())
        return f"refunded {order}"

    return refund


@pytest.mark.parametrize("play", [with_langchain, with_openai_agents, with_pydantic_ai])
class TestEachFramework:
    @pytest.mark.parametrize("declared", ["in the file", "in code", "in both", "under another name"])
    def test_a_write_is_approved_once_and_applied_once(self, declared, play, guarded, provider, refund, paid):
        name = "pay_back" if declared == "under another name" else "refund"
        if declared == "in the file":
            guarded.configure("policies: [{tools: {refund: {writes: true, approval: true}}}]")
        else:
            guarded.configure("policies: [{tools: {refund: {approval: true}}}]" * (declared == "in both"))
            refund = tailstop.tool(refund, writes=True, approval=declared != "in both")
        provider.script = in_turn(*(calling(name, order=order) for order in "AAB"), Reply())
        with answering(True, False) as asked:
            play(refund, name)
        assert paid == [asked[0].operation_id]
        assert told(provider)[:2] == ["refunded A"] * 2
        assert "ada denied it" in told(provider)[2]
        assert len(guarded.tools()) == 3

    def test_a_tool_outside_its_state_never_runs(self, play, guarded, provider, refund, paid):
        guarded.configure("policies: [{states: {lookup: {tools: [search]}}}]")
        provider.script = in_turn(calling("refund", order="A"), Reply())
        play(refund, "refund")
        assert not paid
        assert "cannot be used in the state lookup" in told(provider)[0]


class Ticket(TypedDict):
    seen: Annotated[list, operator.add]


def graph_of(edges, saver=None, **actions):
    graph = StateGraph(Ticket)
    for node in dict.fromkeys(node for edge in edges for node in edge):
        graph.add_node(node, actions.get(node) or (lambda _, node=node: {"seen": [node]}))
    for before, after in [(START, edges[0][0]), *edges]:
        graph.add_edge(before, after)
    return graph.compile(checkpointer=saver)


class TestLangGraph:
    thread = {"configurable": {"thread_id": "ticket"}}

    def test_parallel_nodes_move_from_the_step_before(self, guarded):
        states = {"a": State(next=["b", "c"]), "b": State(next=["d"]), "c": State(next=["d"]), "d": State(next=[])}
        with tailstop.run("support", policy=Policy(states=states)):
            assert graph_of(["ab", "ac", "bd", "cd"]).invoke({})["seen"] == list("abcd")

    def test_a_node_that_may_not_be_entered_does_not_run(self, guarded, refund, paid):
        states = {"a": State(), "b": State(precondition=lambda ticket: "x" in ticket["seen"])}
        with tailstop.run("support", policy=Policy(states=states)):
            with pytest.raises(tailstop.Refused, match="precondition"):
                asyncio.run(graph_of(["ab"], b=lambda _: refund("A") and None).ainvoke({}))
            assert graph_of(["ax", "xb"]).invoke({})["seen"] == list("axb")
        assert not paid

    def test_a_killed_thread_stays_killed_and_then_goes_on_in_its_run(self, guarded, refund, paid, ask):
        guarded.configure("policies: [{states: {a: {next: [b]}, b: {next: [], max_visits: 1}}}]")
        write, runs = tailstop.tool(refund, writes=True), []

        def pay(_):
            runs.append(tailstop.current_run().id)
            write("A")
            if len(runs) == 1:
                guarded.kill(runs[0])
            ask()

        graph = graph_of(["ab"], InMemorySaver(), b=pay)
        for start in {}, None:
            with pytest.raises(tailstop.RunKilled):
                graph.invoke(start, self.thread)
        runtime().ledger.do(Resume(runs[0], "ada"))
        assert graph.invoke(None, self.thread)["seen"] == ["a"]
        assert (len(paid), runs) == (1, [runs[0]] * 2)
        graph.invoke({}, self.thread)
        assert len(paid) == len(set(runs)) == 2

    def test_an_interrupt_inside_a_write_is_no_failure(self, guarded, paid):
        write = tailstop.tool(lambda: paid.append(interrupt("Sure?")), name="confirm", writes=True)
        graph = graph_of(["ab"], InMemorySaver(), b=lambda _: write())
        graph.invoke({}, self.thread), graph.invoke(Command(resume="yes"), self.thread)
        assert paid == ["yes"]
