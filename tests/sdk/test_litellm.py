import asyncio
import contextlib

import pytest

import tailstop
from tests.sdk.harness import QUESTION, values
from tests.support.provider import Reply, in_turn

pytestmark = pytest.mark.filterwarnings("ignore:.*ReadOnly", "ignore:The opentelemetry")


@pytest.fixture
def litellm(provider):
    import litellm  # only now: the settings that keep it from fetching prices are a fixture's

    return litellm


def routes(provider):
    return [
        {"model": "openai/gpt-4.1", "api_base": f"{provider.url}/v1"},
        {"model": "anthropic/claude-haiku-4-5", "api_base": provider.url, "max_tokens": 500},
        {"model": "gemini/gemini-2.5-flash", "api_base": f"{provider.url}/v1beta"},
    ]


def test_each_call_is_one_exact_step(guarded, provider, litellm):
    provider.script = Reply(input_tokens=300, output_tokens=20)

    async def stream(route):
        return [chunk async for chunk in await litellm.acompletion(messages=QUESTION, stream=True, **route)]

    with tailstop.run("support", max_usd=5) as run:
        for route in routes(provider):
            assert litellm.completion(messages=QUESTION, **route).choices[0].message.content
            assert asyncio.run(stream(route))
    assert provider.calls == 6
    assert values(guarded.steps(), "tailstop.run.id") == [run.id] * 6
    assert values(guarded.steps(), "gen_ai.usage.input_tokens") == [300] * 6


@pytest.mark.parametrize("way", ["completion", "acompletion"])
def test_a_kill_passes_the_routers_retries_and_fallbacks(way, guarded, provider, litellm):
    provider.script = in_turn(Reply(), Reply("Down.", status=500))
    models = [
        {"model_name": name, "litellm_params": route} for name, route in zip("abc", routes(provider), strict=True)
    ]
    router = litellm.Router(models, fallbacks=[{"a": ["b", "c"]}], num_retries=0, disable_cooldowns=True)
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=2):
        for _ in range(5):
            with contextlib.suppress(Exception):
                result = getattr(router, way)(model="a", messages=QUESTION)
                asyncio.run(result) if way == "acompletion" else None
        pytest.fail("the kill was swallowed")
    assert provider.calls == 2


def test_a_call_that_its_rust_core_would_send_is_refused_under_a_ceiling(guarded, provider, litellm):
    with tailstop.run("support", max_usd=5), pytest.raises(tailstop.Refused, match="Rust"):
        asyncio.run(litellm.anthropic.messages.acreate(messages=QUESTION, **routes(provider)[1]))
    assert provider.calls == 0
