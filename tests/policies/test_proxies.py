"""The gateway's header, and the MCP guard over both transports."""

from contextlib import ExitStack

import pytest

from tailstop.ledger import Writes
from tests.policies.people import answering
from tests.support.gateway import Books, Gateway, chat_body
from tests.support.mcp_client import connected, guarded_stdio, text_of
from tests.support.mcp_server import over_http
from tests.support.waiting import eventually

POLICIES = """
policies:
  - task: staged
    states:
      triage: {tools: [search], next: [billing]}
      billing: {tools: [lookup], next: []}
  - task: careful
    tools:
      lookup: {writes: true, approval: true}
      refund: {writes: true}
      hang: {writes: true}
      charge: {writes: true}
      search: {repeats: reuse}
  - {task: rehearsal, dry_run: true, tools: {lookup: {writes: true}}}
"""


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, shared_provider):
    home = tmp_path_factory.mktemp("policies")
    with ExitStack() as stack:
        notes = stack.enter_context((home / "notes").open("a", buffering=1))
        server = stack.enter_context(over_http(lambda text: notes.write(text + "\n")))
        upstreams = f"""upstreams:
  - {{name: shop, api: mcp, url: "{server}"}}
  - {{name: openai, api: openai, url: "{shared_provider.url}"}}
"""
        yield stack.enter_context(Gateway(home, POLICIES + upstreams))


@pytest.fixture(scope="module")
def books(gateway):
    with Books(gateway.home) as opened:
        yield opened


@pytest.fixture(scope="module", params=[("stdio", "2026-07-28"), ("http", "2025-11-25")], ids=" ".join)
def shop(request, gateway):
    transport, revision = request.param
    with connected(guarded_stdio(gateway.home) if transport == "stdio" else f"{gateway.url}/shop", revision) as session:
        session.portal.call(session.client.list_tools)
        yield session


@pytest.fixture
def noted(gateway):
    return lambda text: (gateway.home / "notes").read_text().splitlines().count(text)


def test_a_header_moves_the_run_and_a_refused_move_leaves_it_in_place(gateway, provider, run_id):
    tools = [{"type": "function", "function": {"name": name}} for name in ("search", "lookup")]

    def offered(**state):
        status = gateway.chat(chat_body(tools=tools), run=run_id, task="staged", **state).status
        return provider.requests[-1].json["tools"][0]["function"]["name"] if status == 200 else "killed"

    assert [offered(), offered(state="billing"), offered(), offered(state="triage")] == ["search", *["lookup"] * 3]
    assert "no state follows billing" in str(provider.requests[-1].messages)
    assert [offered(state="triage"), offered(state="triage")] == ["lookup", "killed"]


def test_a_tool_needs_its_state_and_its_schema(shop, gateway, provider, noted, run_id):
    named = {"run": run_id, "task": "staged"}
    assert "cannot be used in the state triage" in text_of(shop.call("lookup", {"order": run_id}, **named))
    assert "do not fit its schema" in text_of(shop.call("search", {"query": run_id, "words": "2"}, **named))
    gateway.chat(state="billing", **named)
    assert not shop.call("lookup", {"order": run_id}, **named).is_error
    assert (noted(f"lookup {run_id}"), noted(f"search {run_id}")) == (1, 0)


def test_a_write_is_approved_and_applied_once_and_clears_reused_results(shop, books, noted, run_id):
    named = {"run": run_id, "task": "careful"}
    with answering(True, run_id=run_id, ledger=books.ledger) as asked:
        for _ in range(2):
            shop.call("search", {"query": run_id}, **named), shop.call("search", {"query": run_id}, **named)
            written = shop.call("lookup", {"order": run_id}, **named)
            assert written.structured_content == {"result": f"Order {run_id} has shipped."}
        key = {"baggage": f"tailstop.run.id={run_id},tailstop.task=careful,tailstop.repeat=again"}
        shop.call("search", {"query": run_id}, meta=key)
    assert (noted(f"lookup {run_id}"), noted(f"search {run_id}")) == (1, 3)
    assert asked[0].arguments == f'{{"order": "{run_id}"}}'


def test_the_server_gets_the_operations_id(shop, books, run_id):
    result = shop.call("charge", {"order": run_id}, run=run_id, task="careful")
    assert text_of(result) == f"Charged under {books.ledger.do(Writes(run_id))[0].operation_id}"


def test_a_write_that_asks_the_client_for_input_is_one_operation(shop, books, run_id):
    result = shop.call("refund", {"order": run_id}, run=run_id, task="careful")
    assert text_of(result) == text_of(shop.call("refund", {"order": run_id}, run=run_id, task="careful"))
    (write,) = books.ledger.do(Writes(run_id))
    assert (write.status, text_of(result)) == ("done", f"Refunded {run_id}: True")


def test_a_cancelled_write_is_not_repeated_on_a_guess(shop, books, noted, run_id):
    call = shop.start("hang", {"order": run_id}, run=run_id, task="careful")
    eventually(lambda: noted(f"hang {run_id}"))
    call.cancel()
    with answering(False, run_id=run_id, ledger=books.ledger):
        assert "never finished" in text_of(shop.call("hang", {"order": run_id}, run=run_id, task="careful"))
    assert noted(f"hang {run_id}") == 1


def test_a_dry_run_never_reaches_the_server(shop, noted, run_id):
    assert "Dry run" in text_of(shop.call("lookup", {"order": run_id}, run=run_id, task="rehearsal"))
    assert not noted(f"lookup {run_id}")
