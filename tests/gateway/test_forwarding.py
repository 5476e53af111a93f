import gzip
import http.client
import json
import subprocess
import threading

import pytest
import urllib3

from tests.gateway.conftest import HELD_KEY, config_for
from tests.support.gateway import CHAT, chat_body
from tests.support.provider import Reply
from tests.support.waiting import eventually


def as_typed(gateway, method, target, headers=None):
    """urllib3 would tidy the path."""
    connection = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    connection.request(method, target, headers={"Host": "localhost", **(headers or {})})
    with connection.getresponse() as response:
        answer = response.status, response.read()
    connection.close()
    return answer


def test_a_request_and_its_reply_pass_untouched(gateway, provider, books, run_id):
    provider.script = Reply(headers={"X-Ratelimit-Remaining-Tokens": "77", "Set-Cookie": "a=b"})
    body = b'{ "model":"gpt-4.1",\n "messages":[{"role":"user","content":"caf\\u00e9"}], "new_field": 1.50}'
    sent = {"Authorization": "Bearer mine", "OpenAI-Beta": "x=1", "Content-Type": "application/json"}
    for _ in range(2):
        reply = gateway.request("POST", f"{CHAT}?a=b%2Fc&d", body=body, headers={**sent, "X-Tailstop-Run": run_id})
    direct = urllib3.request("POST", f"{provider.url}/v1/chat/completions?a=b%2Fc&d", body=body, headers=sent)

    _, through, straight = provider.requests
    assert (through.path, through.body) == (straight.path, body)
    assert sorted(through.headers.items()) == sorted(straight.headers.items())
    assert set(map(str.lower, reply.headers)) == set(map(str.lower, direct.headers))
    assert reply.headers["X-Ratelimit-Remaining-Tokens"] == "77"
    assert reply.data == direct.data.replace(straight.answer.id.encode(), through.answer.id.encode())
    assert books.run(run_id).spent.nanos == round(2 * through.answer.cost_usd * 1e9)


def test_a_providers_error_passes_untouched_and_is_free(gateway, provider, books, run_id):
    provider.script = Reply(status=429, body={"error": {"message": "Slow down"}}, headers={"Retry-After": "7"})
    reply = gateway.chat(run=run_id)
    assert (reply.status, reply.headers["Retry-After"], reply.json()) == (429, "7", provider.script.body)
    assert (books.run(run_id).spent.steps, books.run(run_id).spent.nanos) == (1, 0)


def test_a_redirect_is_not_followed(gateway, provider):
    provider.script = Reply(status=307, headers={"Location": f"{provider.url}/v1/models"})
    assert gateway.chat().status == 307
    assert len(provider.requests) == 1


def test_a_stream_is_not_buffered(gateway, provider, books, run_id):
    provider.script = Reply(text="first second third", stall_after=2, gate=threading.Event())
    reply = gateway.chat(run=run_id, stream=True)
    seen = b""
    while b"first" not in seen:
        seen += reply.read1()
    provider.script.gate.set()
    seen += reply.read()
    assert seen.endswith(b"data: [DONE]\n\n")
    assert b"prompt_tokens" not in seen
    assert books.run(run_id).spent.nanos == round(provider.bill_usd * 1e9)


@pytest.mark.parametrize("stream", [False, True])
def test_compressed_requests_and_replies_are_metered(gateway, provider, books, run_id, stream):
    provider.script = Reply(gzip=True)
    body = gzip.compress(json.dumps(chat_body(stream=stream)).encode())
    headers = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip", "X-Tailstop-Run": run_id}
    reply = gateway.request("POST", CHAT, body=body, headers=headers)
    assert b"provider." in reply.data
    assert books.run(run_id).spent.nanos == round(provider.bill_usd * 1e9)


def test_a_body_that_is_not_what_it_claims_is_refused(gateway, provider):
    reply = gateway.request("POST", CHAT, body=b"plain text" * 9, headers={"Content-Encoding": "gzip"})
    assert (reply.status, provider.requests) == (400, [])


def test_a_request_past_the_limit_is_refused_before_it_is_read(gateway):
    status, body = as_typed(gateway, "POST", CHAT, {"Content-Length": str(129 << 20)})
    assert status == 413
    assert b"128 MiB" in body


def test_free_routes_pass_through(gateway, provider):
    assert gateway.request("GET", "/nested/models").json()["data"][0]["id"] == "gpt-4.1"
    assert gateway.request("DELETE", "/openai/v1/files/ft%2Fone").status == 404
    assert [request.path for request in provider.requests] == ["/team/v1/models", "/v1/files/ft%2Fone"]


@pytest.mark.parametrize(
    "target",
    [
        "/nested/../admin",
        "/nested/%2e%2e/admin",
        "/nested/%252e%252e/admin",
        "/nested/..%2fadmin",
        "/nested/..\\admin",
        "/nested/..;/admin",
        "/nested/chat/completions%3F/count_tokens",
        "/t/run=a/../openai/v1/models",
        "/nested@{provider}/v1/models",
        "//{provider}/v1/models",
        "http://{provider}/v1/models",
        "/elsewhere/v1/models",
        "/",
    ],
)
def test_only_configured_upstreams_are_reached(gateway, provider, target):
    status, body = as_typed(gateway, "GET", target.format(provider=f"127.0.0.1:{provider.port}"))
    assert status in (400, 404)
    assert json.loads(body)["error"]["message"].startswith("Tailstop gateway: ")
    assert provider.requests == []


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://shop.example"}, {"Host": "shop.example"}, {"Sec-Fetch-Site": "cross-site"}]
)
def test_a_web_page_cannot_spend(gateway, provider, headers):
    assert gateway.chat(path="/held/v1/chat/completions", headers=headers).status == 403
    assert provider.requests == []


@pytest.mark.parametrize(
    ("upstream", "header", "value"),
    [
        ("held", "Authorization", f"Bearer {HELD_KEY}"),
        ("held-anthropic", "X-Api-Key", HELD_KEY),
        ("held-gemini", "X-Goog-Api-Key", HELD_KEY),
        ("held-azure", "Api-Key", HELD_KEY),
    ],
)
def test_a_held_key_replaces_the_callers(gateway, provider, upstream, header, value):
    mine = {"Authorization": "Bearer mine", "X-Api-Key": "mine", "X-Goog-Api-Key": "mine"}
    gateway.request("GET", f"/{upstream}/v1/models?key=mine&page=2", headers=mine)
    [request] = provider.requests
    assert (request.headers[header], request.path) == (value, "/v1/models?page=2")
    assert "mine" not in str(request.headers)


def test_a_held_key_mints_no_others(gateway, provider):
    assert gateway.request("POST", "/held/v1/realtime/client_secrets", json={}).status == 403
    assert provider.requests == []


def test_a_missing_key_is_named(gateway, provider):
    reply = gateway.chat(path="/keyless/v1/chat/completions")
    assert "NOT_SET_ANYWHERE" in reply.json()["error"]["message"]
    assert (reply.headers["x-should-retry"], provider.requests) == ("false", [])


def test_no_key_is_written_down(gateway, provider, books, run_id):
    key = "a-callers-own-key-0123456789"
    for path in (CHAT, "/held/v1/chat/completions", "/closed/v1/chat/completions", CHAT, CHAT):
        reply = gateway.chat(path=f"{path}?key={key}", headers={"Authorization": key}, run=run_id, max_steps=4)
        assert key.encode() not in reply.data
    assert books.run(run_id).kill
    # Another process reads them, as closing the ledger's file in this one would drop the locks of `books`.
    written = subprocess.run(["grep", "-rah", "", gateway.home], capture_output=True).stdout
    assert run_id.encode() in written
    assert key.encode() not in written
    assert HELD_KEY.encode() not in written


def test_a_changed_file_takes_effect_without_a_restart(gateway, provider):
    path = "/added/v1/chat/completions"
    assert gateway.chat(path=path).status == 404
    gateway.configure(config_for(provider).replace("name: nested", "name: added"))
    try:
        eventually(lambda: gateway.chat(path=path).status == 200)
        gateway.configure("upstreams: [{name: added, api: openai, url: nowhere}]")
        assert gateway.chat(path=path).status == 200
    finally:
        gateway.configure(config_for(provider))
    assert "url must look like" in gateway.log.read_text()


def test_anthropics_messages_are_found_and_metered_without_v1(gateway, provider, books, run_id):
    body = {"model": "claude-haiku-4-5", "max_tokens": 50, "messages": [{"role": "user", "content": "Hello"}]}
    assert gateway.chat(body, path="/anthropic/messages", run=run_id).status == 200
    assert provider.requests[0].path == "/v1/messages"
    assert books.run(run_id).spent.nanos == round(provider.bill_usd * 1e9) > 0
