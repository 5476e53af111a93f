"""An edit of the guard's never breaks a call that would have worked."""

import json

import pytest

from tailstop.core.attributes import ESTIMATED
from tests.guard.driver import canned, in_run
from tests.guard.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, RESPONSES, Chat, Converse, every_format
from tests.support.provider import Reply, in_turn

NO = Reply(status=400, text="Computer says no.")
PRESSURE = b"Finish now"
DEEPSEEK = Chat("deepseek-chat")
DEPOT = {"type": "mcp", "server_label": "depot", "server_url": "https://depot.example"}


def after_a_tool(wire):
    return [wire.user("Hello"), *wire.used([("a", "lookup", {}, "Ann")])]


def under_pressure(agent, wire, messages, **options):
    scope = in_run(max_steps=3)
    agent.ask(wire, scope=scope)
    agent.provider.requests.clear()
    return agent.ask(wire, messages, scope, **options)


class TestAdvice:
    @pytest.mark.parametrize("wire", [Chat("mistral-large-latest"), Converse("us.meta.llama4-scout-17b-instruct-v1:0")])
    def test_goes_inside_a_result_for_models_that_take_no_text_after_one(self, agent, provider, wire):
        assert under_pressure(agent, wire, after_a_tool(wire)).status == 200
        [sent] = provider.requests
        assert b"Ann\\n\\nYour budget" in sent.body

    def test_stays_out_of_the_answer_to_a_programmatic_call(self, agent, provider):
        messages = after_a_tool(ANTHROPIC)
        messages[1]["content"][0]["caller"] = {"tool_id": "srvtoolu_1", "type": "code_execution_20260120"}

        assert under_pressure(agent, ANTHROPIC, messages).status == 200
        assert [sent.messages for sent in provider.requests] == [messages]

    @every_format
    def test_moves_inside_after_a_rejection_and_stays_there(self, agent, provider, wire):
        provider.script = lambda sent: NO if PRESSURE in sent.body and b"Ann\\n" not in sent.body else Reply()

        outcomes = [under_pressure(agent, wire, after_a_tool(wire))]
        outcomes.append(agent.ask(wire, after_a_tool(wire), in_run(max_steps=3)))

        assert [outcome.status for outcome in outcomes] == [200, 200]
        assert [PRESSURE in sent.body for sent in provider.requests] == [True] * 3
        assert (agent.state().spent.steps, agent.state().held.nanos, len(agent.steps)) == (3, 0, 3)

    def test_is_left_out_for_the_run_if_no_place_is_accepted(self, agent, provider):
        provider.script = lambda sent: NO if PRESSURE in sent.body else Reply()

        assert under_pressure(agent, CHAT, after_a_tool(CHAT)).status == 200
        assert agent.ask(CHAT, after_a_tool(CHAT), in_run(max_steps=3)).status == 200
        assert [PRESSURE in sent.body for sent in provider.requests] == [True, True, False, False]


class TestOutputLimit:
    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("status", "error"),
        [
            (400, "Unsupported parameter: max_output_tokens"),
            (422, "Computer says no."),
            (413, "Request too large on tokens per minute (TPM): Limit 8000, Requested 55562"),
            (429, "Request too large on tokens per min (TPM): Limit 8000, Requested 55562"),
        ],
    )
    def test_is_left_out_where_a_long_reply_is_paid_for(self, agent, provider, status, error, stream):
        provider.script = lambda sent: Reply(status=status, text=error) if sent.limit else Reply(output_tokens=15_000)

        outcomes = [agent.ask(RESPONSES, scope=in_run(run, max_usd=0.2), stream=stream) for run in "ab"]

        assert [(outcome.status, outcome.refusal) for outcome in outcomes] == [(200, None)] * 2
        assert [sent.limit is None for sent in provider.requests] == [False, True, True]
        assert agent.state("a").spent.steps == 1

    @pytest.mark.parametrize("error", ["Unsupported parameter: max_output_tokens", "Invalid max_output_tokens", "No."])
    def test_is_never_left_out_under_a_small_ceiling(self, agent, provider, error):
        provider.script = lambda sent: Reply(status=400, text=error) if sent.limit else Reply(fill=True)

        outcome = agent.ask(RESPONSES, scope=in_run(max_usd=0.05))

        assert outcome.refusal or outcome.status == 400
        assert (provider.bill_usd, agent.state().held.nanos) == (0, 0)

    def test_is_lowered_to_the_tokens_a_minute_under_a_small_ceiling(self, agent, provider):
        too_large = Reply(status=413, text="Request too large (TPM): Limit 6000, Requested 12020")
        provider.script = lambda sent: too_large if sent.limit > 5990 else Reply()

        assert agent.ask(scope=in_run(max_usd=0.1)).status == 200

    def test_an_applications_own_bad_request_teaches_nothing(self, agent, provider):
        provider.script = in_turn(NO, NO, Reply())

        statuses = [agent.ask(scope=in_run(max_usd=0.2)).status for _ in range(2)]

        assert statuses == [400, 200]
        assert [sent.limit is None for sent in provider.requests] == [False, True, False]

    def test_an_ordinary_rate_limit_is_the_applications_to_retry(self, agent, provider):
        provider.script = Reply(status=429, text="Rate limit reached: Limit 8000, Used 7000, Requested 2000")
        assert (agent.ask(scope=in_run(max_usd=0.2)).status, provider.calls) == (429, 1)

    @pytest.mark.parametrize("own", [None, 100, 30_000])
    def test_goes_by_the_oldest_name_to_models_that_are_not_openais(self, agent, provider, own):
        agent.ask(DEEPSEEK, scope=in_run(max_usd=0.002), limit=own)
        assert provider.requests[0].json.keys() == {"model", "messages", "max_tokens"}

    def test_keeps_its_name_with_no_ceiling(self, agent, provider):
        agent.ask(DEEPSEEK, limit=100)
        assert provider.requests[0].json["max_completion_tokens"] == 100

    @pytest.mark.parametrize("error", ["Unsupported parameter: 'max_tokens'", "No."])
    def test_gets_its_name_back_after_a_rejection(self, agent, provider, error):
        provider.script = lambda sent: Reply(status=400, text=error) if "max_tokens" in sent.json else Reply()

        statuses = [agent.ask(Chat("my-alias"), scope=in_run(max_usd=1), limit=100).status for _ in range(2)]

        assert (statuses, provider.calls) == ([200, 200], 3)

    @pytest.mark.parametrize(("outer", "inner"), [("thinking", "budget_tokens"), ("reasoning", "max_tokens")])
    def test_has_room_for_thinking_in_the_chat_format(self, agent, provider, outer, inner):
        more = {outer: {inner: 20_000}, "max_tokens": 30_000}

        assert agent.ask(Chat("claude-sonnet-4-5"), scope=in_run(max_usd=0.2), more=more).status == 200
        assert provider.requests[0].json[outer][inner] < provider.requests[0].limit < 30_000

    def test_is_set_beside_a_reasoning_config_that_is_a_word(self, agent, provider):
        agent.ask(
            CONVERSE, scope=in_run(max_usd=0.05), more={"additionalModelRequestFields": {"reasoning_config": "high"}}
        )
        assert provider.requests[0].limit


@pytest.mark.parametrize(
    ("wire", "more"),
    [
        (RESPONSES, {"tools": [DEPOT]}),
        (RESPONSES, {"tools": [{"type": "invented_next_year"}]}),
        (RESPONSES, {"conversation": "conv_1"}),
        (ANTHROPIC, {"tools": [{"type": "code_execution_20260120", "name": "code_execution"}]}),
        (GEMINI, {"tools": [{"codeExecution": {}}]}),
    ],
)
@pytest.mark.parametrize("reply", [Reply(output_tokens=200_000), NO], ids=["cut", "rejected"])
def test_a_request_with_effects_is_sent_once(agent, provider, wire, more, reply):
    provider.script, provider.max_output = reply, 200_000

    outcome = agent.ask(wire, scope=in_run(max_tokens=150_000), limit=150_000 * (wire is ANTHROPIC), more=more)

    assert provider.calls == 1 and provider.requests[0].limit > 30_000
    assert outcome.refusal or outcome.status == 400


def test_a_model_that_routing_chose_and_the_provider_rejects_gives_way(agent, provider):
    agent.configure("policies: [{routing: {model: gpt-4o-mini}}]")
    provider.script = lambda sent: NO if "mini" in sent.model else Reply()

    assert [agent.ask().status for _ in range(2)] == [200, 200]
    assert [sent.model for sent in provider.requests] == ["gpt-4o-mini", "gpt-4.1", "gpt-4.1"]
    assert agent.usd() == pytest.approx(provider.bill_usd)


class TestGeminiContinuation:
    def part(self, finish, written):
        usage = {"promptTokenCount": 100, "candidatesTokenCount": written}
        candidate = {"content": {"role": "model", "parts": [{"text": "..."}]}, "finishReason": finish}
        return Reply(body={"candidates": [candidate | {"continuationToken": "abcd"}], "usageMetadata": usage})

    def test_goes_on_with_the_same_messages_and_counts_tools_once(self, agent, provider):
        provider.script, scope = self.part("CONTINUATION", 10), in_run(max_steps=3)

        agent.ask(GEMINI, after_a_tool(GEMINI), scope)
        outcome = agent.ask(GEMINI, after_a_tool(GEMINI), scope, more={"continuationToken": "abcd"})

        assert outcome.status == 200 and provider.requests[0].messages == provider.requests[1].messages
        assert (len(agent.steps), len(agent.tool_calls)) == (2, 1)

    def test_must_pay_for_the_reply_so_far_as_input(self, agent, provider):
        provider.script, scope = self.part("CONTINUATION", 30_000), in_run(max_tokens=55_000)

        assert agent.ask(GEMINI, scope=scope).refusal is None
        assert agent.ask(GEMINI, scope=scope, more={"continuationToken": "abcd"}).refusal


class TestOfferedTools:
    def offered(self, agent, wire, allowed, **fields):
        agent.configure(f"policies: [{{states: {{only: {{tools: {allowed}}}}}}}]")
        assert agent.ask(wire, scope=in_run(state="only"), more=fields).status == 200
        return agent.provider.requests[-1].json

    def test_are_filtered_inside_a_namespace_and_a_choice(self, agent):
        get, refund = ({"type": "function", "name": name} for name in ("get_order", "refund"))
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [get, refund]}
        tools = [{"type": "namespace", "name": "orders", "tools": [get, refund]}]

        sent = self.offered(agent, RESPONSES, "[get_order]", tools=tools, tool_choice=choice)

        assert sent["tools"][0]["tools"] == sent["tool_choice"]["tools"] == [get]

    def test_a_choice_with_nothing_left_allows_nothing(self, agent):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": CHAT.tools()["tools"][1:]}}
        assert self.offered(agent, CHAT, "[lookup]", **CHAT.tools(), tool_choice=choice)["tool_choice"] == "none"
        config = {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["refund"]}}
        sent = self.offered(agent, GEMINI, "[lookup]", **GEMINI.tools(), toolConfig=config)
        assert sent["toolConfig"] == {"functionCallingConfig": {"mode": "NONE"}}

    @pytest.mark.parametrize("allowed", ["[lookup]", "[]"])
    def test_keep_anthropics_rules_for_servers_and_deferred_tools(self, agent, allowed):
        tools = [
            {"type": "tool_search_tool_regex_20251119", "name": "tool_search"},
            {"name": "lookup", "input_schema": {}, "defer_loading": True},
            {"type": "mcp_toolset", "mcp_server_name": "depot"},
        ]
        sent = self.offered(agent, ANTHROPIC, allowed, tools=tools, mcp_servers=[{"name": "depot"}])
        assert sent.get("tool_choice") == {"type": "none"} or sent["tools"] == [{"name": "lookup", "input_schema": {}}]


@every_format
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", b'{"choices": 7, "output": 7, "content": 7, "candidates": 7}'),
        ("application/json", b"\xff\xfe{"),
        ("application/json", json.dumps({"usage": {"input_tokens": "many"}, "usageMetadata": []}).encode()),
        ("application/json", b"[" * 5000),
        ("text/html", b"<p>Hello</p>"),
        ("text/event-stream", b'data: {"choices": 7}\n\ndata: \xff\n\ndata: [1'),
    ],
    ids=range(6),
)
def test_a_reply_that_cannot_be_read_passes_untouched_and_is_an_estimate(agent, wire, kind, body):
    def answer(edits):
        return canned(body, headers={"content-type": kind})

    outcome = agent.ask(wire, scope=in_run(max_usd=0.1), stream="stream" in kind, answer=answer)

    assert (outcome.body, outcome.refusal) == (body, None)
    assert agent.steps[0][ESTIMATED] and 0 < agent.usd() <= 0.1
