import pytest

from tests.support.gateway import Books, Gateway
from tests.support.provider import Provider
from tests.support.waiting import free_port

HELD_KEY = "the-key-that-only-the-gateway-has"


def config_for(provider):
    return f"""{provider.config}
  - {{name: nested, api: openai, url: "{provider.url}/team/v1/"}}
  - {{name: held, api: openai, url: "{provider.url}", api_key_env: HELD_KEY}}
  - {{name: held-anthropic, api: anthropic, url: "{provider.url}", api_key_env: HELD_KEY}}
  - {{name: held-gemini, api: gemini, url: "{provider.url}", api_key_env: HELD_KEY}}
  - {{name: held-azure, api: azure, url: "{provider.url}", api_key_env: HELD_KEY}}
  - {{name: keyless, api: openai, url: "{provider.url}", api_key_env: NOT_SET_ANYWHERE}}
  - {{name: impatient, api: openai, url: "{provider.url}", timeout_seconds: 0.1}}
  - {{name: closed, api: openai, url: "http://127.0.0.1:{free_port()}"}}
budgets:
  - {{name: two-steps, task: short, max_steps: 2}}
  - {{name: one-dollar, task: dollar, max_usd: 1}}
  - {{name: team-steps, per: team, every: month, max_steps: 2}}
policies:
  - task: routed
    states: {{lookup: {{tools: [find]}}, billing: {{tools: [refund]}}}}
    delegation: {{max_depth: 1}}
    routing:
      model: gemini-2.5-flash
      agents: {{clerk: gemini-2.5-flash-lite}}
      escalation: {{model: gemini-2.5-pro, max_usd: 5}}
"""


@pytest.fixture(scope="package")
def shared_provider():
    with Provider() as started:
        yield started


@pytest.fixture
def provider(shared_provider):
    shared_provider.reset()
    return shared_provider


@pytest.fixture(scope="package")
def gateway(shared_provider, tmp_path_factory):
    home = tmp_path_factory.mktemp("gateway")
    with Gateway(home, config_for(shared_provider), env={"HELD_KEY": HELD_KEY}) as started:
        yield started


@pytest.fixture(scope="package")
def books(gateway):
    with Books(gateway.home) as opened:
        yield opened
