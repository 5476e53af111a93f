import openai
import pytest

import tailstop
from tests.sdk.harness import QUESTION, Guarded
from tests.support.provider import Provider


@pytest.fixture(scope="package")
def shared_provider():
    with Provider() as started:
        yield started


@pytest.fixture
def provider(shared_provider, monkeypatch):
    shared_provider.reset()
    for name, value in shared_provider.environment.items():
        monkeypatch.setenv(name, value)
    return shared_provider


@pytest.fixture
def guarded(home, provider):
    yield Guarded(home)
    tailstop.shutdown()


@pytest.fixture(scope="package")
def client(shared_provider):
    with openai.OpenAI(base_url=f"{shared_provider.url}/v1", api_key="dummy") as made:
        yield made


@pytest.fixture
def ask(client):
    def call(text=None, **options):
        messages = [{"role": "user", "content": text}] if text else QUESTION
        return client.chat.completions.create(model="gpt-4.1", messages=messages, **options)

    return call
