"""Guarded runs against a provider that keeps a prompt cache, and knows what each piece of each prompt cost."""

import json
import random
import secrets
from collections import Counter
from types import SimpleNamespace

import anthropic
import openai
import pytest

import tailstop
from tests.support.collector import Collector
from tests.support.provider import Provider, Reply
from tests.support.waiting import eventually

BYTES_PER_TOKEN = {"prompt": 4.2, "replies": 4, "messages": 4.5, "read": 3.3, "grep": 3.8}  # unknown to the guard
PRICES = {  # dollars a million tokens: input, output, cache read, cache write
    "claude-sonnet-4-5": (3, 15, 0.3, 3.75),
    "claude-haiku-4-5": (1, 5, 0.1, 1.25),
    "gpt-4.1": (2, 8, 0.5, 2),
    "gpt-4o": (2.5, 10, 1.25, 2.5),
}
SIZES = {"read": (3000, 24_000), "grep": (200, 3000)}


def prose(rng, size):
    return " ".join(rng.randbytes(3).hex() for _ in range(size // 7))


class Agent:
    """Holds a conversation, and plays the provider's side of it too."""

    def __init__(self, site, api, truth, seed=0):
        self.site, self.api, self.truth, self.rng = site, api, truth, random.Random(seed)
        self.model = "claude-sonnet-4-5" if api == "anthropic" else "gpt-4.1"
        self.system, self.tools, self.asks_cache = prose(self.rng, 12_000), ["read", "grep"], True
        self.history = [("prompt", {"role": "user", "content": prose(self.rng, 400)})]  # each with its true part
        self.cached = []

    def step(self, tools=None):
        rng = self.rng
        names = rng.choices(["read", "grep"], k=rng.choice([1, 1, 2, 3])) if tools is None else tools
        calls = [(name, {"path": prose(rng, 40)}) for name in names]
        self.site.provider.script = self._bill(Reply(text=prose(rng, rng.randint(50, 900)), tool_calls=calls))
        reply, ids = self._ask_anthropic() if self.api == "anthropic" else self._ask_openai()
        self.history.append(("replies", reply))
        for name, call_id in zip(names, ids, strict=True):
            self.history.append((name, self.result(call_id, prose(rng, rng.randint(*SIZES[name])))))

    def result(self, call_id, text):
        if self.api == "anthropic":
            return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": text}]}
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    def say(self, size):
        self.history.append(("messages", {"role": "user", "content": prose(self.rng, size)}))

    def keep_last(self, steps):
        replies = [place for place, (part, _) in enumerate(self.history) if part == "replies"]
        del self.history[1 : replies[-steps:][0]]

    def _bill(self, reply):
        pieces = [("prompt", self.tools), ("prompt", self.system), *self.history]
        texts = [self.model + json.dumps(piece) for _, piece in pieces]
        fresh, output, read, write = PRICES[self.model]
        reply.input_tokens, hit = 0, self.asks_cache
        for place, ((part, _), text) in enumerate(zip(pieces, texts, strict=True)):
            tokens = round(len(text) / BYTES_PER_TOKEN[part])
            hit = hit and self.cached[place : place + 1] == [text]
            writes = not hit and self.asks_cache and self.api == "anthropic"
            reply.input_tokens += tokens
            reply.cache_read_tokens += tokens * hit
            reply.cache_write_tokens += tokens * writes
            self.truth[part] += tokens * (read if hit else write if writes else fresh) / 1e6
        reply.output_tokens = len(reply.text) // 4 + 25 * len(reply.tool_calls)
        self.truth["output"] += reply.output_tokens * output / 1e6
        self.cached = texts
        return reply

    def _ask_anthropic(self):
        messages = []
        for _, message in self.history:  # one message holds all the results of a reply
            if messages and isinstance(message["content"], list) and message["role"] == messages[-1]["role"]:
                message = {"role": "user", "content": messages.pop()["content"] + message["content"]}
            messages.append(message)
        answer = self.site.anthropic.messages.create(
            model=self.model,
            max_tokens=1000,
            system=self.system,
            tools=[{"name": name, "input_schema": {"type": "object"}} for name in self.tools],
            messages=messages,
            extra_body={"cache_control": {"type": "ephemeral"}} if self.asks_cache else {},
        )
        blocks = [block.model_dump(exclude_none=True) for block in answer.content]
        return {"role": "assistant", "content": blocks}, [block["id"] for block in blocks if "id" in block]

    def _ask_openai(self):
        answer = self.site.openai.chat.completions.create(
            model=self.model,
            tools=[{"type": "function", "function": {"name": name}} for name in self.tools],
            messages=[{"role": "system", "content": self.system}, *(message for _, message in self.history)],
        )
        message = answer.choices[0].message
        return message.model_dump(exclude_none=True), [call.id for call in message.tool_calls or []]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home = tmp_path_factory.mktemp("spend")
    rule = 'rules: [{name: wasteful, task: watched, when: "wasted_usd > 0.02 and cache_rate < 10%", then: kill}]'
    with pytest.MonkeyPatch.context() as patch, Provider() as provider, Collector(home, rule) as collector:
        patch.setenv("TAILSTOP_HOME", str(home))
        patch.chdir(home)
        tailstop.init()
        with (
            openai.OpenAI(base_url=f"{provider.url}/v1", max_retries=0) as of_openai,
            anthropic.Anthropic(base_url=provider.url, max_retries=0) as of_anthropic,
        ):
            yield SimpleNamespace(provider=provider, collector=collector, openai=of_openai, anthropic=of_anthropic)
        tailstop.shutdown()


def plain(agent):
    for _ in range(10):
        agent.step()


def chat(agent):
    for _ in range(4):
        agent.step()
        agent.step([])
        agent.say(6000)


def sliding_window(agent):
    for _ in range(14):
        agent.step()
        agent.keep_last(3)


def old_results_cleared(agent):
    for number in range(12):
        agent.step()
        for place, (part, message) in enumerate(agent.history[:-8] if number % 4 == 3 else []):
            if part in SIZES:
                call_id = message.get("tool_call_id") or message["content"][0]["tool_use_id"]
                agent.history[place] = part, agent.result(call_id, "[cleared]")


def compaction(agent):
    for _ in range(5):
        agent.step(["read"])
    agent.step([])
    del agent.history[1:]
    agent.say(4000)
    for _ in range(6):
        agent.step(["grep"])


def summary_before_the_last_steps(agent):
    plain(agent)
    agent.keep_last(2)
    agent.history.insert(1, ("messages", {"role": "user", "content": prose(agent.rng, 5000)}))
    plain(agent)


def side_by_side(agent):
    others = [Agent(agent.site, agent.api, agent.truth, seed) for seed in (1, 2)]
    others[0].system = agent.system
    for _ in range(6):
        agent.step(["grep"])
        for other in others:
            other.step()


def separate_questions(agent):
    for size in (500, 3000, 9000, 1000, 12_000):
        agent.history = [("prompt", {"role": "user", "content": prose(agent.rng, size)})]
        agent.step([])


def spend_of(site, api, story):
    run_id, truth = secrets.token_hex(8), Counter()
    with tailstop.run("spend", id=run_id):
        story(Agent(site, api, truth))
    eventually(lambda: (site.collector.get(f"runs/{run_id}") or {}).get("status") == "finished")
    found = site.collector.get(f"runs/{run_id}/spend")
    parts = Counter({part["tool"] or part["kind"]: part["usd"] for part in found["parts"]})
    assert found["cost_usd"] == pytest.approx(truth.total()) == parts.total()
    errors = {name: abs(parts[name] - truth[name]) / truth.total() for name in parts | truth}
    assert max(errors.values()) < 0.05, errors
    return run_id, {waste["kind"]: waste for waste in found["waste"] if waste["kind"].startswith("cache")}


@pytest.mark.parametrize("api", ["anthropic", "openai"])
@pytest.mark.parametrize(
    ("story", "misses"),
    [
        (plain, []),
        (chat, []),
        (sliding_window, ["cache_message"]),
        (old_results_cleared, ["cache_message"]),
        (compaction, []),
        (summary_before_the_last_steps, ["cache_message"]),
        (side_by_side, []),
        (separate_questions, []),
    ],
)
def test_each_part_is_within_5_percent_of_the_runs_cost(site, api, story, misses):
    assert list(spend_of(site, api, story)[1]) == misses


BREAKS = {
    "cache_tools": lambda agent: agent.tools.reverse(),
    "cache_system": lambda agent: setattr(agent, "system", f"It is noon. {agent.system}"),
    "cache_message": lambda agent: agent.history[0][1].update(content="Another question."),
    "cache_model": lambda agent: setattr(agent, "model", "claude-haiku-4-5" if agent.api == "anthropic" else "gpt-4o"),
    "cache_lost": lambda agent: agent.cached.clear(),
}


@pytest.mark.parametrize("api", ["anthropic", "openai"])
@pytest.mark.parametrize("kind", BREAKS)
def test_a_cache_break_is_named_at_its_step(site, api, kind):
    def story(agent):
        for number in range(6):
            agent.step()
            if number == 3:
                BREAKS[kind](agent)

    run_id, misses = spend_of(site, api, story)
    assert list(misses) == [kind]
    if kind == "cache_message":
        assert misses[kind]["advice"].startswith("Message 1 " if api == "anthropic" else "Message 2 ")
    steps = site.collector.get(f"runs/{run_id}/context")["steps"]
    assert [(step["step"], step["miss"]["usd"]) for step in steps if step["miss"]] == [(5, misses[kind]["usd"])]
    assert all(sum(part["tokens"] for part in step["parts"]) == step["context_tokens"] for step in steps)


def test_caching_that_was_never_asked_for_is_named_and_a_rule_can_kill_for_it(site):
    def story(agent):
        agent.asks_cache = False
        plain(agent)

    assert list(spend_of(site, "anthropic", story)[1]) == ["cache_off"]
    with pytest.raises(tailstop.RunKilled), tailstop.run("watched", id="watched"):
        story(Agent(site, "anthropic", Counter()))
    killed = eventually(lambda: (site.collector.get("runs/watched") or {}).get("kill"))
    replay = lambda: site.collector.post("rules/backtest?task=watched")["hits"]  # noqa: E731
    assert [(hit["rule"], hit["step"]) for hit in eventually(replay)] == [("wasteful", killed["step"])]
