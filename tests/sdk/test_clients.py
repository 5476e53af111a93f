import asyncio
import gc
import threading

import httpx2
import openai
import pytest
import websockets.sync.client

import tailstop
from tailstop.ledger import Kill
from tailstop.sdk.runtime import runtime
from tests.sdk.clients import CALLS, CHAT, PROVIDERS_ERRORS, STREAMS
from tests.sdk.harness import QUESTION, Guarded, values
from tests.support.provider import Reply, in_turn
from tests.support.waiting import eventually, free_port

LONG = "word " * 200


@pytest.mark.parametrize("name", CALLS)
def test_the_application_sees_what_it_would_without_us_and_usage_is_exact(name, home, provider):
    replies = [Reply("One two three four five.", input_tokens=700, output_tokens=40, gzip=gzip) for gzip in (0, 1)]
    replies = replies[:1] if name.startswith("converse") else replies  # botocore does not decompress
    provider.script = in_turn(*replies, *replies)
    plain = [CALLS[name](provider.url) for _ in replies]
    guarded = Guarded(home)
    try:
        with tailstop.run("support", max_usd=5) as run:
            assert [CALLS[name](provider.url) for _ in replies] == plain
        steps = guarded.steps()
        assert guarded.state(run.id).held.nanos == 0
    finally:
        tailstop.shutdown()
    keys = ["tailstop.run.id", "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens", "tailstop.cost.estimated"]
    assert [[step.get(key) for key in keys] for step in steps] == [[run.id, 700, 40, None]] * len(replies)


@pytest.mark.parametrize("name", CALLS)
def test_each_client_can_be_refused(name, guarded, provider):
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=1):
        CALLS[name](provider.url)
        try:
            CALLS[name](provider.url)
        except Exception:
            pytest.fail("a kill must not be an Exception inside the block")
    guarded.configure("budgets: [{name: all, per: team, every: day, max_steps: 1}]")
    with tailstop.run("support", labels={"team": "blue"}):
        CALLS[name](provider.url)
        with pytest.raises(PROVIDERS_ERRORS):
            CALLS[name](provider.url)
    assert provider.calls == 2


@pytest.mark.parametrize("name", STREAMS)
def test_a_kill_closes_a_stream_that_has_stalled(name, guarded, provider):
    provider.script = Reply(LONG, stall_after=3)
    with pytest.raises(tailstop.RunKilled, match="a person said so"), tailstop.run("support") as run:
        threading.Thread(target=lambda: eventually(lambda: provider.in_flight) and guarded.kill(run.id)).start()
        STREAMS[name](provider.url)
    eventually(lambda: provider.disconnects)
    assert values(guarded.steps(), "tailstop.cost.estimated") == [True]


@pytest.mark.parametrize("name", ["chat", "chat_async", "chat_stream", "gemini_async", "converse", "plain_requests"])
def test_a_deadline_ends_a_call_that_hangs(name, guarded, provider):
    CALLS[name](provider.url)  # imports
    provider.reset(Reply(LONG, stall_after=2) if "stream" in name else Reply(gate=threading.Event()))
    with pytest.raises(tailstop.RunKilled, match=" s of its budget"), tailstop.run("support", max_seconds=0.4) as run:
        CALLS[name](provider.url)
    assert provider.calls <= 1
    assert guarded.state(run.id).held.nanos == 0


def test_a_stream_is_cut_at_the_chunk_after_a_kill(guarded, provider, ask):
    provider.script = Reply(LONG, chunk_delay=0.02)
    seen = 0
    with pytest.raises(tailstop.RunKilled), tailstop.run("support") as run:
        for seen, _ in enumerate(ask(stream=True), 1):
            if seen == 3:
                guarded.kill(run.id)
    assert 3 <= seen < 100
    eventually(lambda: provider.disconnects)


def test_outside_a_block_a_cut_stream_ends_with_the_providers_error(guarded, provider, ask):
    provider.script = Reply(LONG, stall_after=3)
    guarded.configure("budgets: [{name: quick, max_seconds: 0.5}]")
    with pytest.raises(openai.APIError, match="quick"):
        list(ask(stream=True))


@pytest.mark.parametrize("closed", [True, False])
def test_a_stream_that_the_application_leaves_is_charged_an_estimate(closed, guarded, provider, ask):
    provider.script = Reply(LONG, stall_after=5)
    with tailstop.run("support") as run:
        stream = ask(stream=True)
        next(stream)
        if closed:
            stream.close()
        del stream
        gc.collect()
        assert values(eventually(guarded.steps), "tailstop.cost.estimated") == [True]
    assert guarded.state(run.id).held.nanos == 0


def test_a_cancelled_call_is_settled_and_stays_cancelled(guarded, provider):
    provider.script = Reply(gate=threading.Event())

    async def main():
        async with openai.AsyncOpenAI() as client, tailstop.run("support") as run:
            call = asyncio.create_task(client.chat.completions.create(**CHAT))
            await asyncio.to_thread(eventually, lambda: provider.calls)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
        return guarded.state(run.id)

    state = asyncio.run(main())
    assert (state.spent.steps, state.held.nanos, state.kill) == (1, 0, None)


def test_each_retry_is_a_step_and_errors_keep_their_type(guarded, provider, ask, client):
    busy = Reply("Busy.", status=429, headers={"retry-after-ms": "1"})
    provider.script = in_turn(busy, Reply(), Reply("Too long.", status=400), Reply(LONG, break_after=3))
    with tailstop.run("support"):
        ask()
        with pytest.raises(openai.BadRequestError, match="Too long"):
            ask()
        with pytest.raises(openai.APIConnectionError):
            client.with_options(base_url=f"http://127.0.0.1:{free_port()}/v1", max_retries=0).chat.completions.create(
                **CHAT
            )
        with pytest.raises((httpx2.RemoteProtocolError, openai.APIConnectionError)):
            list(ask(stream=True))
    assert [step["tailstop.cost.nanos"] > 0 for step in guarded.steps()] == [False, True, False, False, True]


def test_a_limit_that_the_provider_rejects_is_taken_back(guarded, provider, ask, monkeypatch):
    monkeypatch.setattr(provider, "max_output", 100)
    with tailstop.run("support", max_usd=0.05):
        assert ask().choices[0].finish_reason == "stop"
    assert provider.requests[0].limit > 100
    assert provider.requests[-1].limit in (None, 100)


def test_a_bedrock_request_is_signed_after_it_is_edited(guarded, provider):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    with tailstop.run("support", max_usd=0.05):
        CALLS["converse"](provider.url)
    (sent,) = provider.requests
    signed = sent.headers["Authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    again = AWSRequest("POST", provider.url + sent.path, {name: sent.headers[name] for name in signed}, sent.body)
    again.context["timestamp"] = sent.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials("dummy", "dummy"), "bedrock", "us-east-1")
    signature = signer.signature(signer.string_to_sign(again, signer.canonical_request(again)), again)
    assert sent.limit
    assert sent.headers["Authorization"].endswith(signature)


def test_a_transport_of_the_applications_own_is_guarded(guarded, ask):
    body = ask().model_dump()
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, json=body))
    client = openai.OpenAI(http_client=httpx2.Client(transport=transport))
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=1):
        assert client.chat.completions.create(**CHAT).id == body["id"]
        client.chat.completions.create(**CHAT)


def test_other_requests_are_no_steps_and_pass_a_spent_run(guarded, provider, client, ask):
    with tailstop.run("support", max_steps=1):
        ask()
        assert client.models.list().data
        assert client.responses.input_tokens.count(model="gpt-4.1", input="Hi").input_tokens
    assert len(guarded.steps()) == 1


def test_a_websocket_that_cannot_be_metered_is_refused_under_a_ceiling_only(guarded, provider):
    live = f"ws://127.0.0.1:{provider.port}/ws/GenerativeService.BidiGenerateContent"
    with tailstop.run("support"), websockets.sync.client.connect(live):
        pass
    with tailstop.run("support", max_usd=1):
        with pytest.raises(tailstop.Refused, match="WebSocket"), websockets.sync.client.connect(live):
            pass
        with websockets.sync.client.connect(f"ws://127.0.0.1:{provider.port}/prices") as other:
            other.send("ping")
            assert other.recv() == "ping"
    assert len(provider.requests) == 2


@pytest.mark.parametrize("name", ["gemini", "gemini_async", "converse", "chat"])
def test_routing_reaches_a_model_that_the_address_names(name, guarded, provider):
    routing = tailstop.Routing(
        agents={"clerk": "cheap-model"}, escalation=tailstop.Escalation(model="strong-model", max_usd=2)
    )
    with tailstop.run("support", policy=tailstop.Policy(routing=routing)) as run, tailstop.agent("clerk"):
        CALLS[name](provider.url)
        with run.blocked("two attempts failed"):
            CALLS[name](provider.url)
    assert [request.model for request in provider.requests] == ["cheap-model", "strong-model"]


@pytest.mark.parametrize("name", ["chat", "chat_stream", "messages_async_stream", "gemini_async"])
def test_a_reply_that_the_budget_cut_short_is_never_a_normal_answer(name, guarded, provider):
    provider.script = Reply(LONG, output_tokens=30_000)
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_usd=0.004):
        CALLS[name](provider.url)
        pytest.fail("it passed for an answer")
    assert 0 < provider.bill_usd <= 0.004


def test_a_background_response_is_one_step_however_often_it_is_fetched(guarded, client):
    with tailstop.run("support"):
        queued = client.responses.create(model="gpt-4.1", input="Hi", background=True)
        for _ in range(3):
            client.responses.retrieve(queued.id)
    assert values(guarded.steps(), "tailstop.cost.estimated") == [None]


def test_a_stream_that_is_open_at_a_shutdown_still_reaches_the_application_whole(guarded, provider, ask):
    provider.script = Reply("word " * 40)
    chunks = iter(ask(stream=True))
    first = next(chunks)

    tailstop.shutdown()

    assert "".join(chunk.choices[0].delta.content or "" for chunk in (first, *chunks)) == "word " * 40


def test_a_killed_async_stream_that_nobody_reads_is_hung_up(guarded, provider, caplog):
    provider.script = Reply("word " * 40, stall_after=3)

    async def main():
        async with openai.AsyncOpenAI() as client, tailstop.run("support", id="job"):
            stream = await client.chat.completions.create(model="gpt-4.1", messages=QUESTION, stream=True)
            runtime().ledger.do(Kill("job"))
            await asyncio.to_thread(eventually, lambda: provider.disconnects)
            await stream.close()

    with pytest.raises(tailstop.RunKilled):
        asyncio.run(main())
    assert "Traceback" not in caplog.text
