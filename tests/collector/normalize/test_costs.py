import json
import random
from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from tailstop.config.file import ConfigError, parse
from tailstop.core.events import Usage
from tailstop.core.prices import Price, Prices, Served
from tailstop.core.usage import COUNTS
from tests.collector.normalize.building import BEGAN_NS, agent, chat, new_trace, span, tool
from tests.collector.normalize.conftest import figures, read_all

TRACE = new_trace()
SONNET = "claude-sonnet-4-5"  # $3 in, $15 out, $0.30 read, $3.75 written, $6 written for an hour; double past 200,000


def call(tokens, more=None, config="", **options):
    return figures(chat(TRACE, 0, 1, tokens, more, **options), config=config)


def dollars(summary):
    return pytest.approx(summary.cost_nanos / 1e9)


def test_every_listed_model_at_every_host_has_the_lists_price():
    chance, prices, compared = random.Random(1), Prices(), 0
    for provider in get_snapshot().providers:
        for model in provider.models:
            if provider.find_model(model.id) is not model:  # its own id does not name it
                continue
            at = datetime(chance.choice([2025, 2026]), chance.randint(1, 12), 9, chance.randrange(24), 40, tzinfo=UTC)
            tier, size = chance.choice(["", "priority", "flex"]), chance.choice([900, 300_000])
            units = {f"{way}_{kind}_tokens": 50 for way in ("input", "output") for kind in ("audio", "image", "video")}
            units |= {"storage_searches": 3, "audio_seconds": 60, "input_audio_seconds": 60, "input_characters": 500}
            listed = model.get_prices(at)
            for more in {}, units:
                usage = Usage(size, 700, size // 3, size // 5, size // 10, 0 if more else 300, 2, more or None)
                if not any(vars(listed).get(key) for key in ("input_mtok", "output_mtok", "requests_kcount")):
                    usage = Usage(units=more)  # the list has no price for its tokens
                theirs = genai_prices.Usage(
                    **{name: getattr(usage, name) for name in COUNTS if name != "reasoning_tokens"},
                    **{f"cache_{kind}_read_tokens": 0 for kind in ("audio", "image", "video")},
                    **{"output_reasoning_tokens": usage.reasoning_tokens} | more,
                )
                bill = model.calc_price(
                    theirs, provider, genai_request_timestamp=at, price_context={"service_tier": tier}
                )
                ours = prices.cost(Served(model.id, "", provider.id, tier), usage, int(at.timestamp()) * 10**9)
                if bill.total_price:
                    assert ours.nanos == pytest.approx(float(bill.total_price) * 1e9, abs=4), (provider.id, model.id)
                    compared += 1
    assert compared > 4000


@pytest.mark.parametrize(("provider", "estimated"), [("groq", True), ("openai", False), ("", False)])
def test_a_makers_price_at_a_host_that_lacks_the_model_is_an_estimate(provider, estimated):
    assert Prices().cost(Served("gpt-4.1", provider=provider), Usage(1000), BEGAN_NS).estimated is estimated


@pytest.mark.parametrize(("stated", "usd"), [(0.375, 0.375), (0.6, 0.6), ("0.4875", 0.4875), (7, 0.375), ("?", 0.375)])
def test_claude_codes_own_figure_shows_how_long_its_cache_writes_live(stated, usd):
    event = {"model": SONNET, "input_tokens": 0, "cache_creation_tokens": 100_000, "cost_usd": stated}
    [step], _ = read_all(span(TRACE, 0, 1, event, name="claude_code.api_request"))
    assert step.cost_nanos / 1e9 == pytest.approx(usd)


def test_the_conventions_counts_of_media_have_their_own_rates():
    more = {"gen_ai.request.model": "gemini-3-pro-image-preview", "gen_ai.usage.image.output_tokens": 1000}
    [step], _ = read_all(
        span(TRACE, 0, 1, more | {"gen_ai.usage.input_tokens": 500, "gen_ai.usage.output_tokens": 1100})
    )
    assert step.cost_parts == (1_000_000, 0, 0, 121_200_000, 0)


def test_a_call_has_the_price_of_its_day():
    def cost(*day):
        return Prices().cost(Served("o3"), Usage(10**5, 0), int(datetime(*day, tzinfo=UTC).timestamp()) * 10**9).nanos

    assert (cost(2025, 5, 1), cost(2025, 7, 1)) == (10**9, 2 * 10**8)


@pytest.mark.parametrize(
    ("model", "provider"),
    [(SONNET, "Anthropic"), (SONNET, "strands-agents"), (SONNET, "openai"), (f"anthropic/{SONNET}-20250929", "")],
)
def test_the_model_decides_when_the_provider_is_misspelt_or_wrong(model, provider):
    tariff = Prices().tariff(Served(model, provider=provider), BEGAN_NS)
    assert (tariff.cost(Usage(1000, 0)).nanos, tariff.known) == (3_000_000, True)


@pytest.mark.parametrize(
    "key", ["cache_write.input_tokens", "cache_creation.input_tokens", "cache_creation_input_tokens"]
)
def test_cache_writes_count_under_each_of_their_names(key):
    run = call((1000, 0), {"gen_ai.usage.cache_read.input_tokens": 700, f"gen_ai.usage.{key}": 200}, model=SONNET)
    assert (run.input_tokens, run.cache_write_tokens) == (1000, 200)
    assert dollars(run) == (100 * 3 + 700 * 0.3 + 200 * 3.75) / 1e6


def test_an_input_count_smaller_than_the_cache_leaves_it_out():
    run = call((20, 80), {"gen_ai.usage.cache_read.input_tokens": 9000}, model=SONNET)
    assert (run.input_tokens, run.output_tokens) == (9020, 80)


@pytest.mark.parametrize(
    "more",
    [
        {"gen_ai.usage.reasoning.output_tokens": 100, "gen_ai.usage.total_tokens": 130},
        {"gen_ai.usage.total_tokens": 130},
        {
            "gen_ai.usage.raw": json.dumps(
                {"promptTokenCount": 10, "candidatesTokenCount": 20, "thoughtsTokenCount": 100}
            )
        },
    ],
)
def test_thoughts_that_the_output_count_leaves_out_are_billed(more):
    assert call((10, 20), more, model="gemini-2.5-flash").output_tokens == 120


def test_cache_writes_are_priced_by_lifetime_and_searches_are_charged():
    hour = "anthropic.usage.cache_creation.ephemeral_1h_input_tokens"
    assert dollars(call((10**5, 0), {"gen_ai.usage.cache_write.input_tokens": 10**5, hour: 10**5}, model=SONNET)) == 0.6
    raw = {
        "input_tokens": 0,
        "cache_creation_input_tokens": 180_000,
        "cache_creation": {"ephemeral_5m_input_tokens": 30_000, "ephemeral_1h_input_tokens": 0},
        "server_tool_use": {"web_search_requests": 5},
    }
    assert dollars(call(None, {"gen_ai.usage.raw": json.dumps(raw)}, model=SONNET)) == 0.18 * 3.75 + 0.05


def test_the_whole_prompt_sets_the_long_context_tier():
    run = call((250_000, 0), {"gen_ai.usage.cache_read.input_tokens": 240_000}, model=SONNET)
    assert dollars(run) == 0.144 + 0.06


@pytest.mark.parametrize(("served", "cost"), [("default", 0.1), ("flex", 0.05), ("priority", 0.2)])
def test_the_service_tier_that_was_served_is_priced(served, cost):
    tiers = {"openai.request.service_tier": "priority", "openai.response.service_tier": served}
    assert dollars(call((80_000, 0), tiers, model="gpt-5")) == cost


def test_compaction_is_billed_but_is_not_context():
    passes = [
        {"type": "compaction", "input_tokens": 150_000, "output_tokens": 3000},
        {"type": "message", "input_tokens": 20_000, "output_tokens": 1000},
    ]
    raw = {"input_tokens": 20_000, "output_tokens": 1000, "iterations": passes}
    run = call((20_000, 1000), {"gen_ai.usage.raw": json.dumps(raw)}, model=SONNET)
    assert (run.input_tokens, run.output_tokens, run.context_tokens) == (170_000, 4000, 20_000)


def test_an_unknown_model_is_estimated_until_the_user_prices_it():
    unknown = call((10**6, 0), model="team-chat")
    assert unknown.cost_nanos > 0 and unknown.cost_estimated
    aliased = call((10**6, 0), model="team-chat", config="prices: [{model: team-*, same_as: gpt-4.1}]")
    assert (aliased.cost_nanos, aliased.cost_estimated) == (2 * 10**9, False)
    free = call((10**6, 0), model="team-chat", config="prices: [{model: team-chat, input_mtok: 0, output_mtok: 0}]")
    assert (free.cost_nanos, free.cost_estimated) == (0, False)


def test_a_listed_model_without_token_prices_is_not_free():
    assert not Prices().tariff(Served("whisper-1"), BEGAN_NS).known


def test_the_users_price_for_the_requested_name_wins_over_the_list():
    config = "prices: [{model: ours, input_mtok: 1, output_mtok: 1}]"
    assert dollars(call((10**6, 0), {"gen_ai.response.model": "gpt-4.1"}, config, model="ours")) == 1


def test_tools_cost_what_the_user_says():
    prices = Prices([Price(tool="search*", per_call=0.01, per_mtok=2)])
    assert (prices.tool_cost("search_web", 500_000), prices.tool_cost("read")) == (1_010_000_000, 0)
    assert dollars(figures(tool(TRACE, 0, 1), config="prices: [{tool: search, per_call: 0.25}]")) == 0.25


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{model: a}", "needs same_as"),
        ("{model: a, same_as: gtp-4}", 'no price is known for "gtp-4"'),
        ("{model: a, input_mtok: -1, output_mtok: 1}", "input_mtok"),
        ("{tool: a, input_mtok: 1}", "does not apply to a tool"),
    ],
)
def test_a_bad_price_names_its_cause(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(f"prices: [{entry}]", "tailstop.yaml")


def test_rejected_calls_are_steps_that_cost_nothing():
    rejected = [chat(TRACE, at, at + 0.5, None, {"error.type": "429"}, failed=True) for at in range(5)]
    run = figures(*rejected, chat(TRACE, 6, 7, (500_000, 0)))
    assert (run.steps, run.errors, run.cost_nanos, run.cost_estimated) == (6, 5, 10**9, False)


def test_a_call_that_timed_out_is_estimated():
    run = call(None, {"error.type": "APITimeoutError"}, failed=True)
    assert run.cost_nanos > 0 and run.cost_estimated


def test_a_span_that_lost_its_counts_to_the_attribute_limit_is_estimated_from_its_messages():
    flattened = {
        f"llm.input_messages.{n}.message.{key}": "word " * 60 for n in range(64) for key in ("role", "content")
    }
    run = figures(span(TRACE, 0, 1, flattened))
    assert run.steps == 1 and run.input_tokens > 64 * 60 and run.cost_nanos > 0 and run.cost_estimated


def test_an_agent_whose_calls_have_no_spans_is_not_free():
    totals = {"gen_ai.request.model": "gpt-4.1", "gen_ai.usage.input_tokens": 10**6}
    run = figures(agent(TRACE, 0, 9, more=totals))
    assert (run.steps, run.cost_nanos, run.cost_estimated) == (0, 2 * 10**9, True)


@pytest.mark.parametrize(
    "usage",
    [
        {"input": 300, "input_cache_read": 700, "output": 30, "output_reasoning": 20, "total": 1050},
        {"input": 1000, "input_cache_read": 700, "output": 50, "output_reasoning": 20, "total": 1050},
        {"input_tokens": 1000, "input_tokens_details": {"cached_tokens": 700}, "output_tokens": 50},
        {"input_tokens": 300, "cache_read_input_tokens": 700, "output_tokens": 50},
        {"inputTokens": 300, "cacheReadInputTokens": 700, "outputTokens": 50, "totalTokens": 1050},
    ],
)
def test_usage_objects_of_every_shape(usage):
    attributes = {"langfuse.observation.type": "generation", "langfuse.observation.usage_details": json.dumps(usage)}
    run = figures(span(TRACE, 0, 1, attributes))
    assert (run.input_tokens, run.cache_read_tokens, run.output_tokens) == (1000, 700, 50)
