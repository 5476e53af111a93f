"""The pytest fixture. pytest loads this by itself wherever Tailstop is installed."""

import os
from collections.abc import Iterator

import pytest

from tailstop.sdk import runtime
from tailstop.testing.model import ScriptedModel
from tailstop.testing.sandbox import Sandbox


@pytest.fixture
def tailstop_sandbox(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Sandbox]:
    """Tailstop with an empty home and configuration, and webhooks that stay in the test."""
    was_on = runtime.is_on()
    with pytest.MonkeyPatch.context() as patch, Sandbox(tmp_path_factory.mktemp("tailstop")) as sandbox:
        for name in [name for name in os.environ if name.startswith("TAILSTOP_")]:
            patch.delenv(name)
        for name, value in sandbox.environment.items():
            patch.setenv(name, value)
        runtime.init()
        yield sandbox
        runtime.shutdown()
    if was_on:
        runtime.switch_on()


@pytest.fixture
def scripted_model(tailstop_sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch) -> Iterator[ScriptedModel]:
    """The sandbox, with OpenAI's and Anthropic's clients pointed at a scripted model. Make the clients in the test."""
    with ScriptedModel() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.base_url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model.url)
        for name in ("OPENAI_API_BASE", "ANTHROPIC_API_URL"):  # LangChain would prefer these
            monkeypatch.delenv(name, raising=False)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, "scripted")
        yield model
