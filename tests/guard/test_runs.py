"""Which run a call joins, which tool calls it shows, and what the model and the collector are told."""

import json
import stat
from pathlib import Path

import pytest

from tailstop.core import fingerprints, identity
from tailstop.guard.transport import Edits
from tailstop.ledger import Agent, Kill
from tests.guard.driver import canned, in_run
from tests.guard.formats import ANTHROPIC, CHAT, CONVERSE, GEMINI, RESPONSES, every_format
from tests.support.provider import Reply, in_turn, looping

UNNAMED = in_run("")
KEY = "sk-ant-api03-" + "Ab1" * 20


def use_tool(agent, name, arguments, result, scope=None, guard=None):
    tool = agent.tool(name, arguments, scope, guard)
    assert agent.do(tool.admit()) is None
    return agent.do(tool.finish(result))


def picture(n):
    return [{"type": "text", "text": "Is it spam?"}, {"type": "image_url", "image_url": {"url": f"data:,{n}"}}]


@pytest.mark.parametrize(
    "messages",
    [
        lambda n: [CHAT.user(picture(n))],
        lambda n: [{"role": "system", "content": f"Mail {n}"}, CHAT.user("Is it spam?")],
        lambda n: [CHAT.user(f"Mail {n}"), CHAT.user("Is it spam?")],
        lambda n: [CHAT.user(f"Is mail {n} spam?"), CHAT.said("Answer:")],
        lambda n: [CHAT.user(f"Is mail {n} from [REDACTED] spam?")],
    ],
)
def test_a_batch_may_get_one_reply_wherever_its_questions_differ(agent, provider, messages):
    provider.script = Reply("No.")

    assert not any(agent.ask(CHAT, messages(n)).refusal for n in range(12))
    assert agent.state().flags == []


def test_a_loop_shows_in_a_history_that_is_kept_in_one_message(agent, provider):
    provider.script = Reply("Action: search")

    for n in range(14):
        agent.ask(CHAT, [CHAT.user("Question: where?" + "Action: search. Observation: nothing." * n)])
        agent.ask(CHAT, [CHAT.user("Question: where?" + "".join(f"Saw page {i}." for i in range(n)))], in_run("good"))

    assert (agent.state().kill.rule, agent.state("good").flags) == ("loop", [])


def test_a_note_beside_tool_results_starts_no_turn(agent):
    messages = [CHAT.user("Hello")]
    for n in range(10):
        messages += [*CHAT.used([(f"call_{n}", "status", {}, "pending")]), CHAT.user(f"Step {n} of 100")]
        agent.ask(CHAT, messages)

    assert agent.state().kill.rule == "loop"


def test_our_own_nudge_does_not_make_one_request_for_ever_look_new(agent, provider):
    provider.script = Reply("No.")

    for _ in range(12):
        agent.ask()

    assert (provider.calls, agent.state().kill.rule) == (9, "loop")


class TestUnnamedCalls:
    @every_format
    def test_a_call_joins_the_run_whose_transcript_it_continues_in_any_process(self, agent, provider, wire):
        provider.script = in_turn(Reply("First."), Reply("Second."), Reply())
        opening = [wire.user("Hello")]
        one, other = agent.ask(wire, opening, UNNAMED).run_id, agent.ask(wire, opening, UNNAMED).run_id
        agent.restart()

        assert one != other
        assert agent.ask(wire, [*opening, wire.said("First."), wire.user("More")], UNNAMED).run_id == one
        assert agent.ask(wire, [*opening, wire.said("Second."), wire.user("More")], UNNAMED).run_id == other
        assert agent.steps[-1]["tailstop.run.unnamed"]

    def test_the_text_of_a_reply_alone_joins_nothing(self, agent, provider):
        provider.script = Reply("Yes.")
        one = agent.ask(CHAT, [CHAT.user("Hello")], UNNAMED).run_id

        assert agent.ask(CHAT, [CHAT.user("Goodbye"), CHAT.said("Yes."), CHAT.user("More")], UNNAMED).run_id != one

    @pytest.mark.parametrize(("call_id", "joins"), [("call_Xq81LmZr0TbW4vNe", True), ("call_0", False)])
    def test_a_providers_id_survives_a_rewritten_transcript(self, agent, provider, call_id, joins):
        used = CHAT.used([(call_id, "lookup", {}, "found")])
        provider.script = Reply(body={"choices": [{"message": used[0], "finish_reason": "tool_calls"}]})
        first = agent.ask(CHAT, [CHAT.user("It is 9:00")], UNNAMED).run_id

        assert (agent.ask(CHAT, [CHAT.user("It is 9:01"), *used], UNNAMED).run_id == first) == joins

    def test_a_stored_response_is_continued_by_its_id(self, agent, provider):
        provider.script = looping("lookup", {"id": 7})
        first = agent.ask(RESPONSES, scope=UNNAMED)
        output = {"type": "function_call_output", "call_id": first.json["output"][-1]["call_id"], "output": "found"}
        agent.restart()

        second = agent.ask(RESPONSES, [output], UNNAMED, more={"previous_response_id": first.json["id"]})

        assert second.run_id == first.run_id
        [call] = agent.tool_calls
        assert call["gen_ai.tool.name"] == "lookup"
        assert call["tailstop.fingerprint.arguments"] == fingerprints.of_arguments({"id": 7})

    def test_the_retry_of_a_failed_first_call_stays_in_its_run(self, agent, provider):
        provider.script = in_turn(Reply(status=500), Reply())

        failed, retried, another = (agent.ask(scope=UNNAMED).run_id for _ in range(3))

        assert failed == retried != another

    def test_after_a_silence_the_conversation_is_a_new_run_of_its_session_unless_killed(self, agent, monkeypatch):
        messages = [CHAT.user("Hello")]
        first = agent.ask(CHAT, messages, UNNAMED).run_id
        monkeypatch.setattr(identity, "SILENCE_SECONDS", 1e-9)
        messages += [CHAT.said(Reply().text), CHAT.user("More")]

        second = agent.ask(CHAT, messages, UNNAMED).run_id
        agent.ledger.do(Kill(second))

        assert second != first and agent.state(second).session == agent.state(first).session
        assert agent.ask(CHAT, [*messages, CHAT.said(Reply().text), CHAT.user("More")], UNNAMED).refusal.killed

    def test_a_session_is_one_run_for_models_and_tools(self, agent):
        scope = in_run("", session="ticket")

        runs = {agent.ask(CHAT, [CHAT.user(text)], scope).run_id for text in ("One", "Two")}
        use_tool(agent, "lookup", {}, "found", scope, guard=agent.another_guard("mcp"))

        assert runs == {agent.tool_calls[0]["tailstop.run.id"]}


class TestToolCalls:
    @every_format
    def test_they_are_read_from_the_transcript_once_across_retries_and_processes(self, agent, wire):
        messages = [
            wire.user("Hello"),
            *wire.used([("a", "lookup", {"id": 1}, "Ann"), ("b", "lookup", {"id": 2}, "Bo")]),
        ]
        agent.ask(wire, messages)
        agent.restart()
        agent.ask(wire, messages)
        agent.ask(wire, messages + wire.used([("a", "refund", {"id": 1}, "done")]))

        assert agent.state().spent.steps == 3
        assert [
            (call["gen_ai.tool.name"], call["tailstop.fingerprint.arguments"], call["tailstop.fingerprint.result"])
            for call in agent.tool_calls
        ] == [
            (name, fingerprints.of_arguments({"id": number}), fingerprints.of_result(result))
            for name, number, result in [("lookup", 1, "Ann"), ("lookup", 2, "Bo"), ("refund", 1, "done")]
        ]

    def test_results_that_follow_each_call_are_all_seen(self, agent):
        opening = [RESPONSES.user("Hello")]
        agent.ask(RESPONSES, opening)

        agent.ask(RESPONSES, opening + [item for name in "abc" for item in RESPONSES.used([(name, name, {}, "ok")])])

        assert [call["gen_ai.tool.name"] for call in agent.tool_calls] == ["a", "b", "c"]

    def test_a_hook_an_mcp_guard_and_the_transcript_report_one_call(self, agent):
        agent.configure("prices: [{tool: '*lookup', per_call: 0.5}]")
        hook = agent.tool("crm_lookup", {"id": 1, "verbose": False}, in_run())
        agent.do(hook.admit())
        use_tool(agent, "lookup", {"id": 1}, "Ann", guard=agent.another_guard("mcp"))
        agent.do(hook.finish("Ann"))
        assert agent.usd() == 0.5

        calls = [("a", "crm_lookup", {"id": 1}, "Ann"), ("b", "unhooked", {}, "ok")]
        agent.ask(CHAT, [CHAT.user("Hello"), *CHAT.used(calls)])

        assert [call["gen_ai.tool.name"] for call in agent.tool_calls] == ["lookup", "unhooked"]

    def test_a_function_with_another_name_is_known_by_its_arguments(self, agent):
        use_tool(agent, "find_account", {"id": 1}, "Ann")

        agent.ask(CHAT, [CHAT.user("Hello"), *CHAT.used([("a", "lookup", {"id": 1}, "Ann")])])

        assert len(agent.tool_calls) == 1

    def test_a_result_that_cannot_be_printed_is_still_settled(self, agent):
        class Unprintable:
            def __repr__(self):
                raise RuntimeError("detached")

        use_tool(agent, "lookup", {"id": 1}, Unprintable())

        assert (len(agent.tool_calls), agent.state().spent.tool_calls) == (1, 1)

    def test_a_failure_is_the_providers_flag(self, agent):
        asked, results = ANTHROPIC.used([("a", "lookup", {}, "No such account")])
        results["content"][0]["is_error"] = True

        agent.ask(ANTHROPIC, [ANTHROPIC.user("Hello"), asked, results])

        assert agent.tool_calls[0]["error.type"] == "tool_error"

    def test_a_tools_budget_refuses_the_tool_and_not_the_run(self, agent):
        agent.configure("budgets: [{name: once, per: tool, max_steps: 1}]")
        use_tool(agent, "refund", {}, "done")

        refusal = agent.do(agent.tool("refund", {}).admit())

        assert (refusal.rule, refusal.killed) == ("once", False)
        assert agent.ask().status == 200

    def test_a_loop_behind_a_sliding_window_is_still_killed(self, agent, provider):
        provider.script = looping("lookup", {"id": 1})
        window = [GEMINI.user("Hello"), *GEMINI.used([("", "lookup", {"id": 1}, "Ann")])]

        assert any(agent.ask(GEMINI, window).refusal for _ in range(20))
        assert len(agent.tool_calls) > 3


class TestAdvice:
    @every_format
    def test_a_nudge_follows_both_results_and_leaves_the_transcript_alone(self, agent, provider, wire):
        provider.script = looping("lookup")
        messages, sent = [wire.user("Hello")], []
        while not agent.ask(wire, messages).refusal:
            sent.append(list(messages))
            messages += wire.used(
                [(f"{len(sent)}{name}", name, {}, f"The same {name}") for name in ("lookup", "refund")]
            )

        [(before, after), *_] = [
            pair for pair in zip(sent, (r.messages for r in provider.requests), strict=True) if pair[0] != pair[1]
        ]
        if wire is CONVERSE:
            nudge = after[-1]["content"].pop()["text"]
        else:
            nudge = json.dumps(after.pop())
            assert json.loads(nudge)["role"] == "user"
        assert after == before and "`refund`" in nudge
        assert any(action.startswith("nudge: ") for step in agent.steps for action in step.get("tailstop.actions", ()))
        assert len(sent) <= 15

    def test_the_model_is_asked_to_finish_before_a_ceiling(self, agent, provider):
        for number in range(6):
            provider.script = Reply(f"Draft {number}")
            outcome = agent.send("/v1/responses", {"model": "gpt-4.1", "input": f"Try {number}"}, in_run(max_steps=5))

        assert provider.requests[0].json["input"] == "Try 0"
        question, pressure = provider.requests[-1].messages
        assert question["content"] == "Try 4" and "Finish now" in pressure["content"]
        assert outcome.refusal.last_answer == "Draft 4"

    @pytest.mark.parametrize(
        "ending",
        [[ANTHROPIC.said("{")], CHAT.used([("a", "lookup", {}, "Ann"), ("b", "lookup", {}, "Bo")])[:-1]],
        ids=["a reply to continue", "a call without its result"],
    )
    def test_no_advice_goes_where_it_would_break_the_request(self, agent, provider, ending):
        messages = [CHAT.user("Hello"), *ending]
        agent.ask(scope=in_run(max_steps=2))

        agent.ask(CHAT, messages, in_run(max_steps=2))

        assert provider.requests[-1].messages == messages


class TestTwoGuards:
    def relay(self, agent, headers, body, scope=UNNAMED):
        own, agent.guard = agent.guard, agent.another_guard("gateway")
        try:
            return agent.send(CHAT.path(False), body, scope, headers=headers, api="openai")
        finally:
            agent.guard = own

    def through_both(self, agent, messages, scope):
        body = json.dumps(CHAT.body(messages)).encode()
        sent = []

        def gateway(edits):
            sent.append(edits)
            outcome = self.relay(agent, edits.headers, edits.body or body)
            error = outcome.error_reply
            return canned(error.body, error.status, error.headers) if error else canned(outcome.body)

        refusal = agent.send(f"/openai{CHAT.path(False)}", body, scope, answer=gateway).refusal
        return sent[0], refusal

    def test_a_call_is_charged_once(self, agent, provider):
        messages = [CHAT.user("Hello"), *CHAT.used([("a", "lookup", {}, "Ann")])]

        self.through_both(agent, messages, in_run(max_steps=1, max_usd=0.01, agents=[Agent("billing", "w1")]))

        assert (len(agent.steps), len(agent.tool_calls)) == (1, 1)
        assert (agent.state().spent.steps, agent.state().held.nanos) == (1, 0)
        assert agent.usd() == pytest.approx(provider.bill_usd)

    def test_a_reply_that_the_gateway_withholds_is_still_traced_once(self, agent, provider):
        provider.script = Reply(output_tokens=5000)

        _, refusal = self.through_both(agent, [CHAT.user("Hello")], in_run(max_usd=0.01))

        assert refusal.killed
        assert [step["tailstop.cost.nanos"] / 1e9 for step in agent.steps] == [pytest.approx(provider.bill_usd)]

    def test_a_header_that_is_used_again_or_made_up_escapes_nothing(self, agent, provider):
        agent.configure("policies: [{routing: {model: gpt-4.1-mini}}]")
        edits, _ = self.through_both(agent, [CHAT.user("Hello")], in_run())

        for headers in (edits.headers, {"x-tailstop-call": b"job".hex() + "/0123"}):
            self.relay(agent, headers, CHAT.body([CHAT.user("Again")]), in_run())

        assert [request.model for request in provider.requests] == ["gpt-4.1-mini"] * 3
        assert (agent.state().spent.steps, len(agent.steps)) == (3, 3)
        assert agent.usd() == pytest.approx(provider.bill_usd)

    @pytest.mark.parametrize("host", ["https://api.openai.com", "http://127.0.0.1:1"])
    def test_a_provider_is_not_told_of_us(self, agent, host):
        body = json.dumps(CHAT.body([CHAT.user("Hello")])).encode()
        sent = []

        agent.send(f"{host}/v1/chat/completions", body, answer=lambda edits: sent.append(edits) or canned(b"{}"))

        assert sent == [Edits()]


class TestContent:
    MESSAGES = (CHAT.user("My order is late"), *CHAT.used([("a", "lookup", {"api_key": "hunter2"}, f"Ann {KEY}")]))

    def test_spans_hold_no_text_unless_asked(self, agent):
        agent.ask(CHAT, list(self.MESSAGES), headers={"authorization": "Bearer dummy-token"})

        assert not any(text in repr(agent.spans) for text in ("late", "hunter2", "Ann", "Hello", "dummy-token"))

    def test_captured_text_has_no_credentials(self, agent):
        agent.configure("capture_content: true")

        agent.ask(CHAT, list(self.MESSAGES[:1]))
        agent.ask(CHAT, list(self.MESSAGES))
        use_tool(agent, "mail", {"to": object(), "authorization": "hunter2"}, {"sent": True})

        said = json.loads(agent.steps[0]["gen_ai.input.messages"])
        assert said == [{"role": "user", "parts": [{"type": "text", "content": "My order is late"}]}]
        assert Reply().text in agent.steps[1]["gen_ai.output.messages"]
        assert agent.tool_calls[0]["gen_ai.tool.call.result"].startswith("Ann")
        assert "hunter2" not in repr(agent.spans) and KEY not in repr(agent.spans)

    def test_captured_text_keeps_its_numbers_its_system_prompt_and_both_ends(self, agent):
        agent.configure("capture_content: true")

        agent.ask(RESPONSES, more={"instructions": "Be brief."})
        use_tool(agent, "price", {}, '{"price": 1.10}')
        use_tool(agent, "log", {}, "start " + "a line\n" * 20_000 + "end")

        price, log = (call["gen_ai.tool.call.result"] for call in agent.tool_calls)
        assert (agent.steps[0]["gen_ai.system_instructions"], price) == ("Be brief.", '{"price": 1.10}')
        assert log.startswith("start") and log.endswith("end") and "40,009 characters were not kept" in log

    @pytest.mark.parametrize(("captured", "error"), [("true", "429: Slow down."), ("false", "429")])
    def test_a_providers_error_message_is_text_like_any_other(self, agent, provider, captured, error):
        agent.configure(f"capture_content: {captured}")
        provider.reset(in_turn(Reply("Slow down.", status=429)))

        agent.ask()

        assert [span.error for span in agent.spans if span.client] == [error]

    def test_a_tool_call_follows_its_own_step_when_the_middle_of_the_history_is_dropped(self, agent, provider):
        provider.reset(looping())
        history = [CHAT.user("Go")]
        for number in range(4):
            said = agent.ask(CHAT, history).json["choices"][0]["message"]
            history[1:] = said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": f"p{number}"}

        calls = [span for span in agent.spans if span.name.startswith(("chat", "execute_tool"))]
        order = [span.name.split()[0] for span in sorted(calls, key=lambda span: span.start_ns)]
        assert order == ["chat", "execute_tool"] * 3 + ["chat"]

    @pytest.mark.parametrize("run_id", ["job", "../../Job/ü"])
    def test_a_kill_saves_a_snapshot_for_the_owner_only(self, agent, home, run_id):
        agent.ask(CHAT, list(self.MESSAGES[:1]), in_run(run_id, max_steps=1))

        path = Path(agent.ask(CHAT, list(self.MESSAGES), in_run(run_id, max_steps=1)).refusal.snapshot)
        agent.restart()
        assert agent.ask(scope=in_run(run_id)).refusal.snapshot == str(path)

        assert path.parent == home / "snapshots" and stat.S_IMODE(path.stat().st_mode) == 0o600
        saved = json.loads(path.read_text())
        assert (saved["run_id"], saved["steps"], saved["last_answer"]) == (run_id, 1, Reply().text)
        assert len(saved["request"]["messages"]) == 3
        assert "hunter2" not in path.read_text() and KEY not in path.read_text()

    def test_a_snapshot_that_cannot_go_where_it_should_goes_home(self, agent, home):
        agent.configure(f"snapshots: {home}/tailstop.yaml/snapshots")

        assert Path(agent.ask(scope=in_run(max_usd=1e-6)).refusal.snapshot).parent == home / "snapshots"


@pytest.mark.parametrize(("command", "killed"), [("checks --watch", False), ("ls", True)])
def test_a_call_may_be_exempt_by_an_argument(agent, command, killed):
    agent.configure("loops: {exempt: [{tool: shell, arguments: {command: 'checks *'}}]}")
    messages = [CHAT.user("Hello")]
    for n in range(12):
        messages += CHAT.used([(f"call_{n}", "shell", {"command": command, "why": "Look"}, "pending")])
        agent.ask(CHAT, messages)

    assert bool(agent.state().kill) is killed
