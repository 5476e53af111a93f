"""The policies that edit a request."""

import json

import pytest

from tailstop.config.file import ConfigError, parse
from tailstop.core.policies import LeanContext, Policy, Routing
from tailstop.ledger import Agent
from tests.guard.driver import in_run
from tests.guard.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, Chat, every_format
from tests.support.provider import Reply, looping

STATES = """
policies:
  - task: support
    states:
      triage: {tools: ["look*"], next: [billing]}
      billing: {tools: [lookup, refund]}
      closing: {tools: []}
"""
ROUTING = """
policies:
  - routing:
      model: gpt-4o-mini
      states: {billing: gpt-4o}
      agents: {writer: gpt-4.1-mini}
      when_low: {model: gpt-4.1-nano, left: 0.3}
      escalation: {model: gpt-4.1, max_usd: 0.05, max_calls: 2}
"""


def page(number):
    return f"Start of page {number}. " + "Some text. " * 200 + f"End of page {number}."


def reading(wire, pages):
    return [wire.user("Read"), *(m for n in range(pages) for m in wire.used([(f"c{n}", "read", {"page": n}, page(n))]))]


def summarise(tool, text):
    return f"{tool}: {text[:15]}"


class TestStates:
    @every_format
    def test_only_the_states_tools_are_offered(self, agent, provider, wire):
        agent.configure(STATES)

        for scope in (in_run(), in_run(state="billing"), in_run("other", task="sales")):
            agent.ask(wire, scope=scope, tools=True)

        assert [(b"lookup" in r.body, b"refund" in r.body) for r in provider.requests] == [(True, False)] + [
            (True, True)
        ] * 2
        assert agent.steps[0]["tailstop.actions"] == ["tools: state triage does not offer refund"]
        assert provider.requests[1].body == provider.requests[2].body

    @every_format
    @pytest.mark.parametrize("state", ["closing", "undeclared"])
    def test_with_no_tools_the_request_is_still_valid(self, agent, provider, wire, state):
        agent.configure(STATES)

        agent.ask(wire, scope=in_run(state=state), tools=True)

        sent = provider.requests[0].json
        if wire is ANTHROPIC:
            assert sent["tool_choice"] == {"type": "none"}
        elif wire is CONVERSE:
            assert [tool["toolSpec"]["name"] for tool in sent["toolConfig"]["tools"]] == ["no_tool"]
        else:
            assert "tools" not in sent

    def test_a_forced_tool_that_is_withheld_is_no_longer_forced(self, agent, provider):
        agent.configure(STATES)

        agent.ask(tools=True, more={"tool_choice": {"type": "function", "function": {"name": "refund"}}})
        agent.ask(
            GEMINI, tools=True, more={"toolConfig": {"functionCallingConfig": {"allowedFunctionNames": ["refund"]}}}
        )

        assert not any(b"refund" in request.body for request in provider.requests)


class TestLeanContext:
    @every_format
    def test_a_long_result_keeps_its_start_and_end(self, agent, provider, wire):
        agent.configure("policies: [{context: {max_result_chars: 300}}]")

        agent.ask(wire, reading(wire, 1))

        sent = json.dumps(provider.requests[0].messages[-1])
        assert "Start of page 0" in sent and "End of page 0" in sent and len(sent) < 450
        assert agent.actions[0].startswith("context: 1 result capped")

    @every_format
    def test_stale_results_go_in_blocks_and_the_rest_of_the_prompt_stays_the_same(self, agent, provider, wire):
        agent.configure("policies: [{context: {keep_steps: 2, block_steps: 3, payback_steps: null}}]")
        provider.script = looping("read")

        for pages in range(10):
            agent.ask(wire, reading(wire, pages))

        sent = [request.messages for request in provider.requests]
        assert [json.dumps(messages).count("was removed") for messages in sent] == [0, 0, 0, 0, 0, 3, 3, 3, 6, 6]
        assert [n for n in range(1, 10) if sent[n][: len(sent[n - 1])] != sent[n - 1]] == [5, 8]
        stub = f"[An earlier result of read, {len(page(0)):,} characters long, was removed to save space.]"
        assert sent[9] == json.loads(
            json.dumps(reading(wire, 9)),
            object_hook=lambda fields: {
                name: stub if value in [page(n) for n in range(6)] else value for name, value in fields.items()
            },
        )
        assert len({call["tailstop.fingerprint.result"] for call in agent.tool_calls}) == 9

    @pytest.mark.parametrize(("marked", "replaced"), [(False, True), (True, False)])
    def test_results_stay_while_replacing_them_would_cost_the_cache_more(self, agent, provider, marked, replaced):
        agent.configure("policies: [{context: {keep_steps: 2}}]")
        messages = reading(ANTHROPIC, 10)
        for message in messages[1::2]:
            message["content"].insert(0, {"type": "text", "text": "Long thoughts. " * 500})

        agent.ask(ANTHROPIC, messages, more={"cache_control": {"type": "ephemeral"}} if marked else {})

        assert (b"was removed" in provider.requests[0].body) == replaced

    def test_a_summariser_is_asked_once_for_each_result(self, agent, provider):
        asked = []
        context = LeanContext(keep_steps=1, block_steps=1, summariser=lambda tool, text: asked.append(text) or "Gist")

        for pages in range(1, 5):
            agent.ask(CHAT, reading(CHAT, pages), in_run(policy=Policy(context=context)))

        assert asked == [page(0), page(1), page(2)]
        assert provider.requests[-1].body.count(b"Gist") == 3

    @pytest.mark.parametrize(
        ("name", "expected"), [(f"{__name__}:summarise", "read: Start of page 0"), ("no:such", "[An")]
    )
    def test_the_file_names_a_summariser_and_one_that_fails_leaves_a_stub(self, agent, provider, name, expected):
        agent.configure(f"policies: [{{context: {{keep_steps: 1, block_steps: 1, summariser: '{name}'}}}}]")

        agent.ask(CHAT, reading(CHAT, 2))

        assert provider.requests[0].messages[2]["content"].startswith(expected)

    def test_images_and_exempt_tools_are_not_cut(self, agent, provider):
        agent.configure("policies: [{context: {max_result_chars: 300, exempt_tools: [plan]}}]")
        image = [{"type": "image", "source": {"type": "base64", "data": "AAAA" * 500}}]
        messages = [ANTHROPIC.user("Look"), *ANTHROPIC.used([("a", "look", {}, image), ("b", "plan", {}, page(0))])]

        agent.ask(ANTHROPIC, messages)

        assert provider.requests[0].messages == messages

    def thinking_transcript(self):
        messages = reading(ANTHROPIC, 3)
        for message in messages[1::2]:
            message["content"].insert(0, {"type": "thinking", "thinking": "Hm é", "signature": "c2ln"})
        return messages

    def test_signed_thinking_is_untouched(self, agent, provider):
        agent.configure("policies: [{context: {keep_steps: 1, block_steps: 1}}]")
        messages = self.thinking_transcript()

        agent.ask(ANTHROPIC, messages)

        assert b"was removed" in provider.requests[0].body
        assert all(json.dumps(message).encode() in provider.requests[0].body for message in messages[1::2])

    def test_thinking_that_is_bound_to_the_unedited_transcript_is_left_out(self, agent, provider):
        agent.configure("policies: [{context: {keep_steps: 1, block_steps: 1}}]")
        bound = Reply(status=400, text="messages.3.content.0: Invalid `signature` in `thinking` block.")
        provider.script = lambda request: bound if b"c2ln" in request.body else Reply()

        statuses = [agent.ask(ANTHROPIC, self.thinking_transcript()).status for _ in range(2)]

        assert (statuses, provider.calls, len(agent.steps)) == ([200, 200], 3, 2)
        assert agent.actions[-1].startswith("thinking: ")


class TestRouting:
    def test_the_state_then_the_agent_then_the_task_choose_the_model(self, agent, provider):
        agent.configure(ROUTING)
        writer = [Agent("writer")]

        for scope in (in_run(state="billing", agents=writer), in_run(agents=writer), in_run()):
            agent.ask(scope=scope)

        assert [request.model for request in provider.requests] == ["gpt-4o", "gpt-4.1-mini", "gpt-4o-mini"]
        assert agent.steps[0]["tailstop.actions"] == ["route: gpt-4.1 to gpt-4o, in state billing"]
        assert agent.usd() == pytest.approx(provider.bill_usd)

    @every_format
    def test_the_model_is_changed_wherever_the_format_names_it(self, agent, provider, wire):
        agent.ask(wire, scope=in_run(policy=Policy(routing=Routing(model="other:1"))))

        assert provider.requests[0].model == agent.steps[0]["gen_ai.request.model"] == "other:1"

    def test_a_cheaper_model_takes_over_when_the_budget_runs_low(self, agent, provider):
        agent.configure(ROUTING)
        provider.script = Reply(input_tokens=100_000, output_tokens=0)

        for _ in range(4):
            agent.ask(scope=in_run(state="billing", max_usd=1), limit=100)

        assert [request.model for request in provider.requests] == ["gpt-4o"] * 3 + ["gpt-4.1-nano"]

    @pytest.mark.parametrize(("input_tokens", "escalations"), [(100, 2), (24_999, 1)])
    def test_an_escalation_needs_a_blocker_and_has_its_own_allowance(self, agent, provider, input_tokens, escalations):
        agent.configure(ROUTING)
        provider.script = Reply(input_tokens=input_tokens, output_tokens=0)

        for _ in range(3):
            agent.ask(scope=in_run(blocker="tests still fail"), limit=100)

        models = [request.model for request in provider.requests]
        assert models == ["gpt-4.1"] * escalations + ["gpt-4o-mini"] * (3 - escalations)
        assert "tests still fail" in agent.steps[0]["tailstop.actions"][0]
        assert any("not escalated" in action for action in agent.actions)
        assert agent.state().kill is None and agent.usd() == pytest.approx(provider.bill_usd)

    def test_asking_for_the_stronger_model_without_a_blocker_is_refused(self, agent, provider):
        agent.configure("policies: [{routing: {escalation: {model: gpt-4.1, max_usd: 1}}}]")

        refusal = agent.ask().refusal

        assert (refusal.rule, refusal.killed, provider.calls) == ("escalation", False, 0)
        assert agent.ask(Chat("gpt-4o-mini")).status == 200

    def test_a_policy_in_code_replaces_only_the_parts_that_it_declares(self, agent, provider):
        agent.configure(STATES + "    routing: {model: gpt-4o}")

        agent.ask(scope=in_run(policy=Policy(routing=Routing(model="gpt-4o-mini"))), tools=True)

        assert provider.requests[0].model == "gpt-4o-mini" and b"refund" not in provider.requests[0].body


class TestDelegation:
    @pytest.mark.parametrize("limit", ["max_depth", "max_agents", "max_handoffs"])
    def test_a_spawn_past_a_limit_is_refused_and_the_run_goes_on(self, agent, limit):
        agent.configure(f"policies: [{{delegation: {{{limit}: 2}}}}]")
        kind = "handoff" if limit == "max_handoffs" else "agent"

        refusals = [
            agent.do(
                agent.guard.mark(in_run(agents=[Agent(f"agent{n}", f"worker{n}")], depth=n), kind, f"agent{n + 1}")
            )
            for n in (1, 2, 3)
        ]

        assert refusals[:2] == [None, None] and (refusals[2].rule, refusals[2].killed) == (limit, False)
        assert agent.spans[-1].attributes["tailstop.actions"][0].startswith("delegation: ")
        assert agent.ask().status == 200

    @pytest.mark.parametrize("limit", ["max_depth", "max_agents"])
    def test_a_gateway_refuses_the_first_call_of_an_agent_too_many(self, agent, provider, limit):
        agent.configure(f"policies: [{{delegation: {{{limit}: 2}}}}]")
        agent.guard = agent.another_guard("gateway")

        outcomes = [agent.ask(scope=in_run(agents=[Agent(f"agent{n}", f"worker{n}")], depth=n)) for n in (1, 2, 3, 2)]

        assert [outcome.refusal and outcome.refusal.rule for outcome in outcomes] == [None, None, limit, None]


@pytest.mark.parametrize(
    ("policy", "fault"),
    [
        ("{states: {a: {next: [b]}}}", 'unknown state "b"'),
        ("{states: {a: {}}, routing: {states: {c: gpt-4o}}}", 'unknown state "c"'),
        ("{context: {}}", "needs max_result_chars or keep_steps"),
        ("{context: {keep_steps: 0}}", "keep_steps must be at least 1"),
        ("{context: {keep_steps: 1, summariser: gist}}", "module:function"),
        ("{routing: {when_low: {model: a, left: 20}}}", "between 0 and 1"),
        ("{delegation: {max_deep: 1}}", "max_deep"),
    ],
)
def test_a_bad_policy_is_reported_with_its_line(policy, fault):
    with pytest.raises(ConfigError, match=f"tailstop.yaml:2: .*{fault}"):
        parse(f"policies:\n  - {policy}")
