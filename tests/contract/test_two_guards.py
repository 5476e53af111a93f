"""A run that passes two guards is charged once."""

import json

import openai
import pytest

import tailstop
from tailstop.ledger import BudgetUse
from tests.contract.agents import ACTION_USD, Hooked
from tests.support.gateway import chat_body
from tests.support.mcp_client import text_of
from tests.support.provider import Reply, in_turn
from tests.support.waiting import eventually


def spent_by_all(site):
    return sum(use.cost_usd for use in site.books.ledger.do(BudgetUse()) if use.budget == "everything")


@pytest.fixture(autouse=True)
def note_earlier_spending(site):
    site.spent_earlier = spent_by_all(site)


def assert_charged(site, run_id, *, steps, tool_calls, usd):
    """To this run, and to no other."""
    spent = site.books.settled(run_id, steps).spent
    assert (spent.steps, spent.tool_calls, spent.nanos) == (steps, tool_calls, round(usd * 1e9))
    assert spent_by_all(site) - site.spent_earlier == pytest.approx(usd)
    expected = steps, tool_calls, pytest.approx(usd)

    def figures():
        run = site.collector.get(f"runs/{run_id}") or {}
        return run.get("steps"), run.get("tool_calls"), run.get("cost_usd")

    eventually(lambda: figures() == expected)


@pytest.mark.parametrize("prefix", ["", "/t/run={}"])
def test_the_hook_and_the_gateway(site, run_id, prefix):
    agent = Hooked(site.provider, f"{site.gateway.url}{prefix.format(run_id)}/openai/v1")
    assert [agent.act(run_id, "free", topic) for topic in ("boots", "hats", "coats")] == [None] * 3
    assert_charged(site, run_id, steps=3, tool_calls=2, usd=3 * ACTION_USD)
    assert "x-tailstop-call" not in site.provider.requests[0].headers


def test_a_stream_through_the_hook_and_the_gateway(site, run_id):
    site.provider.script = Reply()
    client = openai.OpenAI(base_url=f"{site.gateway.url}/openai/v1")
    with tailstop.run("free", id=run_id, max_usd=1):
        assert all(chunk.choices for chunk in client.chat.completions.create(**chat_body(max_tokens=99), stream=True))
    assert_charged(site, run_id, steps=1, tool_calls=0, usd=site.provider.bill_usd)


def test_two_guards_let_a_run_use_its_whole_ceiling(site, run_id):
    agent = Hooked(site.provider, f"{site.gateway.url}/openai/v1")
    answers = [agent.act(run_id, "capped", topic) for topic in ("boots", "hats", "coats", "socks", "belts")]
    assert answers[:3] == [None] * 3
    assert "thirty-cents" in answers[-1]
    assert 0.29 <= site.provider.bill_usd <= 0.305


def test_a_reply_cut_at_its_share_is_asked_for_again_through_both(site, run_id):
    site.provider.script = Reply(output_tokens=12_000)
    client = openai.OpenAI(base_url=f"{site.gateway.url}/openai/v1")
    with tailstop.run("free", id=run_id, max_usd=0.25):
        assert client.chat.completions.create(**chat_body()).usage.completion_tokens == 12_000
    assert_charged(site, run_id, steps=2, tool_calls=0, usd=site.provider.bill_usd)


def test_a_stream_that_the_gateway_cuts_shows_its_real_cost(site, run_id):
    site.provider.script = Reply(output_tokens=12_000)
    client = openai.OpenAI(base_url=f"{site.gateway.url}/openai/v1")
    with pytest.raises(tailstop.RunKilled), tailstop.run("free", id=run_id, max_usd=0.01):
        list(client.chat.completions.create(**chat_body(), stream=True))
    assert_charged(site, run_id, steps=1, tool_calls=0, usd=site.provider.bill_usd)


def test_the_hooks_nudge_is_no_new_turn_to_the_gateway(site, run_id):
    site.provider.script = Reply(text="", tool_calls=[("status", {})])
    client = openai.OpenAI(base_url=f"{site.gateway.url}/openai/v1")
    said = chat_body()["messages"]
    with pytest.raises(tailstop.RunKilled), tailstop.run("free", id=run_id):
        for _ in range(20):
            asked = client.chat.completions.create(model="gpt-4.1", messages=said).choices[0].message
            said += [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "pending"}]
    assert site.provider.calls == 10


def test_a_forged_claim_to_be_guarded_gains_nothing(site, run_id):
    site.provider.script = Reply()
    for _ in range(2):
        site.gateway.chat(run=run_id, call=f"{run_id}/0123456789abcdef")
    assert_charged(site, run_id, steps=2, tool_calls=0, usd=site.provider.bill_usd)


def agent_loop(client, call_tool):
    said = chat_body()["messages"]
    while (asked := client.chat.completions.create(model="gpt-4.1", messages=said).choices[0].message).tool_calls:
        [call] = asked.tool_calls
        result = call_tool(call.function.name, json.loads(call.function.arguments))
        said += [asked, {"role": "tool", "tool_call_id": call.id, "content": text_of(result)}]


@pytest.mark.parametrize("hooked", [True, False], ids=["hook", "gateway"])
def test_a_tool_call_that_the_mcp_guard_saw_is_not_counted_again_from_the_transcript(site, run_id, hooked):
    lookups = [Reply(text="", tool_calls=[("lookup", {"order": order})]) for order in ("boots", "hats")]
    site.provider.script = in_turn(*lookups, Reply())
    if hooked:
        with tailstop.run("free", id=run_id):
            agent_loop(openai.OpenAI(base_url=f"{site.provider.url}/v1"), site.shop.call)
    else:
        client = openai.OpenAI(base_url=f"{site.gateway.url}/t/run={run_id}/openai/v1")
        agent_loop(client, lambda *call: site.shop.call(*call, run=run_id))
    assert_charged(site, run_id, steps=3, tool_calls=2, usd=site.provider.bill_usd + 2 * ACTION_USD)
