"""The official client and server, over both transports and in both revisions."""

import itertools
import secrets
from contextlib import ExitStack

import pytest
from mcp.server.streamable_http import EventMessage, EventStore

from tests.support.gateway import Books, Gateway
from tests.support.mcp_client import MODES, connected, guarded_stdio, text_of
from tests.support.mcp_server import over_http
from tests.support.waiting import eventually, free_port

LIMITS = """
prices:
  - {tool: lookup, per_call: 0.25}
  - {tool: refund, per_call: 0.25}
  - {tool: search, per_mtok: 100}
budgets:
  - {name: sixty-cents, per: run, task: cheap, max_usd: 0.60}
  - {name: two-each, per: tool, task: two-each, max_steps: 2}
  - {name: small, per: tool, task: small, max_tokens: 1000}
  - {name: brief, per: tool, task: brief, max_seconds: 1}
  - {name: worker, per: agent, task: workers, max_usd: 0.30}
"""


class Events(EventStore):
    def __init__(self):
        self.kept = []

    async def store_event(self, stream_id, message):
        self.kept.append((stream_id, message))
        return str(len(self.kept) - 1)

    async def replay_events_after(self, last_event_id, send_callback):
        stream = self.kept[int(last_event_id)][0]
        for number, (stream_id, message) in enumerate(self.kept):
            if number > int(last_event_id) and stream_id == stream and message:
                await send_callback(EventMessage(message, str(number)))
        return stream


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    home = tmp_path_factory.mktemp("mcp")
    with ExitStack() as stack:
        notes = stack.enter_context((home / "notes").open("a", buffering=1))

        def server(**options):
            return stack.enter_context(over_http(lambda text: notes.write(text + "\n"), **options))

        events = server()
        config = f"""{LIMITS}upstreams:
  - {{name: events, api: mcp, url: "{events}"}}
  - {{name: hasty, api: mcp, url: "{events}", timeout_seconds: 0.5}}
  - {{name: json, api: mcp, url: "{server(json_response=True)}"}}
  - {{name: resumable, api: mcp, url: "{server(event_store=Events(), retry_interval=10)}"}}
  - {{name: closed, api: mcp, url: "http://127.0.0.1:{free_port()}/mcp"}}
"""
        yield stack.enter_context(Gateway(home, config))


@pytest.fixture(scope="module")
def books(gateway):
    with Books(gateway.home) as opened:
        yield opened


@pytest.fixture(scope="module", params=list(itertools.product(["stdio", "http"], MODES)), ids=" ".join)
def shop(request, gateway):
    transport, revision = request.param
    server = guarded_stdio(gateway.home) if transport == "stdio" else f"{gateway.url}/events"
    with connected(server, revision) as session:
        yield session


@pytest.fixture
def noted(gateway):
    return lambda text: (gateway.home / "notes").read_text().splitlines().count(text)


def look_up(shop, count, **names):
    return [shop.call("lookup", {"order": f"{names.get('run')}-{number}"}, **names) for number in range(count)]


def refused(results):
    return [result.is_error for result in results]


def test_everything_else_passes_through(shop, books, run_id):
    assert "lookup" in [tool.name for tool in shop.portal.call(shop.client.list_tools).tools]
    assert shop.portal.call(shop.client.read_resource, "shop://hours").contents[0].text == "9 to 5"
    progress = []

    async def on_progress(done, total, message):
        progress.append(done)

    result = shop.call("pack", {"order": "é 😀"}, run=run_id, progress_callback=on_progress)
    assert result.structured_content == {"result": "Order é 😀 is packed."}
    eventually(lambda: progress == [1, 2])
    assert "warehouse is closed" in text_of(shop.call("broken", {"order": "1"}, run=run_id))
    assert (books.run(run_id).spent.tool_calls, books.run(run_id).spent.steps) == (2, 0)


def test_a_price_per_call_meets_the_runs_ceiling(shop, books, noted, run_id):
    results = look_up(shop, 3, run=run_id, task="cheap")
    assert refused(results) == [False, False, True]
    assert "sixty-cents" in text_of(results[-1])
    assert (noted(f"lookup {run_id}-2"), books.run(run_id).spent.nanos) == (0, 500_000_000)


def test_a_tools_budget_refuses_only_that_tool(shop, books, run_id):
    assert refused(look_up(shop, 3, run=run_id, task="two-each")) == [False, False, True]
    assert not shop.call("search", {"query": "boots"}, run=run_id, task="two-each").is_error
    assert not books.run(run_id).kill


def test_size_counts_as_tokens_and_dollars(shop, books, run_id):
    results = [shop.call("search", {"query": word, "words": 1500}, run=run_id, task="small") for word in ("on", "up")]
    assert refused(results) == [False, True]
    assert 0.1 < books.run(run_id).spent.nanos / 1e9 < 0.3


def test_an_agent_has_its_own_budget(shop, run_id):
    assert refused(look_up(shop, 2, run=run_id, task="workers", agent="clerk")) == [False, True]


def test_a_trace_is_a_run_so_one_server_serves_many_jobs(shop, books):
    spent, fresh = secrets.token_hex(16), secrets.token_hex(16)

    def call(trace_id):
        return shop.call("lookup", {"order": "1"}, meta={"traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-01"})

    call(spent)
    books.kill(spent)
    assert refused([call(spent), call(fresh)]) == [True, False]
    assert books.run(fresh).spent.tool_calls == 1


def test_a_loop_is_nudged_then_killed_but_paging_is_not(shop, books, noted, run_id):
    results = [shop.call("search", {"query": run_id}, run=run_id) for _ in range(25)]
    assert [len(result.content) for result in results if not result.is_error].count(2) == 1
    assert sum("tailstop_note" in (result.structured_content or {}) for result in results) == 1
    assert results[-1].is_error
    assert books.run(run_id).kill.rule == "loop"
    assert noted(f"search {run_id}") < 25
    assert not any(shop.call("next_page", {"book": run_id}, run=f"{run_id}-pages").is_error for _ in range(25))


def test_a_call_that_asks_for_input_is_one_call(shop, books, run_id):
    assert text_of(shop.call("refund", {"order": "7"}, run=run_id)) == "Refunded 7: True"
    assert (books.run(run_id).spent.tool_calls, books.run(run_id).spent.nanos) == (1, 250_000_000)


def test_a_call_that_outlasts_its_time_is_cancelled(shop, noted, run_id):
    result = shop.call("hang", {"order": run_id}, run=run_id, task="brief")
    assert result.is_error
    assert "brief" in text_of(result)
    eventually(lambda: noted(f"cancelled {run_id}") == noted(f"hang {run_id}"))


def test_a_kill_cancels_a_call(shop, books, noted, run_id):
    call = shop.start("hang", {"order": run_id}, run=run_id)
    eventually(lambda: noted(f"hang {run_id}"))
    books.kill(run_id)
    assert "Stopped by the test" in text_of(call.result(30))
    eventually(lambda: noted(f"cancelled {run_id}"))


def test_the_clients_cancellation_reaches_the_server_and_settles(shop, books, noted, run_id):
    call = shop.start("hang", {"order": run_id}, run=run_id)
    eventually(lambda: noted(f"hang {run_id}"))
    call.cancel()
    eventually(lambda: noted(f"cancelled {run_id}"))
    eventually(lambda: (books.run(run_id).spent.tool_calls, books.run(run_id).held.tokens) == (1, 0))


@pytest.mark.parametrize("revision", MODES)
@pytest.mark.parametrize("upstream", ["json", "resumable"])
def test_other_ways_to_answer_over_http(gateway, books, run_id, upstream, revision):
    with connected(f"{gateway.url}/t/run={run_id},task=cheap/{upstream}", revision) as shop:
        assert text_of(shop.call("pack", {"order": "7"})) == "Order 7 is packed."
        assert refused(look_up(shop, 3)) == [False, False, True]
    assert books.run(run_id).spent.tool_calls == 3


def test_an_upstreams_timeout_cancels_a_call(gateway, noted, run_id):
    with connected(f"{gateway.url}/t/run={run_id}/hasty") as shop:
        assert text_of(shop.call("hang", {"order": run_id})) == "Tailstop cancelled hang after 0.5 seconds."
    eventually(lambda: noted(f"cancelled {run_id}") == noted(f"hang {run_id}"))


def test_with_no_name_each_http_session_is_a_run(gateway):
    for _ in range(2):
        with connected(f"{gateway.url}/t/task=cheap/events", "2025-11-25") as shop:
            assert refused(look_up(shop, 3)) == [False, False, True]


def test_in_a_session_a_dropped_connection_is_no_cancellation(gateway, books, noted, run_id):
    def post(session=None, **message):
        headers = {"Accept": "application/json, text/event-stream", **({"Mcp-Session-Id": session} if session else {})}
        body = {"jsonrpc": "2.0", **message}
        return gateway.request("POST", f"/t/run={run_id}/events", json=body, headers=headers, preload_content=False)

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    session = post(id=0, method="initialize", params=hello).headers["Mcp-Session-Id"]
    post(session, method="notifications/initialized")
    post(session, id=1, method="tools/call", params={"name": "hang", "arguments": {"order": run_id}}).close()
    eventually(lambda: noted(f"hang {run_id}"))
    post(session, id=2, method="ping").read()
    assert books.run(run_id).held.tokens
    assert not noted(f"cancelled {run_id}")
    books.kill(run_id)
    eventually(lambda: noted(f"cancelled {run_id}"))


@pytest.mark.parametrize(("upstream", "status"), [("events", 404), ("closed", 502)])
def test_a_call_that_http_rejects_holds_nothing(gateway, books, run_id, upstream, status):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "lookup"}}
    headers = {"Mcp-Session-Id": "unknown", "Accept": "application/json, text/event-stream"}
    assert gateway.chat(call, path=f"/{upstream}", headers=headers, run=run_id).status == status
    assert books.run(run_id).held.tokens == 0
