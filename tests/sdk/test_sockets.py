"""Model calls over WebSockets, through the real SDKs: guarded in the process, at the gateway, or by both."""

import asyncio
import contextlib
import json

import agents
import openai
import pytest
import websockets.sync.client
from agents.realtime import RealtimeAgent, RealtimeRunner
from websockets.exceptions import ConnectionClosed

import tailstop
from tests.support.gateway import Books, Gateway
from tests.support.provider import Reply
from tests.support.socket_provider import SILENCE, SPEECH, SocketProvider
from tests.support.waiting import eventually

ENDS = ("response.completed", "response.incomplete", "response.done", "error")


@pytest.fixture(scope="module")
def shared_sockets():
    with SocketProvider() as started:
        yield started


@pytest.fixture
def sockets(shared_sockets):
    shared_sockets.reset()
    return shared_sockets


@pytest.fixture(scope="module")
def gateway(shared_sockets, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway"), shared_sockets.config) as started:
        yield started


class Place:
    """Where the guard is, with a client and a run under these ceilings."""

    def __init__(self, where, sockets, gateway, run_id):
        self.where, self.sockets, self.gateway, self.run_id = where, sockets, gateway, run_id

    @contextlib.contextmanager
    def run(self, kind=openai.OpenAI, **ceilings):
        named = "".join(f",{name.replace('_', '-')}={value}" for name, value in ceilings.items())
        url = {
            "sdk": self.sockets.url,
            "gateway": f"{self.gateway.url}/t/run={self.run_id}{named}/openai",
            "both": f"{self.gateway.url}/openai",
        }[self.where]
        client = kind(base_url=f"{url}/v1", websocket_base_url=f"ws{url[4:]}/v1", api_key="dummy")
        block = contextlib.nullcontext() if self.where == "gateway" else tailstop.run("job", id=self.run_id, **ceilings)
        with contextlib.suppress(tailstop.RunKilled), block:
            yield client

    def settled(self, steps):
        with Books(self.gateway.home) as books:
            return books.settled(self.run_id, steps)

    def kill(self):
        with Books(self.gateway.home) as books:
            books.kill(self.run_id)

    def assert_cost_is_bill(self):
        steps = len(self.sockets.charges)
        spent = self.settled(steps).spent
        assert (spent.steps, spent.nanos / 1e9) == (steps, pytest.approx(self.sockets.bill_usd))


@pytest.fixture(params=["sdk", "gateway", "both"])
def place(request, sockets, gateway, run_id, monkeypatch):
    monkeypatch.setenv("TAILSTOP_HOME", str(gateway.home))
    tailstop.shutdown()
    yield Place(request.param, sockets, gateway, run_id)
    tailstop.shutdown()


only_alone = pytest.mark.parametrize("place", ["sdk", "gateway"], indirect=True)
only_sdk = pytest.mark.parametrize("place", ["sdk"], indirect=True)


def until(connection, kinds=ENDS):
    while (event := connection.recv()).type not in kinds:
        pass
    return event


def speak(connection):
    connection.input_audio_buffer.append(audio=SPEECH)
    connection.input_audio_buffer.append(audio=SILENCE)


def talk_until_stopped(connection):
    """The events that it got."""
    events = []
    with contextlib.suppress(ConnectionClosed):
        for _ in range(50):
            speak(connection)
            events.append(until(connection))
    with contextlib.suppress(ConnectionClosed):
        events.append(until(connection))
    return events


def test_responses_stay_under_a_ceiling_and_end_in_an_error_event(place, sockets):
    sockets.wants, previous = 3000, None
    with place.run(max_usd=0.2) as client, client.responses.connect() as connection:
        for number in range(50):
            connection.response.create(model="gpt-4.1", input=f"Chapter {'x' * number}", previous_response_id=previous)
            if (event := until(connection)).type == "error":
                break
            previous = event.response.id
    assert (event.type, event.status, event.error.code) == ("error", 429, "insufficient_quota")
    assert 0.15 < sockets.bill_usd <= 0.2
    place.assert_cost_is_bill()


def test_async_responses_in_lanes_are_each_counted(place, sockets):
    async def work(client):
        async with client.responses.connect() as connection:
            for lane in "abc":
                await connection.send({"type": "response.create", "model": "gpt-4.1", "input": lane, "stream_id": lane})
            ends = {}
            while len(ends) < 3:
                if (event := await connection.recv()).type in ENDS:
                    ends[event.stream_id] = event.type
            await connection.send({"type": "response.create", "model": "gpt-4.1", "input": "d", "stream_id": "d"})
            return ends, await connection.recv()

    with place.run(openai.AsyncOpenAI, max_steps=3) as client:
        ends, refusal = asyncio.run(work(client))
    assert ends == dict.fromkeys("abc", "response.completed")
    assert (refusal.type, refusal.stream_id, sockets.calls) == ("error", "d", 3)
    place.assert_cost_is_bill()


def test_a_rejected_request_costs_nothing_and_a_rejected_limit_is_taken_back(place, sockets):
    sockets.largest_limit = 4096
    with place.run(max_usd=0.5) as client, client.responses.connect() as connection:
        connection.response.create(model="gpt-4.1", input="Hello")
        assert until(connection).type == "response.completed"
        connection.response.create(model="gpt-4.1", input="Again", previous_response_id="resp_gone")
        assert until(connection).error.code == "previous_response_not_found"
    assert place.settled(1).spent.nanos / 1e9 == pytest.approx(sockets.bill_usd)


@only_alone
def test_a_kill_cuts_a_silent_response(place, sockets):
    sockets.stalls = True
    with place.run() as client, client.responses.connect() as connection:
        connection.response.create(model="gpt-4.1", input="Think hard")
        until(connection, ["response.created"])
        place.kill()
        message = until(connection).error.message
        with pytest.raises(ConnectionClosed):
            connection.recv()
    assert "Stopped by the test" in message
    assert place.settled(1).spent.nanos > 0


@only_sdk
def test_a_program_that_ignores_the_error_event_is_stopped(place, sockets):
    asked = 0
    with place.run(max_steps=1) as client, client.responses.connect() as connection:
        while (asked := asked + 1) < 50:
            with contextlib.suppress(Exception):
                connection.response.create(model="gpt-4.1", input="Hello")
                until(connection)
    assert (sockets.calls, asked < 5) == (1, True)


def test_responses_to_speech_are_admitted_before_they_start(place, sockets):
    with place.run(max_usd=0.3) as client, client.realtime.connect(model="gpt-realtime") as connection:
        connection.session.update(session={"type": "realtime", "instructions": "Be brief."})
        shown = until(connection, ["session.updated"]).session
        eventually(lambda: len(sockets.sent("session.update")) > 1)
        events = talk_until_stopped(connection)
    assert shown.audio.input.turn_detection.create_response
    assert [event.error.code for event in events if event.type == "error"] == ["insufficient_quota"]
    assert len(sockets.sent("response.create")) == sockets.calls > 2
    assert 0.2 < sockets.bill_usd <= 0.3
    place.assert_cost_is_bill()


def test_recorded_speech_that_follows_the_settings_at_once_is_admitted_first(place, sockets):
    audio = {"input": {"turn_detection": {"type": "server_vad", "silence_duration_ms": 200}}}
    with place.run(max_usd=0.1) as client, client.realtime.connect(model="gpt-realtime") as connection:
        connection.session.update(session={"type": "realtime", "audio": audio})
        talk_until_stopped(connection)
    assert len(sockets.sent("response.create")) == sockets.calls > 1
    assert 0.05 < sockets.bill_usd <= 0.1


@only_alone
def test_push_to_talk_stays_as_the_caller_set_it(place, sockets):
    with place.run(max_usd=1) as client, client.realtime.connect(model="gpt-realtime") as connection:
        connection.session.update(session={"type": "realtime", "audio": {"input": {"turn_detection": None}}})
        speak(connection)
        connection.input_audio_buffer.commit()
        connection.response.create()
        assert until(connection).response.status == "completed"
    assert sockets.sent("session.update")[-1]["session"]["audio"] == {"input": {"turn_detection": None}}
    assert sockets.calls == 1
    place.assert_cost_is_bill()


@only_alone
def test_a_session_with_no_ceiling_is_untouched_and_charged_with_its_transcriptions(place, sockets):
    audio = {"input": {"transcription": {"model": "gpt-4o-mini-transcribe"}}}
    with place.run() as client, client.realtime.connect(model="gpt-realtime") as connection:
        connection.session.update(session={"type": "realtime", "audio": audio})
        for _ in range(3):
            speak(connection)
            assert until(connection).response.status == "completed"
    assert (len(sockets.received), len(sockets.charges)) == (7, 6)
    place.assert_cost_is_bill()


@only_alone
def test_a_response_that_the_server_starts_is_charged_even_when_refused(place, sockets):
    audio = {"input": {"turn_detection": {"type": "server_vad", "idle_timeout_ms": 9000}}}
    with place.run(max_steps=2) as client, client.realtime.connect(model="gpt-realtime") as connection:
        connection.session.update(session={"type": "realtime", "audio": audio})
        until(connection, ["session.updated"])
        events = talk_until_stopped(connection)
    assert [event.error.code for event in events if event.type == "error"] == ["insufficient_quota"]
    assert sockets.calls == 3
    place.assert_cost_is_bill()


@only_alone
def test_interrupted_responses_cost_nothing_and_kill_nothing(place, sockets):
    sockets.stalls = True
    with place.run(max_usd=1) as client, client.realtime.connect(model="gpt-realtime") as connection:
        for _ in range(5):
            connection.response.create()
            until(connection, ["response.created"])
            connection.response.cancel()
            assert until(connection).response.status == "cancelled"
    run = place.settled(5)
    assert (run.spent.nanos, run.kill) == (0, None)


@only_alone
def test_a_tool_loop_in_a_voice_session_is_nudged_and_then_killed(place, sockets):
    sockets.script, sockets.wants = Reply(tool_calls=[("find", {"order": 7})]), 20
    with place.run() as client, client.realtime.connect(model="gpt-realtime") as connection:
        for _ in range(50):
            connection.response.create()
            if (event := until(connection)).type == "error":
                break
            result = {"type": "function_call_output", "call_id": event.response.output[0].call_id, "output": "None."}
            connection.conversation.item.create(item=result)
    assert event.type == "error" and sockets.calls < 20
    assert "system" in [event["item"].get("role") for event in sockets.sent("conversation.item.create")]


@only_sdk
def test_the_agents_sdk_works_over_a_socket_until_its_ceiling(place, sockets):
    @agents.function_tool
    def find() -> str:
        return f"Page {'x' * sockets.calls}"

    sockets.script = Reply(tool_calls=[("find", {})])
    with place.run(openai.AsyncOpenAI, max_steps=3) as client:
        model = agents.OpenAIResponsesWSModel("gpt-4.1", client)

        async def work():
            try:
                await agents.Runner.run(agents.Agent("clerk", model=model, tools=[find]), "Find it")
            finally:
                await model.close()

        asyncio.run(work())
    assert sockets.calls == 3
    place.assert_cost_is_bill()


@only_sdk
def test_a_voice_agent_works_until_its_ceiling(place, sockets):
    async def work():
        config = {"api_key": "dummy", "url": f"ws{sockets.url[4:]}/v1/realtime?model=gpt-realtime"}
        settings = {"model_settings": {"model_name": "gpt-realtime"}, "tracing_disabled": True}
        async with await RealtimeRunner(RealtimeAgent("clerk"), config=settings).run(model_config=config) as session:
            await session.send_message("Hello")
            async for event in session:
                if event.type == "agent_end":
                    await session.send_audio(b"\1" * 96_000)
                    await session.send_audio(b"\0" * 24_000)

    with place.run(max_usd=0.25):
        asyncio.run(work())
    assert place.settled(1).kill
    assert sockets.calls > 2 and sockets.bill_usd <= 0.25
    place.assert_cost_is_bill()


@only_sdk
def test_a_metered_connection_behaves_as_the_library_does(place, sockets):
    with place.run(max_usd=1), websockets.sync.client.connect(f"ws{sockets.url[4:]}/v1/responses") as connection:
        with pytest.raises(TimeoutError):
            connection.recv(timeout=0)
        message = json.dumps({"type": "response.create", "model": "gpt-4.1", "input": "Hello"})
        connection.send([message[:9], message[9:]])
        assert json.loads("".join(connection.recv_streaming()))["type"] == "response.created"
        assert isinstance(connection.recv(decode=False), bytes)
    assert [json.loads(message)["type"] for message in connection] == ["response.completed"]
    place.assert_cost_is_bill()
