import asyncio
import contextlib
import inspect
import json

import pytest

import tailstop
from tests.sdk.harness import QUESTION, values
from tests.support.provider import Reply, in_turn, looping


@tailstop.tool
def search(query: str, limit: int = 3) -> str:
    """Finds orders."""
    if query == "boom":
        raise LookupError("no such order")
    return f"nothing for {query}"


def agent_loop(client, execute):
    messages = list(QUESTION)
    while (reply := client.chat.completions.create(model="gpt-4.1", messages=messages).choices[0].message).tool_calls:
        messages.append(reply)
        for call in reply.tool_calls:
            result = execute(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def test_a_tool_keeps_its_signature_and_works_with_tailstop_off():
    assert list(inspect.signature(search).parameters) == ["query", "limit"]
    assert (search.__doc__, search("a")) == ("Finds orders.", "nothing for a")


def test_results_and_errors_are_recorded_and_passed_on(guarded):
    class Shop:
        @tailstop.tool(name="refund", writes=True)
        async def pay_back(self, order):
            return {"refunded": order}

    with tailstop.run("support"):
        search("a"), search(query="a")
        with pytest.raises(LookupError):
            search("boom")
        assert asyncio.run(Shop().pay_back(7)) == {"refunded": 7}
    tools = guarded.tools()
    assert values(tools, "gen_ai.tool.name") == ["search", "search", "search", "refund"]
    assert values(tools, "failed") == [False, False, True, False]
    assert tools[0]["tailstop.fingerprint.arguments"] == tools[1]["tailstop.fingerprint.arguments"]


@pytest.mark.parametrize("execute", [search, search.__wrapped__], ids=["marked", "unmarked"])
def test_a_tool_call_counts_once(execute, guarded, provider, client):
    asks = [Reply("", tool_calls=[("search", {"query": query})]) for query in "aba"]
    provider.script = in_turn(*asks, Reply())
    with tailstop.run("support"):
        agent_loop(client, execute)
    assert len(guarded.tools()) == 3


@pytest.mark.parametrize("execute", [search, search.__wrapped__], ids=["marked", "unmarked"])
def test_a_loop_is_killed_by_default(execute, guarded, provider, client):
    provider.script = looping()
    with pytest.raises(tailstop.RunKilled) as raised, tailstop.run("support"):
        agent_loop(client, execute)
    assert raised.value.rule == "loop"
    assert provider.calls <= 15


def test_a_tools_budget_refuses_it_and_the_run_goes_on(guarded, ask):
    guarded.configure("budgets: [{name: few-searches, per: tool, max_steps: 2}]")
    with tailstop.run("support") as run:
        search("a"), search("b")
        with pytest.raises(tailstop.Refused) as raised:
            search("c")
        ask()
    assert raised.value.rule == "few-searches"
    assert guarded.state(run.id).kill is None


def test_no_tool_runs_in_a_killed_run(guarded):
    applied = []
    refund = tailstop.tool(lambda order: applied.append(order), name="refund")
    with pytest.raises(tailstop.RunKilled), tailstop.run("support") as run:
        guarded.kill(run.id)
        with contextlib.suppress(Exception):
            refund(7)
    assert not applied


def test_a_deadline_cancels_an_async_tool(guarded):
    cancelled = []

    @tailstop.tool
    async def hang():
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            cancelled.append(True)
            raise

    with pytest.raises(tailstop.RunKilled, match=" s of its budget"), tailstop.run("support", max_seconds=0.5):
        asyncio.run(hang())
    assert cancelled
    assert values(guarded.tools(), "failed") == [True]


def test_an_mcp_request_names_its_run(guarded):
    from mcp.shared._otel import inject_trace_context

    meta = {}
    with tailstop.run("support", id="job-7"):
        inject_trace_context(meta)
    assert "tailstop.run.id=job-7" in meta["baggage"]
