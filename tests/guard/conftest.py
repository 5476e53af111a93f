import pytest

from tests.guard.driver import Agent
from tests.support.provider import Provider


@pytest.fixture(scope="package")
def shared_provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def provider(shared_provider):
    shared_provider.reset()
    shared_provider.max_output = 32_768
    return shared_provider


@pytest.fixture
def agent(home, provider):
    with Agent(home, provider) as made:
        yield made
