"""The same agent as a LangGraph graph, on LangGraph's own checkpointer. Nodes that the policy names are its states.

python examples/support_agent/graph.py ticket-2
tailstop approvals && tailstop approve ticket-2    # in another terminal
"""

import json
import sys

import shop
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

TOOLS = {"lookup_account": tool(shop.lookup_account), "refund": tool(shop.refund)}


class Ticket(MessagesState):
    account: dict


def use_tools(ticket: Ticket) -> dict:
    results = [TOOLS[call["name"]].invoke(call) for call in ticket["messages"][-1].tool_calls]
    found = [json.loads(one.text) for one in results if one.name == "lookup_account" and one.status == "success"]
    return {"messages": results, "account": found[-1] if found and found[-1].get("active") else ticket["account"]}


def build(model: ChatOpenAI) -> StateGraph:
    clerk = model.bind_tools(list(TOOLS.values()))  # Tailstop offers each state only its own tools
    graph = StateGraph(Ticket)
    for state in ("triage", "billing"):
        graph.add_node(state, lambda ticket: {"messages": [clerk.invoke(ticket["messages"])]})
        graph.add_conditional_edges(state, lambda ticket: "tools" if ticket["messages"][-1].tool_calls else END)
    graph.add_node("tools", use_tools)
    graph.add_conditional_edges("tools", lambda ticket: "billing" if ticket["account"] else "triage")
    return graph.add_edge(START, "triage")


def handle(ticket_id: str, model: ChatOpenAI) -> str:
    opening = {"messages": [("system", shop.INSTRUCTIONS), ("user", shop.QUESTION)], "account": {}}
    thread = {"configurable": {"thread_id": ticket_id}}
    with SqliteSaver.from_conn_string("tickets.sqlite") as saver, shop.support_run(ticket_id):
        graph = build(model).compile(checkpointer=saver, name="support")
        # With "sync", the model's call for a refund is on disk before the refund begins.
        ticket = graph.invoke(None if saver.get_tuple(thread) else opening, thread, durability="sync")
        return ticket["messages"][-1].text


if __name__ == "__main__":
    print(handle(sys.argv[1], ChatOpenAI(model=shop.MODEL)))
