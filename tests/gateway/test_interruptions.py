import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest
import urllib3

from tests.support.gateway import CHAT, Books, Gateway, chat_body
from tests.support.provider import Reply
from tests.support.waiting import eventually

LONG = "word " * 400


def test_a_caller_that_leaves_before_the_reply_cancels_the_call(gateway, provider, books, run_id):
    provider.script = Reply(gate=threading.Event())
    body = json.dumps(chat_body())
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nX-Tailstop-Run: {run_id}\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection(("127.0.0.1", urllib3.util.parse_url(gateway.url).port)) as caller:
        caller.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert caller.recv(100).startswith(b"HTTP/1.1 100 ")
        caller.sendall(body.encode())
        eventually(lambda: provider.in_flight)
    eventually(lambda: provider.disconnects)
    assert books.settled(run_id).spent.nanos > 0


def test_a_caller_that_leaves_a_stream_cancels_it_and_pays_for_what_it_got(gateway, provider, books, run_id):
    provider.script = Reply(text=LONG, stall_after=301)
    reply = gateway.chat(run=run_id, stream=True)
    seen = b""
    while seen.count(b"word") < 300:
        seen += reply.read1()
    reply.close()
    eventually(lambda: provider.disconnects)
    assert books.settled(run_id).spent.tokens >= 300


def open_chat(gateway, headers):
    client = openai.OpenAI(base_url=f"{gateway.url}/openai/v1", default_headers=headers)
    return client.chat.completions.create(**chat_body(), stream=True)


def open_messages(gateway, headers):
    client = anthropic.Anthropic(base_url=f"{gateway.url}/anthropic", default_headers=headers)
    return client.messages.create(**chat_body(model="claude-sonnet-4-5"), max_tokens=900, stream=True)


@pytest.mark.parametrize(
    ("opener", "reply"),
    [
        (open_chat, Reply(text=LONG, stall_after=3)),
        (open_chat, Reply(text=LONG, chunk_delay=0.05)),
        (open_messages, Reply(text=LONG, stall_after=4)),
    ],
)
def test_a_kill_cuts_a_stream_with_an_error_that_the_sdk_raises(gateway, provider, books, run_id, opener, reply):
    provider.script = reply
    stream = opener(gateway, {"X-Tailstop-Run": run_id})
    next(stream)
    books.kill(run_id)
    with pytest.raises((openai.APIError, anthropic.APIError), match="Stopped by the test"):
        list(stream)
    eventually(lambda: provider.disconnects)
    assert books.settled(run_id).spent.nanos > 0


@pytest.mark.parametrize("reply", [Reply(gate=threading.Event()), Reply(stall_after=1)])
def test_a_deadline_ends_a_hang(gateway, provider, books, run_id, reply):
    provider.script = reply
    try:
        assert "budget of 0.3 s" in gateway.chat(run=run_id, max_seconds=0.3).json()["error"]["message"]
    except urllib3.exceptions.ProtocolError:
        assert reply.stall_after, "only a reply that has begun is broken off"
    assert books.settled(run_id).kill
    eventually(lambda: provider.disconnects == provider.calls)


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_reply_reaches_the_caller_broken_and_is_charged(gateway, provider, books, run_id, stream):
    provider.script = Reply(break_after=1)
    reply = gateway.chat(run=run_id, stream=stream)
    if stream:
        with pytest.raises(urllib3.exceptions.ProtocolError):
            reply.read()
    else:
        assert reply.status == 502 and "broke" in reply.json()["error"]["message"]
    assert books.settled(run_id).spent.nanos > 0


def test_an_upstream_that_is_down_costs_nothing(gateway, books, run_id):
    reply = gateway.chat(path="/closed/v1/chat/completions", run=run_id)
    assert reply.status == 502
    assert 'upstream "closed" cannot be reached' in reply.json()["error"]["message"]
    assert books.settled(run_id).spent.nanos == 0


def test_a_silent_upstream_times_out_and_may_have_billed(gateway, provider, books, run_id):
    provider.script = Reply(gate=threading.Event())
    assert gateway.chat(path="/impatient/v1/chat/completions", run=run_id).status == 504
    assert books.settled(run_id).spent.nanos > 0


def test_sigterm_lets_calls_end_and_a_second_settles_the_rest(home, provider):
    finishing = Reply(gate=threading.Event())
    provider.script = lambda request: finishing if b"finish" in request.body else Reply(gate=threading.Event())
    with Gateway(home, provider.config) as gateway, ThreadPoolExecutor() as callers, Books(home) as books:
        finished, cut = (callers.submit(gateway.chat, chat_body(name), run=name) for name in ("finish", "cut"))
        eventually(lambda: provider.in_flight == 2)
        gateway.process.send_signal(signal.SIGTERM)
        eventually(lambda: not accepts_connections(gateway))
        finishing.gate.set()
        assert finished.result().status == 200
        gateway.process.send_signal(signal.SIGTERM)
        assert gateway.process.wait(30) == 0
        assert cut.exception()
        assert (books.run("cut").spent.steps, books.run("cut").held.tokens) == (1, 0)


def accepts_connections(gateway):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urllib3.util.parse_url(gateway.url).port)) == 0
