import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from tailstop.config.file import ConfigError, parse
from tailstop_cli.main import main
from tests.gateway.conftest import HELD_KEY, config_for
from tests.support.gateway import Gateway

AGENT_TOKEN = "agent-token-0123456789"
TOKENS = {"TAILSTOP_AGENT_TOKEN": AGENT_TOKEN, "TAILSTOP_ADMIN_TOKEN": "admin-token-0123456789"}


def test_another_address_than_loopback_needs_tokens(home):
    result = CliRunner().invoke(main, ["gateway", "--host", "0.0.0.0", "--port", "0"])
    assert result.exit_code == 1
    assert "TAILSTOP_AGENT_TOKEN" in result.output


def test_with_tokens_each_caller_shows_one_and_no_provider_sees_it(home, provider):
    as_key = {"Authorization": f"Bearer {AGENT_TOKEN}"}
    with Gateway(home, config_for(provider), env={**TOKENS, "HELD_KEY": HELD_KEY}) as gateway:
        assert gateway.chat().status == 401
        assert gateway.chat(token="not-the-token").status == 401
        assert gateway.chat(headers=as_key).status == 401
        assert gateway.chat(path="/elsewhere/v1/chat/completions").status == 401
        assert gateway.chat(token=AGENT_TOKEN, headers={"Host": "gateway.internal"}).status == 200
        assert gateway.chat(path="/held/v1/chat/completions", headers=as_key).status == 200
    assert provider.calls == 2
    assert not any(AGENT_TOKEN in str(request.headers) for request in provider.requests)


def test_a_ledger_that_does_not_answer_holds_up_no_other_request(home, provider):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as callers:
        silent.settimeout(30)
        env = {"TAILSTOP_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with Gateway(home, provider.config, env=env) as gateway:
            waiting = callers.submit(gateway.chat, run="waiting", max_usd=1)
            with silent.accept()[0]:
                assert gateway.request("GET", "/openai/v1/models", timeout=3).status == 200
                assert not waiting.done()
    assert provider.calls == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("name: a/b, api: openai, url: 'http://localhost'", "part of a URL"),
        ("name: healthz, api: openai, url: 'http://localhost'", "choose another name"),
        ("name: a, api: cohere, url: 'http://localhost'", "cohere"),
        ("name: a, api: openai, url: 'localhost:8080'", "url must look like"),
        ("name: a, api: openai, url: 'http://me:secret@localhost'", "use api_key_env"),
        ("name: a, api: openai, url: 'http://localhost?key=1'", "must end with its path"),
        ("name: a, api: openai, url: 'http://localhost', api_key_env: sk-123", "not the key itself"),
        ("name: a, api: openai, url: 'http://localhost', api_key_header: X-Key", "needs api_key_env"),
    ],
)
def test_a_bad_upstream_is_named_with_its_cause(fields, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(f"upstreams:\n  - {{{fields}}}")
